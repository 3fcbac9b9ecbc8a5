"""`plan_packing`: choose rows on the histogram of lengths, then deal the sequences into them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from padwise.batching.lengths import as_lengths, require_count, stable_order, steps_within
from padwise.batching.packing.arc_flow import relax
from padwise.batching.packing.heuristics import Histogram, Packing, best_fit, exact_fill

_REAL_GAP = 0.001  # the share of rows that is worth a linear program


@dataclass(frozen=True, eq=False)
class PackingPlan:
    """Which sequences share a row.

    Attributes:
        row_of: Each sequence's row.
        num_rows: How many rows there are.
        lower_bound: No packing has fewer rows than this.
        fill: The share of the rows' slots that hold real tokens.
    """

    row_of: NDArray[np.int64]
    num_rows: int
    lower_bound: int
    fill: float

    def by_row(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return `order` and `edges`, such that row `i` holds the sequences `order[edges[i] : edges[i + 1]]`."""
        return stable_order(self.row_of), np.concatenate([[0], np.bincount(self.row_of).cumsum()])


def plan_packing(lengths: Iterable[int], max_length: int, *, seed: int = 0) -> PackingPlan:
    """Put each sequence into a row of at most `max_length` tokens, in as few rows as can be found quickly.

    >>> plan = plan_packing([5, 4, 3, 3, 3, 2], 10)
    >>> plan.num_rows, plan.lower_bound, plan.fill
    (2, 2, 1.0)

    Args:
        lengths: Each sequence's number of tokens.
        max_length: The most tokens in a row. A longer sequence raises.
        seed: Shuffles the rows, and the sequences of equal length among them. It does not change the number of rows.
    """
    sizes = as_lengths(lengths, max_length, "max_length")
    require_count("seed", seed, least=0)
    packing, lower_bound = fewest_rows(histogram_of(sizes), int(max_length))
    fill = int(sizes.sum()) / (packing.rows * int(max_length)) if packing.rows else 1.0
    return PackingPlan(deal(sizes, packing, np.random.default_rng(seed)), packing.rows, lower_bound, fill)


def histogram_of(lengths: NDArray[np.int64]) -> Histogram:
    counts = np.bincount(lengths)
    present = counts.nonzero()[0]
    return dict(zip(present.tolist(), counts[present].tolist(), strict=True))


def fewest_rows(counts: Histogram, max_length: int) -> tuple[Packing, int]:
    """Return the best packing found, and a lower bound on any."""
    lower_bound = _lower_bound(counts, max_length)
    best = _best_heuristic(counts, max_length, lower_bound)
    if best.rows - lower_bound > max(_REAL_GAP * lower_bound, 1) and (relaxed := relax(counts, max_length)):
        lower_bound = max(lower_bound, relaxed.lower_bound)
        rest = _best_heuristic(relaxed.left_over, max_length, lower_bound - relaxed.whole_rows.rows)
        best = min(best, relaxed.whole_rows + rest, key=lambda packing: packing.rows)
    return best, lower_bound


def deal(lengths: NDArray[np.int64], packing: Packing, random: np.random.Generator) -> NDArray[np.int64]:
    """Return each sequence's row, with the rows in random order."""
    placements = np.array(packing.placements, np.int64).reshape(-1, 4)
    length, first, rows, each = placements[stable_order(placements[:, 0])].T
    places = np.repeat(np.repeat(first, rows) + steps_within(rows), np.repeat(each, rows))
    places = random.permutation(packing.rows)[places]
    for same_length in np.split(places, (rows * each).cumsum()[np.diff(length).nonzero()[0]]):
        random.shuffle(same_length)
    row_of = np.empty(len(places), np.int64)
    row_of[stable_order(lengths)] = places
    return row_of


def _best_heuristic(counts: Histogram, max_length: int, lower_bound: int) -> Packing:
    first = best_fit(counts, max_length)
    if first.rows <= lower_bound:
        return first
    return min(first, exact_fill(counts, max_length), key=lambda packing: packing.rows)


def _lower_bound(counts: Histogram, max_length: int) -> int:
    """Bound the rows by Martello and Toth's L2, and by a count of the sequences of which only so many fit in a row."""
    if not counts:
        return 0
    lengths, number = np.array(sorted(counts.items()), np.int64).T
    # Of the sequences from each length up: how many there are, and their tokens.
    at_least, tokens = (np.append(values[::-1].cumsum()[::-1], 0) for values in (number, lengths * number))
    by_count = -(-at_least[:-1] // (max_length // lengths))
    # With nothing shorter than k to put beside it, a sequence longer than max_length - k takes a whole row.
    short = (2 * lengths <= max_length).nonzero()[0]
    alone = np.searchsorted(lengths, max_length - lengths[short], side="right")
    by_tokens = at_least[alone] - (tokens[alone] - tokens[short]) // max_length
    return int(max(by_count.max(), by_tokens.max(initial=0)))
