"""Embedding texts in float32, beside its peers. The sides take turns; tokenizing is timed, and loading is not."""

import argparse
import json
import statistics
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import openvino_peer
import torch
from huggingface_hub import hf_hub_download
from limit import best_flops, flops_a_token, timed
from sentence_transformers import SentenceTransformer
from sorted_batches import embed_sorted

import padwise

MODEL, ONNX_EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"


def onnx_runtime(onnx, tokenizer, max_length):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(onnx, options)
    return lambda texts: embed_sorted(texts, tokenizer, max_length, lambda batch: session.run(None, batch)[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a JSONL file of texts")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--openvino", type=Path, help="a virtual environment with openvino and transformers")
    args = parser.parse_args()
    warnings.simplefilter("ignore", padwise.PadwiseWarning)  # all sides cut the same texts
    onnxruntime.disable_telemetry_events()

    texts = [json.loads(line)["text"] for line in args.data.read_text("utf-8").splitlines()]
    theirs = SentenceTransformer(MODEL, device="cpu")
    onnx, max_length = hf_hub_download(ONNX_EXPORT, "onnx/model.onnx"), theirs.max_seq_length
    here = {
        "padwise": padwise.Embedder(MODEL, device="cpu").embed,
        "sentence-transformers": theirs.encode,
        "ONNX Runtime": onnx_runtime(onnx, theirs.tokenizer, max_length),
    }
    for run in here.values():
        run(texts[:32])
    sides = {side: partial(timed, run, texts) for side, run in here.items()}
    if args.openvino:
        job = {"onnx": onnx, "name": MODEL, "texts": texts, "max_length": max_length}
        sides["OpenVINO"] = partial(openvino_peer.run_in, args.openvino, "embed", **job)
    rounds = [{side: run() for side, run in sides.items()} for _ in range(args.rounds)]

    tokens = sum(map(len, theirs.tokenizer(texts, truncation=True, max_length=max_length)["input_ids"]))
    limit, work = best_flops(), tokens * flops_a_token(theirs[0].auto_model.encoder)
    print(f"{len(texts):,} texts of {tokens:,} tokens. torch multiplies large matrices at {limit / 1e9:.0f} GFLOP/s")
    seconds = {side: statistics.median(each[side][0] for each in rounds) for side in sides}
    for side, taken in seconds.items():
        if np.abs(rounds[0][side][1] - rounds[0]["padwise"][1]).max() > 1e-4:
            raise SystemExit(f"The vectors of {side} differ")
        ratio = f"padwise is {taken / seconds['padwise']:.2f} times as fast"
        print(f"  {side:22} {len(texts) / taken:4.0f} texts/s, {work / taken / limit:4.0%} of that; {ratio}")


if __name__ == "__main__":
    main()
