"""Find the beginnings that sequences have in common, so that each is computed once."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class PrefixTree:
    """The distinct tokens of some sequences. Two tokens are the same if all before them are the same too.

    A branch is a sequence with tokens of its own, which are its last. A sequence that repeats another is no branch.
    """

    distinct: Integers  # each distinct token's index among all tokens, branch by branch
    node_of: Integers  # each token's index among the distinct ones
    paths: list[Integers]  # for each branch, the nodes of its whole sequence
    own_lengths: list[int]  # for each branch, how many of those are its own
    sequences: list[int]  # for each branch, which sequence it is


def prefix_tree(tokens: Integers, lengths: Integers) -> PrefixTree:
    """Build the tree of sequences that lie end to end. `tokens` is [tokens, features], such as ids and positions."""
    starts = (lengths.cumsum() - lengths).tolist()
    sequences = [tokens[start : start + length] for start, length in zip(starts, lengths.tolist(), strict=True)]
    node_of = np.empty(len(tokens), np.int64)
    distinct, paths, branches, nodes = [], [], [], 0
    previous, path = tokens[:0], node_of[:0]
    # In sorted order, no earlier sequence has more in common with a sequence than the one just before it.
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes()):
        sequence, start = sequences[index], starts[index]
        common = _common_length(previous, sequence)
        own = len(sequence) - common
        previous, path = sequence, np.concatenate([path[:common], np.arange(nodes, nodes + own)])
        node_of[start : start + len(sequence)] = path
        if own:
            distinct.append(np.arange(start + common, start + len(sequence)))
            paths.append(path)
            branches.append(index)
            nodes += own
    return PrefixTree(np.concatenate(distinct), node_of, paths, list(map(len, distinct)), branches)


def _common_length(first: Integers, second: Integers) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero((first[:length] != second[:length]).any(1))
    return int(differences[0]) if len(differences) else length
