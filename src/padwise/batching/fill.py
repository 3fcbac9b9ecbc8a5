"""The share of real tokens that each way of batching reaches, worked out from a histogram of lengths."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from padwise.batching.packing.plan import fewest_rows


@dataclass(frozen=True)
class Fill:
    fixed: float  # every row padded to the maximum length
    dynamic: float  # batches in the data's order, each padded to its longest row
    bucketed: float  # the same, after sorting by length
    packed: float  # several sequences in each row of the maximum length


class LengthTally:
    """A count of lengths, taken in the data's order, in memory that grows with the distinct lengths alone."""

    def __init__(self, batch_size: int, max_length: int | None) -> None:
        self.counts: Counter[int] = Counter()
        self._batch_size, self._limit = batch_size, max_length
        self._batch: list[int] = []
        self._dynamic_slots = 0

    @property
    def max_length(self) -> int:
        """The maximum length that was given, or else the longest sequence."""
        return self._limit or max(self.counts, default=0)

    @property
    def is_full_but_for_one(self) -> bool:
        """Say whether all rows but one are nearly full, as after packing or after cutting a stream."""
        longest = min(max(self.counts, default=0), self.max_length)
        return self.counts.total() > 2 and sum(n for length, n in self.counts.items() if length < 0.9 * longest) <= 1

    def add(self, length: int) -> None:
        self.counts[length] += 1
        self._batch.append(min(length, self._limit or length))
        if len(self._batch) == self._batch_size:
            self._dynamic_slots += self._batch_size * max(self._batch)
            self._batch.clear()

    @cached_property
    def fill(self) -> Fill | None:
        """Each way's share of real tokens, or None if there are no tokens. Ask once all lengths are in."""
        clipped: Counter[int] = Counter()
        for length, count in self.counts.items():
            clipped[min(length, self.max_length)] += count
        tokens = sum(length * count for length, count in clipped.items())
        if not tokens:
            return None
        packing, _ = fewest_rows({length: count for length, count in clipped.items() if length}, self.max_length)
        return Fill(
            fixed=tokens / (clipped.total() * self.max_length),
            dynamic=tokens / (self._dynamic_slots + len(self._batch) * max(self._batch, default=0)),
            bucketed=tokens / _bucketed_slots(clipped, self._batch_size),
            packed=tokens / (packing.rows * self.max_length),
        )


def _bucketed_slots(counts: Mapping[int, int], batch_size: int) -> int:
    slots = free = width = 0  # the open batch has `free` places left, each `width` long
    for length in sorted(counts, reverse=True):
        joining = min(free, counts[length])
        rest = counts[length] - joining
        slots += joining * width + rest * length
        free, width = (-rest % batch_size, length) if rest else (free - joining, width)
    return slots
