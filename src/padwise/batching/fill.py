"""The share of real tokens that each way of batching reaches, worked out from a histogram of lengths."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Fill:
    fixed: float  # every row padded to the maximum length
    dynamic: float  # batches in the data's order, each padded to its longest row
    bucketed: float  # the same, after sorting by length
    packed: float  # several sequences in each row of the maximum length


class LengthTally:
    """Takes lengths in the data's order, in memory that grows with the distinct lengths alone."""

    def __init__(self, batch_size: int, max_length: int | None) -> None:
        self.counts: Counter[int] = Counter()
        self._batch_size, self._limit = batch_size, max_length
        self._batch: list[int] = []
        self._dynamic_slots = 0

    @property
    def max_length(self) -> int:
        """The given one, or else the longest sequence."""
        return self._limit or max(self.counts, default=0)

    def add(self, length: int) -> None:
        self.counts[length] += 1
        self._batch.append(min(length, self._limit or length))
        if len(self._batch) == self._batch_size:
            self._dynamic_slots += self._batch_size * max(self._batch)
            self._batch.clear()

    def fill(self) -> Fill | None:
        """None if there are no tokens."""
        clipped: Counter[int] = Counter()
        for length, count in self.counts.items():
            clipped[min(length, self.max_length)] += count
        tokens = sum(length * count for length, count in clipped.items())
        if not tokens:
            return None
        return Fill(
            fixed=tokens / (clipped.total() * self.max_length),
            dynamic=tokens / (self._dynamic_slots + len(self._batch) * max(self._batch, default=0)),
            bucketed=tokens / _bucketed_slots(clipped, self._batch_size),
            packed=tokens / (packed_rows(clipped, self.max_length) * self.max_length),
        )


def _bucketed_slots(counts: Mapping[int, int], batch_size: int) -> int:
    slots = free = width = 0  # the open batch has `free` places left, each `width` long
    for length in sorted(counts, reverse=True):
        joining = min(free, counts[length])
        rest = counts[length] - joining
        slots += joining * width + rest * length
        free, width = (-rest % batch_size, length) if rest else (free - joining, width)
    return slots


def packed_rows(counts: Mapping[int, int], max_length: int) -> int:
    """How many rows best-fit decreasing needs. Rows with the same room left are filled together."""
    rows = 0
    rows_with: Counter[int] = Counter()
    rooms: list[int] = []  # the keys of `rows_with`, sorted

    def leave(room: int, count: int) -> None:
        if count and not rows_with[room]:
            insort(rooms, room)
        rows_with[room] += count

    for length in sorted(filter(None, counts), reverse=True):
        waiting = counts[length]
        while waiting:
            index = bisect_left(rooms, length)
            room = rooms[index] if index < len(rooms) else max_length
            each = min(room // length, waiting)
            used = waiting // each
            if index == len(rooms):
                rows += used
            else:
                used = min(used, rows_with[room])
                rows_with[room] -= used
                if not rows_with[room]:
                    del rooms[index]
            leave(room - each * length, used)
            waiting -= each * used
    return rows
