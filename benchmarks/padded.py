"""Train on ordinary padded batches, with and without `unpad`.

Each side is a process, so that it has its own peak memory. The sides must give the same losses and gradient norms.
"""

import argparse
import copy
import json
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import measure
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, PrinterCallback

import padwise

SIDES = ("padded", "unpad")


def pairs(model, tokenizer, rows):
    """TRL's DPOTrainer, unchanged: 4 pairs a step, with a reference model."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
        settings = DPOConfig(folder, per_device_train_batch_size=4, num_train_epochs=1, logging_steps=1, **quiet)
        trainer = DPOTrainer(
            model, copy.deepcopy(model), settings, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
        )
        trainer.remove_callback(PrinterCallback)
        start = time.perf_counter()
        trainer.train()
    steps = [[log["loss"], log["grad_norm"]] for log in trainer.state.log_history if "loss" in log]
    return time.perf_counter() - start, steps


def groups(model, tokenizer, rows):
    """Forward and backward over 2 questions a step, each with its 4 solutions, as GRPO has them."""
    tok, collate = padwise.SafeTokenizer(model.name_or_path), DataCollatorForSeq2Seq(tokenizer)
    examples = [
        dict(tok.encode_record({"question": row["question"], "answer": solution}))
        for row in rows
        for solution in row["solutions"]
    ]
    batches = [collate(examples[start : start + 8]) for start in range(0, len(examples), 8)]
    steps, start = [], time.perf_counter()
    for batch in batches:
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        steps.append([loss.item(), torch.nn.utils.get_total_norm([each.grad for each in model.parameters()]).item()])
        model.zero_grad()
    return time.perf_counter() - start, steps


WORKLOADS = {each.__name__: each for each in (pairs, groups)}


def run_side(args):
    with args.data.open(encoding="utf-8") as lines:
        rows = list(map(json.loads, islice(lines, args.rows)))
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    if args.side == "unpad":
        padwise.unpad(model)
    seconds, steps = WORKLOADS[args.workload](model, AutoTokenizer.from_pretrained(args.model), rows)
    print(
        json.dumps(
            {"seconds": seconds, "steps": steps, "saved": str(padwise.savings(model)) if args.side == "unpad" else ""}
        )
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("data", type=Path, help="JSONL: prompt, chosen and rejected; or question and solutions")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--side", choices=SIDES, help="run only this one")
    args = parser.parse_args()
    if args.side:
        return run_side(args)

    runs = [measure.run([sys.executable, *sys.argv, "--side", side]) for side in SIDES]
    padded, ours = results = [json.loads(run.output.splitlines()[-1]) for run in runs]
    if not torch.allclose(torch.tensor(ours["steps"]), torch.tensor(padded["steps"]), rtol=1e-3):
        sys.exit(f"The losses or the gradient norms differ: {results}")
    for side, run, result in zip(SIDES, runs, results, strict=True):
        print(f"{side:8} {result['seconds']:6.1f} s {run.peak_mb:7,.0f} MB   {result['saved']}")
    return print(f"padwise is {padded['seconds'] / ours['seconds']:.2f} times as fast")


if __name__ == "__main__":
    main()
