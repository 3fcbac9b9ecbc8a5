"""`check` on a token file, after start-up, beside one numpy pass that finds each EOS."""

import argparse
import json
import statistics
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from limit import timed
from measure import PADWISE
from transformers import AutoTokenizer

import padwise


def write(path, documents, tokens, dtype, *, has_index):
    """Repeat the documents until there are so many tokens."""
    once, repeats = np.concatenate(documents).astype(dtype), -(-tokens // sum(map(len, documents)))
    with path.open("wb") as file:
        for _ in range(repeats):
            once.tofile(file)
    if has_index:
        lengths = np.tile(np.array(list(map(len, documents)), np.int32), repeats)
        header = b"MMIDIDX\0\0" + struct.pack(
            "<QBQQ", 1, 8 if once.itemsize == 2 else 4, len(lengths), len(lengths) + 1
        )
        arrays = (lengths, (lengths.cumsum() - lengths) * once.itemsize, np.arange(len(lengths) + 1))
        path.with_suffix(".idx").write_bytes(header + b"".join(each.tobytes() for each in arrays))


def places_of(token, ids):
    """In blocks that fit the processor's cache, which is several times as fast as all at once."""
    return np.concatenate([at + np.flatnonzero(ids[at : at + 2**18] == token) for at in range(0, len(ids), 2**18)])


def peak_mb(command):
    """Measure it from a small process, since a child starts with its parent's peak."""
    script = f"from measure import run; print(run({list(map(str, command))}).peak_mb)"
    return float(subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parent))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a JSONL file of chats, whose texts become the documents")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=10**9)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    tokenizer, lines = AutoTokenizer.from_pretrained(args.model), args.data.read_text("utf-8").splitlines()
    texts = ["\n\n".join(each["content"] for each in json.loads(line)["messages"]) for line in lines]
    documents = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts)["input_ids"]]
    dtype = np.uint16 if len(tokenizer) <= 2**16 else np.int32
    for kind in ("flat", "Megatron"):
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, "train.bin"), documents, args.tokens, dtype, has_index=kind == "Megatron")
            report = padwise.check(args.model, path, weights=False)
            sides = (
                lambda path=path: places_of(tokenizer.eos_token_id, np.memmap(path, dtype, "r")),
                lambda path=path: padwise.check(args.model, path, weights=False),
                lambda: padwise.check(args.model, weights=False),
            )
            if len(sides[0]()) != report.data.rows or not report.ok:
                raise SystemExit(f"The documents differ, or the file fails: {report.findings}")
            rounds = [[timed(each)[0] for each in sides] for _ in range(args.rounds)]
            peer, whole, start_up = map(statistics.median, zip(*rounds, strict=True))
            peak = peak_mb([*PADWISE, "check", args.model, path, "--no-weights"])
        print(
            f"{kind:8} {report.data.tokens:,} tokens in {report.data.rows:,} documents: numpy {peer:.2f} s, padwise "
            f"{whole - start_up:.2f} s, which is {peer / (whole - start_up):.2f} of the rate; {peak:,.0f} MB"
        )


if __name__ == "__main__":
    main()
