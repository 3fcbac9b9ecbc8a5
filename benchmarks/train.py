"""Forward and backward over the same batches: padded and flat, each with and without `unpad`.

The sides take turns batch by batch, and must give the same loss and the same gradient norm.
"""

import argparse
import copy
import json
import sys
import time
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening

import padwise


def step(model, batch):
    start = time.perf_counter()
    loss = model(**{**batch, "use_cache": False}).loss
    loss.backward()
    seconds = time.perf_counter() - start
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    model.zero_grad()
    return seconds, torch.stack([loss.detach(), norm])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a JSONL file of chats")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--full", action="store_true", help="cut rows to 64 tokens that leave nothing to save")
    args = parser.parse_args()

    tok = padwise.SafeTokenizer(args.model)
    with args.data.open(encoding="utf-8") as lines:
        examples = [dict(tok.encode_record(json.loads(line))) for line in islice(lines, args.rows)]
    plain = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    ragged = padwise.unpad(copy.deepcopy(plain), share_prefixes=args.full)  # otherwise only pads are saved
    sides = {
        "padwise.unpad, flat": (ragged, padwise.Collator(ragged, flat=True)),
        "padwise.unpad, padded": (ragged, padwise.Collator(ragged)),
        "padded": (plain, padwise.Collator(plain)),
        "flat, dense mask": (plain, DataCollatorWithFlattening()),  # transformers builds the mask from the positions
    }
    if args.full:  # each row's end, since all begin with the same system prompt
        examples = [{"input_ids": each["input_ids"][-64:]} for each in examples if len(each["input_ids"]) >= 96]
        sides = {name: sides[name] for name in ("padwise.unpad, padded", "padded")}
    for model, collate in sides.values():
        step(model, collate(examples[:2]))

    seconds, slots = dict.fromkeys(sides, 0.0), dict.fromkeys(sides, 0)
    for start in range(0, len(examples), args.batch_size):
        results = []
        for side, (model, collate) in sides.items():
            batch = collate(examples[start : start + args.batch_size])
            taken, result = step(model, batch)
            seconds[side] += taken
            slots[side] += batch["input_ids"].numel()
            results.append(result)
        if not all(torch.allclose(result, results[0], rtol=1e-3) for result in results):
            sys.exit(f"The losses or the gradient norms differ: {results}")
    for side, taken in seconds.items():
        print(
            f"{side:22} {slots[side]:6,} slots {taken:6.1f} s {seconds['padded'] / taken:5.2f} times as fast as padded"
        )


if __name__ == "__main__":
    main()
