"""`padwise dry-run` on a Trainer script, beside that script's own start and first batches."""

import argparse
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from measure import PADWISE, alternate, median, require_equal

BATCHES = 4
# Alone, the script ends where the dry run stops it: after its first batches, with nothing saved.
SCRIPT = """
import os, sys
import datasets, transformers as hf

name, data, batch_size, batches = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
tokenizer = hf.AutoTokenizer.from_pretrained(name)
model = hf.AutoModelForCausalLM.from_pretrained(name, dtype="float32")

def encode(row):
    ids = tokenizer.apply_chat_template(row["messages"], truncation=True, max_length=256)["input_ids"]
    return {"input_ids": ids, "labels": ids}

class Stop(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == batches:
            print(batches * batch_size, flush=True)
            os._exit(0)

rows = datasets.Dataset.from_json(data, keep_in_memory=True).map(encode)
arguments = hf.TrainingArguments(
    os.path.dirname(__file__), per_device_train_batch_size=batch_size, use_cpu=True, report_to=[], disable_tqdm=True
)
hf.Trainer(model, arguments, hf.DataCollatorForSeq2Seq(tokenizer), rows, callbacks=[Stop()]).train()
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="JSONL with a column of messages")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    with TemporaryDirectory() as folder:
        (path := Path(folder, "train.py")).write_text(SCRIPT, "utf-8")
        script = [sys.executable, path, args.model, args.data, str(args.batch_size), str(BATCHES)]
        checked = [*PADWISE, "dry-run", f"--batches={BATCHES}", "--format=json", "--", *script]
        alone, ours = alternate({"alone": script, "dry-run": checked}, args.rounds).values()
    compared = json.loads(ours[0].output)["compared"]
    require_equal("numbers of rows", compared["rows"], int(alone[0].output))
    print(f"{'The script alone':18} {median(alone):5.1f} s")
    print(f"{'padwise dry-run':18} {median(ours):5.1f} s   {median(ours) / median(alone):.2f} times as long")
    print(f"It also checked {compared['data_set_rows']:,} rows of the data set.")


if __name__ == "__main__":
    main()
