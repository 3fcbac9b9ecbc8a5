"""Embedding texts in float32, beside its peers. The sides take turns; tokenizing is timed, and loading is not."""

import argparse
import json
import statistics
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from limit import best_flops, flops_a_token, timed
from sentence_transformers import SentenceTransformer

import padwise

MODEL, ONNX_EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"


def onnx_on_sorted_batches(tokenizer, max_length):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_EXPORT, "onnx/model.onnx"), options)

    def run(texts):
        encoded = tokenizer(texts, truncation=True, max_length=max_length)
        order, vectors = np.argsort(list(map(len, encoded["input_ids"]))), []
        for indexes in np.split(order, range(8, len(order), 8)):
            batch = tokenizer.pad(
                {key: [rows[i] for i in indexes] for key, rows in encoded.items()}, return_tensors="np"
            )
            sums = (session.run(None, dict(batch))[0] * batch["attention_mask"][..., None].astype(np.float32)).sum(1)
            vectors.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
        return np.concatenate(vectors)[np.argsort(order)]

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a JSONL file of texts")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    warnings.simplefilter("ignore", padwise.PadwiseWarning)  # all sides cut the same texts
    onnxruntime.disable_telemetry_events()

    texts = [json.loads(line)["text"] for line in args.data.read_text("utf-8").splitlines()]
    theirs = SentenceTransformer(MODEL, device="cpu")
    sides = {
        "padwise": padwise.Embedder(MODEL, device="cpu").embed,
        "sentence-transformers": theirs.encode,
        "ONNX Runtime": onnx_on_sorted_batches(theirs.tokenizer, theirs.max_seq_length),
    }
    for run in sides.values():
        run(texts[:32])
    rounds = [{side: timed(run, texts) for side, run in sides.items()} for _ in range(args.rounds)]

    tokens = sum(map(len, theirs.tokenizer(texts, truncation=True, max_length=theirs.max_seq_length)["input_ids"]))
    limit, work = best_flops(), tokens * flops_a_token(theirs[0].auto_model.encoder)
    print(f"{len(texts):,} texts of {tokens:,} tokens. The matrix-multiply limit is {limit / 1e9:.0f} GFLOP/s")
    seconds = {side: statistics.median(each[side][0] for each in rounds) for side in sides}
    for side, taken in seconds.items():
        if np.abs(rounds[0][side][1] - rounds[0]["padwise"][1]).max() > 1e-4:
            raise SystemExit(f"The vectors of {side} differ")
        ratio = f"padwise is {taken / seconds['padwise']:.2f} times as fast"
        print(f"  {side:22} {taken:5.1f} s, {work / taken / limit:4.0%} of the limit; {ratio}")


if __name__ == "__main__":
    main()
