"""Scoring each question's solutions in float32, beside lm-evaluation-harness's `hf` model at several batch sizes.

Tokenizing is timed, and loading is not. The harness's `local-completions` client then asks `padwise serve` for some of
the same pairs. All must give the same log-likelihoods.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from limit import timed
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from measure import PADWISE
from serve import server

import padwise

SERVED = 32  # pairs


def loglikelihoods(harness, pairs):
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    return [logprob for logprob, _ in harness.loglikelihood(requests, disable_tqdm=True)]


def difference(side, found, expected):
    if not (largest := np.abs(np.subtract(found, expected)).max()) < 1e-3:
        raise SystemExit(f"The scores of {side} differ by {largest:.1e}")
    return f"scores within {largest:.0e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a JSONL file whose rows have a question and its solutions")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 16])
    args = parser.parse_args()

    rows = [json.loads(line) for line in args.data.read_text("utf-8").splitlines()[: args.rows]]
    pairs = [(f"Question: {row['question']}\nAnswer:", f" {each}") for row in rows for each in row["solutions"]]
    scorer = padwise.Scorer(args.model, device="cpu")
    ours, scores = timed(scorer.score, pairs)
    expected = [each.logprob for each in scores]
    print(f"{len(pairs):,} pairs, {sum(len(each.logprobs) for each in scores):,} scored tokens")
    print(f"  padwise         {ours:6.1f} s", flush=True)
    for size in args.batch_sizes:
        seconds, found = timed(loglikelihoods, HFLM(args.model, dtype="float32", device="cpu", batch_size=size), pairs)
        ratio = f"padwise is {seconds / ours:.2f} times as fast"
        print(f"  hf, batch of {size:<2} {seconds:6.1f} s, {difference('hf', found, expected)}; {ratio}", flush=True)
    with server([*PADWISE, "serve", args.model, "--device", "cpu"]) as send:
        client = LocalCompletionsAPI(model=args.model, base_url=f"http://127.0.0.1:{send.port}/v1/completions")
        found = loglikelihoods(client, pairs[:SERVED])
    print(f"  local-completions, on {len(found)} pairs: {difference('the server', found, expected[:SERVED])}")


if __name__ == "__main__":
    main()
