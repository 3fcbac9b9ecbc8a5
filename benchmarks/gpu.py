"""padwise beside transformers on a GPU: training, generating, scoring and embedding, on random models and tokens.

It downloads nothing. The sides must give the same results, within what bfloat16 allows. transformers runs without
cuDNN's attention, which is quicker for it here: cuDNN builds a plan for each new shape of batch. `--cudnn` keeps it.
"""

import argparse
import copy
import sys

import numpy as np
import torch
from limit import timed
from tokenizers import Tokenizer, models
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedTokenizerFast

import padwise

VOCABULARY = 32_000
# For each workload: the rows that share a prompt, and whether the rows differ in length.
WORKLOADS = {"chats": (1, True), "pairs": (2, True), "groups": (8, True), "nothing to save": (1, False)}
TOKENIZER = PreTrainedTokenizerFast(
    tokenizer_object=Tokenizer(models.WordLevel({str(each): each for each in range(VOCABULARY)}, "1")), pad_token="0"
)


def build(model_type, width, device):
    layers = width // 128
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 256, "head_dim": 64}
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    hybrid = {"full_attn_idxs": list(range(1, layers, 3))} if model_type == "lfm2" else {}
    config = AutoConfig.for_model(model_type, vocab_size=VOCABULARY, **heads, **sizes, **hybrid)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config).train()


def show(model, name, before, after, more=""):
    print(
        f"{model.config.model_type:12} {name:16} {before:6.2f} s, {after:6.2f} s: {before / after:5.2f}x {more}",
        flush=True,
    )


def rows_of(random, group, is_uneven, length, count=8):
    def tokens():
        size = np.clip(random.lognormal(-0.5, 0.7), 0.1, 2) * length / 2 if is_uneven else length / 2
        return random.integers(10, VOCABULARY, int(size)).tolist()

    return [prompt + tokens() for prompt in [tokens() for _ in range(count // group)] for _ in range(group)]


def padded(rows, device, side="right"):
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side).to(device)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def in_sorted_batches(function, rows, size):
    order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
    batches = ([rows[index] for index in order[start : start + size]] for start in range(0, len(rows), size))
    found = [each for batch in batches for each in function(batch)]
    return [found[index] for index in np.argsort(order)]


def train(model, batches):
    results = []
    for batch in batches:
        with torch.autocast(model.device.type, torch.bfloat16):
            labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
            loss = model(**batch, labels=labels, use_cache=False).loss
        loss.backward()
        results.append([loss.item(), torch.nn.utils.get_total_norm([each.grad for each in model.parameters()]).item()])
        model.zero_grad()
    return results


def compare_training(plain, args):
    unpadded, is_cuda = padwise.unpad(copy.deepcopy(plain)), plain.device.type == "cuda"
    for name, shape in WORKLOADS.items():
        random, sides = np.random.default_rng(0), []
        batches = [padded(rows_of(random, *shape, args.length), plain.device) for _ in range(args.batches + 2)]
        for model in (plain, unpadded):
            train(model, batches[:2])
            if is_cuda:
                torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
            sides.append((*timed(train, model, batches[2:]), (torch.cuda.max_memory_allocated() - held) / 1e9))
        (before, expected, peak_before), (after, found, peak) = sides
        if not np.allclose(found, expected, rtol=0.02):
            sys.exit(f"The losses or the gradient norms differ on {name}: {found} and {expected}")
        show(plain, name, before, after, f"{peak_before:.1f} GB, {peak:.1f} GB beyond the weights")


@torch.no_grad()
def compare_generation(model, length):
    """96 prompts, 32 at a time. Rounding changes a random model's greedy tokens, so log-probabilities are compared."""
    random = np.random.default_rng(0)
    prompts = rows_of(random, 1, True, length, 96)
    sizes = {tuple(each): int(np.clip(random.lognormal(-0.5, 0.7), 0.1, 2) * length / 16) + 1 for each in prompts}
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    generator = padwise.Generator(model, cache_gb=4)

    def theirs(rows):
        most = max(sizes.get(tuple(each), 2) for each in rows)
        return model.generate(**padded(rows, model.device, "left"), max_new_tokens=most, do_sample=False).tolist()

    def ours(rows):
        requests = [{"input_ids": each, "max_new_tokens": sizes.get(tuple(each), 2)} for each in rows]
        return generator.generate(requests, temperature=0, logprobs=0, stop_ids=[])

    for side in (theirs, ours):
        side([each[::-1] for each in prompts[:32]])
    (before, _), (after, completions) = timed(in_sorted_batches, theirs, prompts, 32), timed(ours, prompts)
    for done in completions[::8]:
        ids = torch.tensor([done.prompt_ids + done.token_ids[:-1]], device=model.device)
        expected = model(ids).logits[0, -len(done.token_ids) :].float().log_softmax(-1).amax(-1)
        if not np.allclose(done.logprobs, expected.cpu(), atol=0.25):
            sys.exit(f"Generator's log-probabilities differ from those of {model.config.model_type}")
    show(model, "generation", before, after, f"{sum(sizes.values()) / after:,.0f} new tokens a second")


@torch.no_grad()
def compare_scoring(model, length):
    rows, scorer = rows_of(np.random.default_rng(0), 4, True, length, 256), padwise.Scorer(model, tokenizer=TOKENIZER)

    def theirs(some):
        batch = padded(some, model.device)
        logprobs = model(**batch, use_cache=False).logits[:, :-1].log_softmax(-1, dtype=torch.float32)
        return (
            (logprobs.gather(2, batch["input_ids"][:, 1:, None])[..., 0] * batch["attention_mask"][:, 1:])
            .sum(1)
            .tolist()
        )

    for side in (theirs, scorer.score):
        side(rows[:16])
    (before, expected), (after, found) = timed(in_sorted_batches, theirs, rows, 16), timed(scorer.score, rows)
    if not np.allclose([each.logprob for each in found], expected, rtol=0.002):
        sys.exit(f"Scorer's log-probabilities differ from those of {model.config.model_type}")
    show(model, "scoring", before, after)


@torch.no_grad()
def compare_embedding(args):
    """BERT's base model in float16, on ids. The peer sorts them by length, as sentence-transformers does."""
    with torch.device(args.device):
        model = AutoModel.from_config(AutoConfig.for_model("bert", vocab_size=VOCABULARY), dtype=torch.half).eval()
    rows = rows_of(np.random.default_rng(0), 1, True, args.length // 8, 8 * args.length)
    embedder = padwise.Embedder(model, "mean", tokenizer=TOKENIZER)

    def theirs(some):
        batch = padded(some, model.device)
        mask = batch["attention_mask"][..., None]
        return ((model(**batch).last_hidden_state * mask).sum(1, dtype=torch.float32) / mask.sum(1)).cpu().numpy()

    def ours(some):
        return embedder.embed([{"input_ids": each} for each in some])

    for side in (theirs, ours):
        side(rows[:256])
    after, found = timed(ours, rows)
    for size in (32, 256):
        before, expected = timed(in_sorted_batches, theirs, rows, size)
        if not np.allclose(found, expected, atol=0.02):
            sys.exit("The embeddings differ")
        show(model, f"embedding by {size}", before, after, f"{len(rows) / after:,.0f} texts a second")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=["llama", "lfm2", "qwen3_5_text", "bert"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--width", type=int, default=2048, help="the hidden size, from which the others follow")
    parser.add_argument("--length", type=int, default=1024, help="of a typical row; the longest have twice as many")
    parser.add_argument("--batches", type=int, default=10)
    parser.add_argument("--cudnn", action="store_true", help="leave transformers its default attention kernels")
    args = parser.parse_args()

    torch.backends.cuda.enable_cudnn_sdp(args.cudnn)
    print(f"torch {torch.__version__}. Each line gives transformers' figure, and then padwise's.")
    for model_type in args.types:
        if model_type == "bert":
            compare_embedding(args)
            continue
        compare_training(model := build(model_type, args.width, args.device), args)
        compare_generation(model.eval().to(torch.bfloat16), args.length)
        compare_scoring(model, args.length)


if __name__ == "__main__":
    main()
