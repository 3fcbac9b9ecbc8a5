"""Training with and without `unpad`, and `Generator` beside `generate`, on random models and random tokens.

It downloads nothing. The sides must give the same results, within what bfloat16 allows.
"""

import argparse
import copy
import sys
import time

import numpy as np
import torch
from limit import timed
from transformers import AutoConfig, AutoModelForCausalLM

import padwise

VOCABULARY = 32_000
# For each workload: the rows that share a prompt, and whether the rows differ in length.
WORKLOADS = {"chats": (1, True), "pairs": (2, True), "groups": (8, True), "nothing to save": (1, False)}


def build(model_type, width, device):
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 128, "head_dim": 64}
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": width // 64}
    hybrid = {"full_attn_idxs": list(range(1, width // 64, 3))} if model_type == "lfm2" else {}
    config = AutoConfig.for_model(model_type, vocab_size=VOCABULARY, **heads, **sizes, **hybrid)
    return AutoModelForCausalLM.from_config(config).to(device).train()


def make_batch(random, group, is_uneven, length, device):
    def tokens():
        size = np.clip(random.lognormal(-0.5, 0.7), 0.1, 2) * length / 2 if is_uneven else length / 2
        return torch.from_numpy(random.integers(10, VOCABULARY, int(size)))

    prompts = [tokens() for _ in range(8 // group)]
    rows = [torch.cat([prompt, tokens()]) for prompt in prompts for _ in range(group)]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def run(model, batches):
    """Seconds, peak memory and results, after one batch to warm up."""
    is_cuda, results = model.device.type == "cuda", []
    for index, batch in enumerate(batches):
        if index == 1:
            start = time.perf_counter()
            if is_cuda:
                torch.cuda.reset_peak_memory_stats()
        with torch.autocast("cuda", torch.bfloat16, enabled=is_cuda):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        results.append([loss.item(), norm.item()])  # which waits for the GPU
        model.zero_grad()
    return time.perf_counter() - start, torch.cuda.max_memory_allocated() / 1e6 if is_cuda else np.nan, results


def compare_generation(model, length):
    """96 prompts, 32 at a time. Rounding changes a random model's greedy tokens, so log-probabilities are compared."""
    random, new = np.random.default_rng(0), length // 4
    prompts = sorted((random.integers(10, VOCABULARY, random.integers(8, length)).tolist() for _ in range(96)), key=len)
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    generator = padwise.Generator(model, cache_gb=2)

    def theirs(some):
        for start in range(0, len(some), 32):
            rows = [torch.tensor(each) for each in some[start : start + 32]]
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left").to(model.device)
            model.generate(ids, attention_mask=(ids != 0).long(), max_new_tokens=new, do_sample=False).tolist()

    def ours(some):
        return generator.generate(some, new, 0, logprobs=0, stop_ids=[])

    for side in (theirs, ours):
        side([prompts[0][::-1]])
    (before, _), (after, completions) = timed(theirs, prompts), timed(ours, prompts)
    for done in completions[::8]:
        with torch.no_grad():
            logits = model(torch.tensor([done.prompt_ids + done.token_ids[:-1]], device=model.device)).logits[0, -new:]
        if not np.allclose(done.logprobs, logits.float().log_softmax(-1).amax(-1).cpu(), atol=0.1):
            sys.exit(f"Generator's log-probabilities differ from those of {model.config.model_type}")
    print(f"{model.config.model_type:6} {'generation':16} {before / after:5.2f} times as fast")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--width", type=int, default=768, help="the hidden size, from which the others follow")
    parser.add_argument("--length", type=int, default=512, help="of a typical row; the longest have twice as many")
    parser.add_argument("--batches", type=int, default=20)
    args = parser.parse_args()

    for model_type in ("llama", "lfm2"):
        plain = build(model_type, args.width, args.device)
        unpadded = padwise.unpad(copy.deepcopy(plain))
        for name, shape in WORKLOADS.items():
            random = np.random.default_rng(0)
            batches = [make_batch(random, *shape, args.length, args.device) for _ in range(args.batches + 1)]
            (before, peak_before, expected), (after, peak, found) = run(plain, batches), run(unpadded, batches)
            if not np.allclose(found, expected, rtol=0.02):
                sys.exit(f"The losses or the gradient norms differ on {name}: {found} and {expected}")
            print(
                f"{model_type:6} {name:16} {before / after:5.2f} times as fast, {peak:7,.0f} MB for {peak_before:7,.0f}"
            )
        compare_generation(plain.eval().to(torch.float32 if args.device == "cpu" else torch.bfloat16), args.length)


if __name__ == "__main__":
    main()
