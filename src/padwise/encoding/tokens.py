"""A tokenized text, and which of its characters each token covers."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from padwise.encoding.annotated_text import Span


class Tokens:
    """Offsets cost as much as the ids, and a scan needs neither as a list, so each is made when first asked for."""

    def __init__(self, ids: ArrayLike, offsets: Callable[[], Sequence[Span]], kept_as_text: tuple[str, ...] = ()):
        self.array = np.asarray(ids, np.uint32)
        self.kept_as_text = kept_as_text  # the control tokens that other tools would have made of the content
        self._offsets = offsets

    @cached_property
    def ids(self) -> list[int]:
        ids: list[int] = self.array.tolist()
        return ids

    @cached_property
    def offsets(self) -> Sequence[Span]:
        return self._offsets()

    def locate(self, offset: int) -> tuple[int, bool]:
        """The index of the first token that ends after a character offset, and whether it starts before it."""
        return locate_in(self.offsets, offset)


def locate_in(offsets: Sequence[Span], offset: int) -> tuple[int, bool]:
    index = bisect_right(offsets, offset, key=lambda span: span[1])
    return index, index < len(offsets) and offsets[index][0] < offset
