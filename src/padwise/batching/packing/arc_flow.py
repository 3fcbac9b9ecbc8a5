"""Packing as a linear program: the arc-flow model of Valério de Carvalho.

A node is a number of tokens in a row, an arc adds one sequence, and a path from node 0 is a row. The least flow that
carries every sequence is a lower bound, and its paths, rounded down, are nearly a whole packing.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from padwise.batching.packing.heuristics import Histogram, Packing

_MAX_ARCS = 80_000  # which take a few seconds
_MAX_LENGTH = 2048
_NOISE = 1e-6


@dataclass(frozen=True)
class Relaxation:
    lower_bound: int
    whole_rows: Packing
    left_over: Histogram


def relax(counts: Histogram, max_length: int) -> Relaxation | None:
    """Solve the linear program. Returns None where it would be too large to be quick."""
    arcs = _arcs(counts, max_length) if max_length <= _MAX_LENGTH else []
    if not 0 < len(arcs) <= _MAX_ARCS or (flows := _solve(arcs, counts, max_length)) is None:
        return None
    packing, left, total = Packing(), Counter(counts), 0.0
    for pattern, flow in _paths(arcs, flows):
        total += flow
        if times := min(int(flow + _NOISE), *(left[length] // each for length, each in pattern.items())):
            packing.add(pattern, times)
            left.subtract({length: each * times for length, each in pattern.items()})
    return Relaxation(math.ceil(total * (1 - 1e-9) - 1e-3), packing, +left)


def _arcs(counts: Histogram, max_length: int) -> list[tuple[int, int]]:
    """List the arcs as (start, length). A row takes its sequences longest first, which spares most arcs."""
    arcs: list[tuple[int, int]] = []
    reached = {0}
    for length in sorted(counts, reverse=True):
        starts: set[int] = set()
        fresh = reached
        for _ in range(min(counts[length], max_length // length)):
            fresh = {start for start in fresh if start + length <= max_length} - starts
            starts |= fresh
            fresh = {start + length for start in fresh}
        reached = reached | {start + length for start in starts}
        arcs += [(start, length) for start in sorted(starts)]
        if len(arcs) > _MAX_ARCS:
            break
    return arcs


def _solve(arcs: list[tuple[int, int]], counts: Histogram, max_length: int) -> NDArray[np.float64] | None:
    """Return the least flow on each arc, or None if the solver fails.

    Constraint n says that no more rows go on from node n than reach it. Constraint max_length + n is length n's count.
    """
    import highspy

    starts, lengths = np.array(arcs).T
    lower, upper = np.zeros(2 * max_length + 1), np.full(2 * max_length + 1, np.inf)
    lower[0] = -np.inf  # rows start at node 0
    for length, count in counts.items():
        lower[max_length + length] = upper[max_length + length] = count

    program = highspy.HighsLp()
    program.num_col_, program.num_row_ = len(arcs), len(lower)
    program.col_cost_ = (starts == 0).astype(float)
    program.col_lower_, program.col_upper_ = np.zeros(len(arcs)), np.full(len(arcs), np.inf)
    program.row_lower_, program.row_upper_ = lower, upper
    program.a_matrix_.start_ = np.arange(len(arcs) + 1) * 3
    program.a_matrix_.index_ = np.stack([starts, starts + lengths, max_length + lengths], axis=1).ravel()
    program.a_matrix_.value_ = np.tile([-1.0, 1.0, 1.0], len(arcs))

    solver = highspy.Highs()
    solver.setOptionValue("output_flag", False)
    solver.setOptionValue("solver", "ipm")
    solver.passModel(program)
    solver.run()
    is_solved = solver.getModelStatus() == highspy.HighsModelStatus.kOptimal
    return np.array(solver.getSolution().col_value) if is_solved else None


def _paths(arcs: list[tuple[int, int]], flows: NDArray[np.float64]) -> Iterator[tuple[Counter[int], float]]:
    """Yield the lengths on each path, and the flow along it."""
    onward: defaultdict[int, dict[int, float]] = defaultdict(dict)
    for (start, length), flow in zip(arcs, flows.tolist(), strict=True):
        if flow > _NOISE:
            onward[start][length] = flow
    while onward[0]:
        path, node = [], 0
        while onward[node]:
            length = max(onward[node], key=onward[node].__getitem__)
            path.append((node, length))
            node += length
        flow = min(onward[node][length] for node, length in path)
        for node, length in path:
            onward[node][length] -= flow
            if onward[node][length] <= _NOISE:
                del onward[node][length]
        yield Counter(length for _, length in path), flow
