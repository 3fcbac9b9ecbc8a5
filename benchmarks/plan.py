"""`plan_packing` on shuffled lengths, beside a stable `numpy.argsort` of the same lengths as int64."""

import argparse
import statistics
import sys
from functools import partial
from pathlib import Path

import numpy as np
from limit import timed

from padwise import plan_packing


def compare(name, lengths, max_length, rounds):
    runs = [
        (timed(plan_packing, lengths, max_length), timed(partial(np.argsort, kind="stable"), lengths)[0])
        for _ in range(rounds)
    ]
    plan = runs[0][0][1]
    if np.bincount(plan.row_of, lengths).max() > max_length:
        sys.exit("A row is too long")
    ours, sort = statistics.median(run[0][0] for run in runs), statistics.median(run[1] for run in runs)
    print(f"{name}: {len(lengths):,} sequences, rows of {max_length:,}")
    print(f"  {plan.num_rows:,} rows, lower bound {plan.lower_bound:,}, {plan.fill:.2%} full")
    print(f"  {ours:.2f} s, which is {ours / sort:.2f} times argsort's {sort:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "histograms", nargs="*", type=Path, help="a length and a count on each line, up to the row's length"
    )
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    random = np.random.default_rng(0)
    for path in args.histograms:
        lengths, counts = np.loadtxt(path, np.int64).T
        compare(path.stem, random.permutation(np.repeat(lengths, counts)), int(lengths.max()), args.rounds)
    compare("log-normal", random.lognormal(8, 1.5, 10**6).astype(np.int64).clip(1, 2**17), 2**17, args.rounds)


if __name__ == "__main__":
    main()
