"""Scanning chats with `padwise.check` beside `datasets.map` over `apply_chat_template`, and the scan's memory.

Each side runs in a new process. The clock starts after its imports, and covers loading the tokenizer, reading the file
and encoding it; for padwise, also every rule. Both must give the same histogram of lengths.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from measure import PADWISE, alternate, median, require_equal

OURS = "padwise.check"
PEERS = {"datasets.map": False, "datasets.map, batched": True}


def run_side(side, model, path):
    from transformers import AutoConfig, AutoTokenizer

    AutoConfig.from_pretrained(model)  # both sides load it, and the first time imports seconds' worth of torch
    if side == OURS:
        from padwise import check

        start = time.perf_counter()
        lengths = check(model, path).data.lengths
        return time.perf_counter() - start, lengths

    import datasets

    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        tokenizer = AutoTokenizer.from_pretrained(model)
        chats = datasets.Dataset.from_json(path, cache_dir=cache)
        encoded = chats.map(
            lambda rows: tokenizer.apply_chat_template(rows["messages"]), batched=PEERS[side], remove_columns="messages"
        )
        seconds = time.perf_counter() - start
        return seconds, Counter(encoded.data["input_ids"].combine_chunks().value_lengths().to_pylist())


def write_chats(sources, target, times):
    """Rows of `messages`, or of `question` and `answer`, as one file of chats."""
    lines = []
    for row in (json.loads(line) for source in sources for line in source.read_text("utf-8").split("\n") if line):
        turns = row.get("messages") or [
            {"role": "user", "content": row["question"]},
            {"role": "assistant", "content": row["answer"]},
        ]
        lines.append(json.dumps({"messages": turns}) + "\n")
    with target.open("w", encoding="utf-8") as file:
        for _ in range(times):
            file.writelines(lines)
    return f"{len(lines) * times:,} chats, {target.stat().st_size / 1e6:.1f} MB"


def compare_speed(model, path, rounds):
    commands = {
        side: [sys.executable, __file__, str(path), "--model", model, "--side", side] for side in (OURS, *PEERS)
    }
    results = {side: [json.loads(run.output) for run in runs] for side, runs in alternate(commands, rounds).items()}
    require_equal("lengths", *(runs[0]["lengths"] for runs in results.values()))
    seconds = {side: statistics.median(run["seconds"] for run in runs) for side, runs in results.items()}
    for side, time_taken in seconds.items():
        ratio = "" if side == OURS else f"   padwise is {time_taken / seconds[OURS]:.2f} times as fast"
        print(f"  {side:22} {time_taken:6.2f} s{ratio}")


def compare_memory(model, small, large):
    runs = alternate({path: [*PADWISE, "check", model, str(path), "--format", "json"] for path in (small, large)}, 1)
    tokens = [json.loads(runs[path][0].output)["data"]["tokens"] for path in (small, large)]
    require_equal("token counts", 10 * tokens[0], tokens[1])
    once, tenfold = (median(runs[path], "peak_mb") for path in (small, large))
    print(f"Peak memory of the command: {once:.0f} MB, then {tenfold:.0f} MB: {tenfold / once:.2f} times as much")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path, help="JSONL files of messages, or of questions and answers")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()

    if args.side:
        seconds, lengths = run_side(args.side, args.model, str(args.data[0]))
        print(json.dumps({"seconds": seconds, "lengths": sorted(lengths.items())}))
        return
    with tempfile.TemporaryDirectory() as folder:
        once, tenfold = Path(folder, "once.jsonl"), Path(folder, "tenfold.jsonl")
        for path, times in ((once, 1), (tenfold, 10)):
            print(write_chats(args.data, path, times))
            compare_speed(args.model, path, args.rounds)
        compare_memory(args.model, once, tenfold)


if __name__ == "__main__":
    main()
