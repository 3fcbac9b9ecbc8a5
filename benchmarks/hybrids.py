"""Eight replies to one prompt of 768 tokens, in random hybrid models of 4 layers and width 512.

`train` times forward and backward, beside the limit: as many tokens as are distinct, in one row. `generate` times eight
samples of 32 tokens, beside eight prompts of that length with nothing in common.
"""

import argparse
import copy
import statistics
import sys
from functools import partial

import numpy as np
import torch
from limit import timed
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

import padwise

VOCABULARY, PROMPT, REPLIES = 8000, 768, (31, 47, 62, 78, 94, 109, 125, 140)
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2}
# Each has three recurrent or convolutional layers, and one with attention.
MODELS = {
    "qwen3_5_text": {},
    "lfm2": HEADS | {"full_attn_idxs": [3]},
    "granitemoehybrid": HEADS
    | {"layer_types": ["mamba"] * 3 + ["attention"], "num_local_experts": 0, "shared_intermediate_size": 1536}
    | {"mamba_n_heads": 16, "mamba_d_head": 64, "mamba_d_state": 128},
}


def tokens(random, count):
    return random.integers(10, VOCABULARY, count).tolist()


def step(model, loss_of):
    loss_of(model).backward()
    gradient = torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])
    model.zero_grad()
    return gradient


def padded_loss(prompt, replies):
    ids = pad_sequence([torch.tensor(prompt + each) for each in replies], batch_first=True)
    labels = ids.masked_fill((ids == 0) | (torch.arange(ids.shape[1]) < len(prompt)), -100)
    return lambda model: model(input_ids=ids, attention_mask=(ids != 0).long(), labels=labels, use_cache=False).loss


def in_one_row(prompt, replies, **inputs):
    """The loss of the prompt and the replies end to end. Like padwise, it computes the logits of every token."""
    ids, ends = torch.tensor([prompt + [each for reply in replies for each in reply]]), np.cumsum(REPLIES) + len(prompt)
    before = torch.arange(len(prompt) - 1, ids.shape[1] - 1)
    before[ends[:-1] - len(prompt)] = len(prompt) - 1
    return lambda model: cross_entropy(
        model(input_ids=ids, use_cache=False, **inputs).logits[0, before], ids[0, len(prompt) :]
    )


def tree_recurrence_side(model, prompt, replies):
    """It takes TRL's tree of segments. TRL's attention for those needs a GPU, so SDPA gets a mask."""
    import tree_recurrence

    support = tree_recurrence.install(model)
    if support.mode != "tree":
        sys.exit(support.reason)
    sizes = [len(prompt), *map(len, replies)]
    segment = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    paths = [torch.nonzero((segment == 0) | (segment == each))[:, 0] for each in range(len(sizes))]
    mask = ((segment[:, None] == segment) | (segment == 0)).tril()
    kinds = {
        kind: mask[None, None] if "full" in kind or kind == "attention" else None for kind in model.config.layer_types
    }
    return in_one_row(
        prompt,
        replies,
        attention_mask=kinds,
        position_ids=mask.sum(1)[None] - 1,
        tree_kv_index=torch.cat(paths),
        tree_cu_seqlens_q=torch.tensor([0, *np.cumsum(sizes)], dtype=torch.int32),
        tree_cu_seqlens_k=torch.tensor([0, *np.cumsum(list(map(len, paths)))], dtype=torch.int32),
    )


def train(plain, args):
    random = np.random.default_rng(0)
    prompt, replies = tokens(random, PROMPT), [tokens(random, each) for each in REPLIES]
    if args.checkpointing:
        plain.gradient_checkpointing_enable()
    unpadded = padwise.unpad(copy.deepcopy(plain.train()))
    sides = {
        "one row": partial(step, plain, in_one_row(prompt, replies)),
        "padwise": partial(step, unpadded, padded_loss(prompt, replies)),
    }
    runs = [{name: timed(side) for name, side in sides.items()} for _ in range(args.rounds + 1)][1:]
    results = {name: (statistics.median(each[name][0] for each in runs), runs[0][name][1]) for name in sides}
    results["padded"] = timed(step, plain, padded_loss(prompt, replies))
    if args.tree_recurrence:  # last, since it changes the model's module
        loss_of = tree_recurrence_side(plain, prompt, replies)
        results["tree-recurrence"] = min((timed(step, plain, loss_of) for _ in range(2)), key=lambda each: each[0])
    for name, (seconds, gradient) in results.items():
        gap = (gradient - results["padded"][1]).norm() / results["padded"][1].norm()
        print(f"  {name:16} {seconds:6.2f} s, {seconds / results['one row'][0]:.2f} times one row's", end="")
        print("" if name == "one row" else f"; gradients within {gap:.0e}", flush=True)
        if name != "one row" and not gap < 1e-3:
            sys.exit("The gradients differ")
    saved = padwise.savings(unpadded)
    print(f"  padwise computed {saved.computed_tokens / saved.slots:.1%} of the slots")


def generate(model, args):
    random, generator = np.random.default_rng(0), padwise.Generator(model.eval())

    def samples(prompts):
        requests = [{"input_ids": each, "seed": seed} for seed, each in enumerate(prompts)]
        return generator.generate(requests, 32, 1.0, logprobs=0, stop_ids=[])

    samples([tokens(random, 300)] * 2)
    shared, distinct = [], []
    for _ in range(args.rounds):
        seconds, found = timed(samples, [prompt := tokens(random, PROMPT)] * 8)
        shared.append(seconds)
        distinct.append(timed(samples, [tokens(random, PROMPT) for _ in range(8)])[0])
    (alone,) = padwise.Generator(model).generate([prompt], 32, 1.0, logprobs=0, stop_ids=[], seed=7)
    if (alone.token_ids, alone.logprobs) != (found[7].token_ids, found[7].logprobs):
        sys.exit("A sample differs from the one that it is alone")
    ours, unshared = statistics.median(shared), statistics.median(distinct)
    print(f"  {ours:.2f} s, and {unshared:.2f} s with nothing in common: {unshared / ours:.2f} times as fast")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["train", "generate"])
    parser.add_argument("--types", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--tree-recurrence", action="store_true", help="add that package as a peer")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    for model_type in args.types:
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES, **MODELS[model_type]))
        print(model_type)
        (train if args.job == "train" else generate)(model, args)


if __name__ == "__main__":
    main()
