"""Two quick ways to pack a histogram of lengths. Neither always wins."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

Histogram = Mapping[int, int]  # how many sequences have each length; both are positive

# How much `exact_fill` may search, in 64-bit words shifted: about a second. A time limit would make plans vary.
_SEARCH_BUDGET = 2 * 10**8
_STEP_COST = 128  # Python's own overhead for one shift, in words


@dataclass
class Packing:
    """Rows, described by lengths alone."""

    rows: int = 0
    # (length, first row, number of rows, sequences of that length in each of them)
    placements: list[tuple[int, int, int, int]] = field(default_factory=list)

    def add(self, pattern: Histogram, times: int) -> None:
        self.placements += [(length, self.rows, times, each) for length, each in pattern.items()]
        self.rows += times

    def __add__(self, other: "Packing") -> "Packing":
        moved = [(length, first + self.rows, rows, each) for length, first, rows, each in other.placements]
        return Packing(self.rows + other.rows, self.placements + moved)


def best_fit(counts: Histogram, max_length: int) -> Packing:
    """Pack by best-fit decreasing. Neighbouring rows with the same room left are filled together."""
    packing = Packing()
    spans: dict[int, list[tuple[int, int]]] = {}  # room -> (first row, number of rows)
    rooms: list[int] = []  # the keys of `spans`, sorted

    def leave(room: int, first: int, rows: int) -> None:
        if room and rows:
            if room not in spans:
                insort(rooms, room)
            spans.setdefault(room, []).append((first, rows))

    for length in sorted(counts, reverse=True):
        waiting = counts[length]
        while waiting:
            index = bisect_left(rooms, length)
            room = rooms[index] if index < len(rooms) else max_length
            each = min(room // length, waiting)
            used = waiting // each
            if index == len(rooms):
                first = packing.rows
                packing.rows += used
            else:
                first, rows = spans[room].pop()
                used = min(used, rows)
                leave(room, first + used, rows - used)
                if not spans[room]:
                    del spans[room], rooms[index]
            packing.placements.append((length, first, used, each))
            leave(room - each * length, first, used)
            waiting -= each * used
    return packing


def exact_fill(counts: Histogram, max_length: int) -> Packing:
    """Start each row with the longest sequence left, and fill it to the last token by subset sum.

    What remains when the search budget runs out goes to `best_fit`.
    """
    packing, left, lengths = Packing(), dict(counts), sorted(counts)
    budget = _SEARCH_BUDGET
    while lengths and budget > 0:
        longest = lengths[-1]
        room = max_length - longest
        left[longest] -= 1
        pattern, steps = _fullest_subset(_bundles(left, lengths, room), room)
        left[longest] += 1
        pattern[longest] = pattern.get(longest, 0) + 1
        budget -= steps * (room // 64 + _STEP_COST)

        times = min(left[length] // each for length, each in pattern.items())
        packing.add(pattern, times)
        for length, each in pattern.items():
            left[length] -= each * times
            if not left[length]:
                del left[length], lengths[bisect_left(lengths, length)]
    return packing + best_fit(left, max_length)


def _bundles(left: Histogram, lengths: list[int], room: int) -> Iterator[tuple[int, int]]:
    """Yield (length, copies), longest first, in bundles of 1, 2, 4... that add up to any number of copies that fit."""
    for index in reversed(range(bisect_right(lengths, room))):
        length, size = lengths[index], 1
        copies = min(left[length], room // length)
        while copies:
            size = min(size, copies)
            yield length, size
            copies, size = copies - size, size * 2


def _fullest_subset(bundles: Iterator[tuple[int, int]], room: int) -> tuple[dict[int, int], int]:
    """Return the bundles that come closest to `room`, preferring early ones, and how many were tried."""
    within, reachable = (2 << room) - 1, 1  # bit n is set if some bundles add up to n
    tried = []
    for length, copies in bundles:
        tried.append((length, copies, reachable))
        reachable |= (reachable << length * copies) & within
        if reachable >> room:
            break
    subset: dict[int, int] = {}
    total = reachable.bit_length() - 1
    for length, copies, without in reversed(tried):
        if not without >> total & 1:
            subset[length] = subset.get(length, 0) + copies
            total -= length * copies
    return subset, len(tried)
