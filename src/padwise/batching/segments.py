"""Cut sequences that share prefixes into the calls of a recurrent layer, which can go on from a copy of a state."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

LEAST_STEM = 8  # tokens, which fill a convolution's state
LEAST_LEAF = 2  # A single token takes a layer's path for decoding, which may have no gradient.


class Segment(NamedTuple):
    """The tokens from `start` to `end` of a sequence. Others go on from a stem, and none from a leaf."""

    sequence: int
    start: int
    end: int
    stem: int | None  # the call whose state it goes on from


def plan_calls(lengths: Sequence[int], shared: Sequence[int], call_tokens: int, *, pads: bool) -> list[list[Segment]]:
    """Return each call's segments: first the stems, one to a call, and then the leaves.

    Args:
        lengths: Of the branches of a prefix tree, in its order.
        shared: How many tokens each has in common with the one before it.
        call_tokens: The tokens that cost as much as one more call. A prefix that saves fewer is computed again.
        pads: Whether leaves of different lengths may share a call, padded on the right.
    """
    stems: list[Segment] = []
    leaves: list[Segment] = []
    groups: list[tuple[int, int, int | None]] = [(0, len(lengths), None)]  # of neighbours that go on from one stem
    while groups:
        first, last, stem = groups.pop()
        start = 0 if stem is None else stems[stem].end
        if last - first == 1:
            leaves.append(Segment(first, start, lengths[first], stem))
            continue
        common = min(shared[first + 1 : last])
        end = min(common, min(lengths[first:last]) - LEAST_LEAF)
        if end - start >= LEAST_STEM and (end - start) * (last - first - 1) >= call_tokens:
            stems.append(Segment(first, start, end, stem))
            stem = len(stems) - 1
        cuts = [first, *(index for index in range(first + 1, last) if shared[index] == common), last]
        groups += [(*each, stem) for each in pairwise(cuts)]
    calls = [[each] for each in stems]
    for has_stem in (False, True):
        alike = [each for each in leaves if (each.stem is not None) == has_stem]
        calls += _by_length(alike, call_tokens if pads else 0)
    return calls


def _by_length(leaves: list[Segment], most_pads: int) -> Iterator[list[Segment]]:
    """Begin a narrower call wherever that saves the remaining leaves more than so many pads."""
    leaves, first = sorted(leaves, key=lambda each: each.start - each.end), 0
    sizes = [each.end - each.start for each in leaves]
    for index, size in enumerate(sizes):
        if (sizes[first] - size) * (len(sizes) - index) > most_pads:
            yield leaves[first:index]
            first = index
    if leaves:
        yield leaves[first:]
