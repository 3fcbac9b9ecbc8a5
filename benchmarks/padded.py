"""Train on ordinary padded batches, with and without `unpad`.

Each side is a process, so that it has its own peak memory. The sides must give the same losses and gradient norms.
"""

import argparse
import copy
import json
import sys
import tempfile
import textwrap
import time
from itertools import islice
from pathlib import Path

import measure
import torch
from PIL import Image, ImageDraw
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoProcessor,
    DataCollatorForSeq2Seq,
    PrinterCallback,
)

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
    return forward_and_backward(model, [collate(examples[start : start + 8]) for start in range(0, len(examples), 8)])


def image_groups(model, processor, rows, max_length=None, replies=4):
    """Forward and backward over one question a step. It is drawn as an image, and has its 4 solutions as replies."""
    processor.image_processor.do_image_splitting = False  # With tiles, encoding each image once would save more.
    batches = []
    for row in rows:
        image = Image.new("RGB", (512, 512), "white")
        ImageDraw.Draw(image).text((16, 16), textwrap.fill(row["question"], 44), "black", font_size=20)
        asked = [{"type": "image", "image": image}, {"type": "text", "text": "Solve this problem."}]
        chats = [
            [{"role": "user", "content": asked}, {"role": "assistant", "content": [{"type": "text", "text": solution}]}]
            for solution in row["solutions"][:replies]
        ]
        texts = processor.apply_chat_template(chats)
        batch = processor(text=texts, images=[[image]] * replies, padding=True, return_tensors="pt")
        batch |= {name: batch[name][:, :max_length] for name in ("input_ids", "attention_mask")}
        is_text = (batch["attention_mask"] == 1) & (batch["input_ids"] != model.config.image_token_id)
        batches.append({**batch, "labels": batch["input_ids"].masked_fill(~is_text, -100)})
    return forward_and_backward(model, batches)


def image_pairs(model, processor, rows, max_length=None):
    """The same with 2 solutions, as DPO has them."""
    return image_groups(model, processor, rows, max_length, replies=2)


def answers(model, tokenizer, rows):
    """Forward and backward through an encoder-decoder, over 8 prompts a step with their answers."""
    texts = [[message["content"] for message in row["messages"]] for row in rows]
    examples = [tokenizer(prompt, text_target=answer, truncation=True) for prompt, answer in texts]
    collate = DataCollatorForSeq2Seq(tokenizer, model)
    batches = [collate(examples[start : start + 8]) for start in range(0, len(examples), 8)]
    return forward_and_backward(model.eval(), batches)  # with no dropout, so that the sides can be compared


def forward_and_backward(model, batches):
    with torch.no_grad():  # to warm both sides up. For images, this runs the self-test.
        model(**batches[0], use_cache=False)
    steps, start = [], time.perf_counter()
    for batch in batches:
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        steps.append([loss.item(), torch.nn.utils.get_total_norm([each.grad for each in model.parameters()]).item()])
        model.zero_grad()
    return time.perf_counter() - start, steps


SMOL, SMOL_VLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
WORKLOADS = {
    "pairs": (pairs, SMOL, AutoModelForCausalLM),
    "groups": (groups, SMOL, AutoModelForCausalLM),
    "image-pairs": (image_pairs, SMOL_VLM, AutoModelForImageTextToText),
    "image-groups": (image_groups, SMOL_VLM, AutoModelForImageTextToText),
    "answers": (answers, "google/flan-t5-small", AutoModelForSeq2SeqLM),
}


def run_side(args):
    with args.data.open(encoding="utf-8") as lines:
        rows = list(map(json.loads, islice(lines, args.rows)))
    workload, name, auto_class = WORKLOADS[args.workload]
    model = auto_class.from_pretrained(args.model or name, dtype=torch.float32).train()
    if args.side == "unpad":
        padwise.unpad(model)
    options = {"max_length": args.max_length} if args.max_length else {}
    seconds, steps = workload(model, AutoProcessor.from_pretrained(args.model or name), rows, **options)
    print(
        json.dumps(
            {"seconds": seconds, "steps": steps, "saved": str(padwise.savings(model)) if args.side == "unpad" else ""}
        )
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument(
        "data", type=Path, help="JSONL: prompt, chosen and rejected; question and solutions; or messages"
    )
    parser.add_argument("--model", help="in place of the workload's own")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--max-length", type=int, help="cut the rows of an image workload to this many tokens")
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
