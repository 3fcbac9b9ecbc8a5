"""What limits `check` on a cluster: a worker's rate, and that of the command's own process, which joins the results."""

import argparse
import json
import pickle
import tempfile
import time
from pathlib import Path

import numpy as np
from token_files import write
from transformers import AutoTokenizer

import padwise
from padwise.records.options import ReadOptions
from padwise.records.source import Source, shards_by_file

MODEL = "openai-community/gpt2"


class TimedWorker:
    """Stands where a cluster does, and tells the processor time of the work from that of joining its results."""

    work = joining = 0.0
    results = 0

    def map(self, start, source, size):
        return self.map_items(start(), shards_by_file(source.rows(), size))

    def map_items(self, function, items):
        began = time.process_time()
        for item in items:
            sent = pickle.dumps(function(item))
            self.work += (done := time.process_time()) - began
            yield pickle.loads(sent)
            self.joining += (began := time.process_time()) - done
            self.results += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a JSONL file of chats, whose texts become the documents")
    args = parser.parse_args()

    texts = [
        "\n\n".join(each["content"] for each in json.loads(line)["messages"])
        for line in args.data.read_text("utf-8").splitlines()
    ]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as folder:
        (rows := Path(folder, "rows.jsonl")).write_text(
            "".join(json.dumps({"text": each}) + "\n" for each in texts) * 400
        )
        documents = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts)["input_ids"]]
        write(ids := Path(folder, "ids.bin"), documents, 10**9, np.uint16, has_index=False)
        for path in (ids, rows):
            tokens = padwise.check(MODEL, path, weights=False, cluster=(timed := TimedWorker())).data.tokens
            rates = f"a core {tokens / timed.work / 1e6:,.1f}, joining {tokens / timed.joining / 1e6:,.0f}"
            size = f"{path.stat().st_size / tokens:.1f} bytes a token, {tokens // timed.results:,} tokens a result"
            print(f"{path.name}: millions of tokens a second: {rates}; {size}")
        with padwise.Cluster("local", 1) as cluster:
            results = cluster.map(lambda: len, Source.of([str(rows)], ReadOptions()), 2**16)
            shards = [time.process_time() for _ in results]
            tasks = [time.process_time() for _ in cluster.map_items(abs, range(1000))]
        for name, times in (("shard", shards), ("task", tasks)):
            print(f"Ray takes the command {(times[-1] - times[0]) / len(times) * 1000:.1f} ms for each {name}")


if __name__ == "__main__":
    main()
