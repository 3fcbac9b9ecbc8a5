"""`padwise pack` beside `datasets.map` and TRL's `pack_dataset`, as whole processes, from JSONL to Parquet.

The peers are spared the labels, since transformers cannot find the assistant's turns under most templates. All sides
must write the same sequences.
"""

import argparse
import sys
import tempfile
from itertools import accumulate, pairwise
from pathlib import Path

from measure import PADWISE, alternate, median, require_equal
from scan import write_chats

OURS = "padwise pack"
PEERS = {"datasets.map": {}, "datasets.map, batched": {"batched": True}}


def run_peer(args):
    import datasets
    from transformers import AutoTokenizer
    from trl import pack_dataset

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    with tempfile.TemporaryDirectory() as cache:
        encoded = datasets.Dataset.from_json(str(args.data[0]), cache_dir=cache).map(
            lambda rows: {"input_ids": tokenizer.apply_chat_template(rows["messages"], return_dict=False)},
            remove_columns="messages",
            **PEERS[args.side],
        )
        print(pack_dataset(encoded, args.max_length).to_parquet(args.output))


def rows_and_sequences(path):
    """How many rows a packed file has, and a hash of its sequences that does not depend on their order."""
    import pyarrow.parquet

    rows, hashes = 0, []
    for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024, columns=["input_ids", "seq_lengths"]):
        rows += len(batch)
        ids, lengths = (column.flatten().to_numpy().astype("int64") for column in batch.columns)
        hashes += [hash(ids[start:end].tobytes()) for start, end in pairwise([0, *accumulate(lengths)])]
    return rows, hash(tuple(sorted(hashes)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path, help="JSONL files of messages, or of questions and answers")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-length", type=int, default=1024)
    parser.add_argument("--times", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--output", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        run_peer(args)
        return

    with tempfile.TemporaryDirectory() as folder:
        chats, outputs = f"{folder}/chats.jsonl", {side: f"{folder}/{side}.parquet" for side in (OURS, *PEERS)}
        print(write_chats(args.data, Path(chats), args.times))
        commands = {OURS: [*PADWISE, "pack", args.model, chats, "--overwrite"]}
        commands |= {side: [sys.executable, __file__, chats, "--model", args.model, "--side", side] for side in PEERS}
        for side, command in commands.items():
            command += ["--max-length", str(args.max_length), "--output", outputs[side]]
        runs = alternate(commands, args.rounds)
        written = {side: rows_and_sequences(path) for side, path in outputs.items()}
    require_equal("sequences", *(sequences for _, sequences in written.values()))
    for side, each in runs.items():
        ratio = "" if side == OURS else f"   padwise is {median(each) / median(runs[OURS]):.2f} times as fast"
        print(f"  {side:22} {written[side][0]:7,} rows {median(each):6.1f} s{ratio}")


if __name__ == "__main__":
    main()
