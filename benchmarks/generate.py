"""Greedy generation in float32, 32 at a time, beside its peers. Loading is not timed, and outputs are compared."""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from limit import best_flops, flops_a_token, timed
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

import padwise

BATCH = 32


def until_stop(ids, stop):
    return ids[: ids.index(stop) + 1] if stop in ids else ids


def ours(name, model, tokenizer, tokens):
    generator = padwise.Generator(model, BATCH)

    def run(prompts):
        generator._engine.scheduler.restart()  # so that no run finds an earlier one's prefixes
        return [each.token_ids for each in generator.generate(prompts, tokens, 0)]

    return run


def sorted_batches(name, model, tokenizer, tokens):
    def run(prompts):
        order, outputs = sorted(range(len(prompts)), key=lambda index: len(prompts[index])), {}
        for indexes in (order[start : start + BATCH] for start in range(0, len(order), BATCH)):
            batch = tokenizer.pad(
                {"input_ids": [prompts[i] for i in indexes]}, padding_side="left", return_tensors="pt"
            )
            rows = model.generate(**batch, max_new_tokens=tokens, do_sample=False)[:, batch["input_ids"].shape[1] :]
            outputs |= {
                i: until_stop(row, tokenizer.eos_token_id) for i, row in zip(indexes, rows.tolist(), strict=True)
            }
        return [outputs[index] for index in range(len(prompts))]

    return run


def generate_batch(name, model, tokenizer, tokens):
    own = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = GenerationConfig(max_new_tokens=tokens, do_sample=False, eos_token_id=tokenizer.eos_token_id)
    limits = ContinuousBatchingConfig(max_requests_per_batch=BATCH, max_batch_tokens=512, num_blocks=512, page_size=32)

    def run(prompts):
        results = own.generate_batch(prompts, config, continuous_batching_config=limits, progress_bar=False)
        by_prompt = {tuple(each.prompt_ids): each.generated_tokens for each in results.values()}
        return [by_prompt[tuple(ids)] for ids in prompts]

    return run


def ctranslate(name, model, tokenizer, tokens):
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)
        generator = ctranslate2.Generator(folder, compute_type="float32", intra_threads=torch.get_num_threads())
    options = {
        "max_batch_size": BATCH,
        "max_length": tokens,
        "include_prompt_in_result": False,
        "return_end_token": True,
    }
    return lambda prompts: [
        each.sequences_ids[0]
        for each in generator.generate_batch(list(map(tokenizer.convert_ids_to_tokens, prompts)), **options)
    ]


SIDES = {"padwise": ours, "generate": sorted_batches, "generate_batch": generate_batch, "CTranslate2": ctranslate}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a JSONL file of chats that end with the user")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--peers", nargs="*", choices=list(SIDES)[1:], default=list(SIDES)[1:])
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer, chats = AutoTokenizer.from_pretrained(args.model), args.data.read_text("utf-8").splitlines()
    prompts = tokenizer.apply_chat_template(
        [json.loads(line)["messages"] for line in chats], add_generation_prompt=True
    )["input_ids"]
    sides = {side: SIDES[side](args.model, model, tokenizer, args.max_new_tokens) for side in ("padwise", *args.peers)}
    limit = best_flops()
    print(f"The matrix-multiply limit is {limit / 1e9:.0f} GFLOP/s")
    for some in (prompts[:1], prompts):
        print(f"{len(some)} prompts of {sum(map(len, some)):,} tokens")
        first = None
        for side, run in sides.items():
            seconds, outputs = timed(run, some)
            tokens = sum(map(len, outputs))
            first = first or (outputs, tokens / seconds)
            work = flops_a_token(model) * tokens + flops_a_token(model.base_model) * (sum(map(len, some)) - len(some))
            same = sum(a == b for a, b in zip(outputs, first[0], strict=True))
            print(
                f"  {side:15} {tokens / seconds:6.1f} tokens/s, {work / seconds / limit:4.0%} of the limit, "
                f"{same} outputs as padwise's; padwise is {first[1] * seconds / tokens:.2f} times as fast",
                flush=True,
            )
            if same < 0.9 * len(some):
                raise SystemExit("More outputs differ than ties in float32 could explain")


if __name__ == "__main__":
    main()
