"""A tokenized text, and which of its characters each token covers."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from padwise.encoding.annotated_text import Span

MANY_TOKENS = 2**18
_TAIL = 8  # tokens, enough to show how a text ends


class Tokens:
    """A text's tokens. A scan needs neither ids nor offsets as a list, so each list is made only when asked for."""

    def __init__(self, ids: ArrayLike, offsets: Callable[[], Sequence[Span]], kept_as_text: tuple[str, ...] = ()):
        self.array = np.asarray(ids, np.uint32)
        self.kept_as_text = kept_as_text  # the control tokens that other tools would have made of the content
        self._offsets = offsets

    @property
    def ids(self) -> list[int]:
        ids: list[int] = self.array[:MANY_TOKENS].tolist()
        if len(self.array) > MANY_TOKENS:
            shared = np.arange(self.array.max() + 1).astype(object)  # so that places with the same id share one int
            for start in range(MANY_TOKENS, len(self.array), MANY_TOKENS):
                ids += shared[self.array[start : start + MANY_TOKENS]].tolist()
        return ids

    @cached_property
    def offsets(self) -> Sequence[Span]:
        return self._offsets()

    def span_of(self, index: int) -> Span:
        return self.offsets[index]

    def locate(self, offset: int) -> tuple[int, bool]:
        """Return the index of the first token that ends after a character offset, and whether it starts before it."""
        return locate_in(self.offsets, offset)

    def shortened(self, length: int) -> "Tokens":
        """Keep the start and the end of a text that will be cut to `length`, and drop a very long middle."""
        return self if len(self.array) <= length + MANY_TOKENS else _Shortened(self, length + _TAIL)


class _Shortened(Tokens):
    def __init__(self, whole: Tokens, head: int) -> None:
        super().__init__(np.concatenate([whole.array[:head], whole.array[-_TAIL:]]), list, whole.kept_as_text)
        self._whole, self._head = whole, head

    def locate(self, offset: int) -> tuple[int, bool]:
        index, starts_before = self._whole.locate(offset)
        from_end = len(self._whole.array) - index
        return (index if index < self._head else len(self.array) - min(from_end, _TAIL)), starts_before


class Segment(NamedTuple):
    """Some of a text's tokens."""

    ids: NDArray[np.uint32]
    end: int  # no token of it ends after this character, and none of the next one before
    offsets: Callable[[], Sequence[Span]]


class SegmentedTokens(Tokens):
    """The tokens of a text in several segments. It holds the offsets of one segment at a time."""

    def __init__(self, segments: Sequence[Segment], kept_as_text: tuple[str, ...] = ()) -> None:
        super().__init__(np.concatenate([np.zeros(0, np.uint32), *(each.ids for each in segments)]), list, kept_as_text)
        self._ends = [each.end for each in segments]
        self._firsts = [0, *accumulate(len(each.ids) for each in segments)]
        makers = [each.offsets for each in segments]
        self._offsets_in = lru_cache(maxsize=1)(lambda number: makers[number]())

    def span_of(self, index: int) -> Span:
        number = bisect_right(self._firsts, index) - 1
        span: Span = self._offsets_in(number)[index - self._firsts[number]]
        return span

    def locate(self, offset: int) -> tuple[int, bool]:
        if (number := bisect_right(self._ends, offset)) == len(self._ends):
            return len(self.array), False
        index, starts_before = locate_in(self._offsets_in(number), offset)
        return self._firsts[number] + index, starts_before


def locate_in(offsets: Sequence[Span], offset: int) -> tuple[int, bool]:
    index = bisect_right(offsets, offset, key=lambda span: span[1])
    return index, index < len(offsets) and offsets[index][0] < offset
