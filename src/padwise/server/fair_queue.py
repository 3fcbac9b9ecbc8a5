"""A queue in which small work passes large work, and large work is never starved."""

import heapq
import itertools
from typing import Generic, TypeVar

Item = TypeVar("Item")


class FairQueue(Generic[Item]):
    """Fair queueing: items leave in the order in which they would end if all were worked on at once, equally."""

    def __init__(self) -> None:
        self._waiting: list[tuple[float, int, int, Item]] = []  # a heap of each one's end, number and size
        self._numbers = itertools.count()
        self._clock = 0.0  # the work that an item which had always been there would have got
        # The most items since the queue was empty. Those that left early would still be there under equal sharing.
        self._sharers = 0

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def next_size(self) -> int:
        return self._waiting[0][2]

    def put(self, item: Item, size: int) -> None:
        heapq.heappush(self._waiting, (self._clock + size, next(self._numbers), size, item))
        self._sharers = max(self._sharers, len(self._waiting))

    def pop(self) -> Item:
        _, _, size, item = heapq.heappop(self._waiting)
        self._clock += size / self._sharers
        if not self._waiting:
            self._clock, self._sharers = 0.0, 0
        return item
