"""Greedy generation in float32, 32 at a time, beside its peers. Loading is not timed, and outputs are compared."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import openvino_peer
import torch
from huggingface_hub import snapshot_download
from limit import best_flops, flops_a_token, timed
from serve import from_clients, server
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

import padwise

BATCH = 32


def until_stop(ids, stop):
    return ids[: ids.index(stop) + 1] if stop in ids else ids


def ours(args, model, tokenizer):
    generator = padwise.Generator(model, BATCH)

    def run(prompts):
        generator._engine.scheduler.restart()  # so that no run finds an earlier one's prefixes
        generator.generate([prompts[0][::-1]], 8, 0)  # the warm-up that the peers in other processes get
        seconds, completions = timed(generator.generate, prompts, args.tokens, 0)
        return seconds, [each.token_ids for each in completions]

    return run


def sorted_batches(args, model, tokenizer):
    def run(prompts):
        order, outputs = sorted(range(len(prompts)), key=lambda index: len(prompts[index])), {}
        for indexes in (order[start : start + BATCH] for start in range(0, len(order), BATCH)):
            batch = tokenizer.pad(
                {"input_ids": [prompts[i] for i in indexes]}, padding_side="left", return_tensors="pt"
            )
            rows = model.generate(**batch, max_new_tokens=args.tokens, do_sample=False)
            rows = rows[:, batch["input_ids"].shape[1] :]
            outputs |= {
                i: until_stop(row, tokenizer.eos_token_id) for i, row in zip(indexes, rows.tolist(), strict=True)
            }
        return [outputs[index] for index in range(len(prompts))]

    return partial(timed, run)


def generate_batch(args, model, tokenizer):
    own = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    config = GenerationConfig(max_new_tokens=args.tokens, do_sample=False, eos_token_id=tokenizer.eos_token_id)
    limits = ContinuousBatchingConfig(max_requests_per_batch=BATCH, max_batch_tokens=512, num_blocks=512, page_size=32)

    def run(prompts):
        results = own.generate_batch(prompts, config, continuous_batching_config=limits, progress_bar=False)
        by_prompt = {tuple(each.prompt_ids): each.generated_tokens for each in results.values()}
        return [by_prompt[tuple(ids)] for ids in prompts]

    return partial(timed, run)


def ctranslate(args, model, tokenizer):
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(args.model).convert(folder, force=True)
        generator = ctranslate2.Generator(folder, compute_type="float32", intra_threads=torch.get_num_threads())
    options = {
        "max_batch_size": BATCH,
        "max_length": args.tokens,
        "include_prompt_in_result": False,
        "return_end_token": True,
    }

    def run(prompts):
        results = generator.generate_batch(list(map(tokenizer.convert_ids_to_tokens, prompts)), **options)
        return [each.sequences_ids[0] for each in results]

    return partial(timed, run)


def openvino(args, model, tokenizer):
    openvino_peer.export(args.openvino, args.model, folder := f"{args.scratch}/openvino")
    run = partial(openvino_peer.run_in, args.openvino, "generate", folder=folder, tokens=args.tokens, batch=BATCH)
    return lambda prompts: run(prompts=prompts)


def llama_cpp(precision, args, model, tokenizer):
    """Each run has a server of its own, with as many slots as it needs."""
    folder, gguf = (
        snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "*.safetensors"]),
        f"{precision}.gguf",
    )
    convert = [
        sys.executable,
        args.llama_cpp / "convert_hf_to_gguf.py",
        folder,
        "--outtype",
        precision,
        "--outfile",
        gguf,
    ]
    subprocess.run(convert, cwd=args.scratch, check=True, capture_output=True)
    options = {"n_predict": args.tokens, "temperature": 0, "samplers": ["temperature"], "return_tokens": True}

    def run(prompts):
        slots = min(len(prompts), BATCH)
        sizes = {"-np": slots, "-c": slots * (max(map(len, prompts)) + args.tokens + 1), "-t": torch.get_num_threads()}
        command = [args.llama_cpp / "build/bin/llama-server", "--offline", "-m", Path(args.scratch, gguf)]
        with server(command + [str(each) for pair in sizes.items() for each in pair]) as send:
            send("/completion", options | {"prompt": prompts[0][::-1], "n_predict": 8})
            return from_clients(
                lambda ids: json.loads(send("/completion", options | {"prompt": ids}))["tokens"], prompts
            )

    return run


SIDES = {
    "padwise": ours,
    "OpenVINO": openvino,
    "llama.cpp f16": partial(llama_cpp, "f16"),
    "llama.cpp Q8_0": partial(llama_cpp, "q8_0"),
    "CTranslate2": ctranslate,
    "generate": sorted_batches,
    "generate_batch": generate_batch,
}
# The share of outputs that must be padwise's. With 8 bits for a weight, most long ones take another turn somewhere.
LEAST_SAME = {"llama.cpp f16": 0.6, "llama.cpp Q8_0": 0}


def compare(sides, prompts, rounds, model, limit):
    """The sides take turns, and each one's median counts."""
    print(f"{len(prompts)} prompts of {sum(map(len, prompts)):,} tokens", flush=True)
    runs = [{side: run(prompts) for side, run in sides.items()} for _ in range(rounds)]
    outputs = {side: runs[0][side][1] for side in sides}
    seconds = {side: statistics.median(each[side][0] for each in runs) for side in sides}
    rates = {side: sum(map(len, outputs[side])) / seconds[side] for side in sides}
    for side, rate in rates.items():
        prefill = flops_a_token(model.base_model) * (sum(map(len, prompts)) - len(prompts))
        share = (flops_a_token(model) * rate + prefill / seconds[side]) / limit
        same = sum(a == b for a, b in zip(outputs[side], outputs["padwise"], strict=True))
        print(
            f"  {side:15} {rate:6.1f} tokens/s, {share:4.0%} of that, {same} outputs as padwise's; "
            f"padwise is {rates['padwise'] / rate:.2f} times as fast",
            flush=True,
        )
        if same < LEAST_SAME.get(side, 0.9) * len(prompts):
            raise SystemExit("More outputs differ than rounding could explain")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a JSONL file of chats that end with the user")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", dest="tokens", type=int, default=128)
    parser.add_argument("--peers", nargs="*", choices=list(SIDES)[4:], default=list(SIDES)[4:])
    parser.add_argument("--openvino", type=Path, help="a virtual environment with openvino-genai and optimum-intel")
    parser.add_argument("--llama-cpp", type=lambda path: Path(path).absolute(), help="its source, built in build/")
    parser.add_argument("--rounds", type=int, default=1, help="one prompt gets four more")
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer, lines = AutoTokenizer.from_pretrained(args.model), args.data.read_text("utf-8").splitlines()
    chats = [json.loads(line)["messages"] for line in lines]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    names = ["padwise", *["OpenVINO"] * bool(args.openvino), *list(SIDES)[2:4] * bool(args.llama_cpp), *args.peers]
    with tempfile.TemporaryDirectory() as args.scratch:
        sides = {side: SIDES[side](args, model, tokenizer) for side in names}
        limit = best_flops()
        print(f"torch multiplies large matrices at {limit / 1e9:.0f} GFLOP/s")
        compare(sides, prompts[:1], args.rounds + 4, model, limit)
        compare(sides, prompts, args.rounds, model, limit)


if __name__ == "__main__":
    main()
