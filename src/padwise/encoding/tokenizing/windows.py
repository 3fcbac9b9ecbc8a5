"""Tokenize a long text a window at a time, since a pipeline takes about 200 bytes for each character that it holds.

Windows overlap, and are joined at a token that both give. Only within one unbroken word that is longer than the overlap
can there be none, and a token or two there may then differ from those of the whole text.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from tokenizers import Tokenizer

from padwise.encoding.annotated_text import Span
from padwise.encoding.tokenizing.tokens import Segment, locate_in

LONG_TEXT = 2**20  # characters
_WINDOW = 2**17
_MARGIN = 2**10  # a token this near to a window's edge may depend on what lies beyond it


def segments_of(backend: Tokenizer, text: str) -> list[Segment]:
    if len(text) <= LONG_TEXT:
        encoding = backend.encode(text, add_special_tokens=False)
        return [Segment(np.array(encoding.ids, np.uint32), len(text), partial(getattr, encoding, "offsets"))]

    def window(start: int) -> tuple[list[int], list[Span]]:
        encoding = backend.encode(text[start : start + _WINDOW], add_special_tokens=False)
        return encoding.ids, [(start + first, start + last) for first, last in encoding.offsets]

    def offsets_in(start: int, kept: slice) -> Sequence[Span]:
        return window(start)[1][kept]

    segments, start, first = [], 0, 0
    ids, offsets = window(start)
    while True:
        last: int | None = None
        if start + _WINDOW < len(text):
            edge = start + _WINDOW - 3 * _MARGIN
            last = locate_in(offsets, edge)[0]
            is_near = last < len(offsets) and abs(offsets[last][0] - edge) < _MARGIN
            next_start = offsets[last][0] if is_near else edge  # at a token, so that a repeated pattern stays in step
            next_ids, next_offsets = window(next_start)
            last, next_first = _joint((ids, offsets), (next_ids, next_offsets), next_start)
        kept = slice(first, last)
        if kept_ids := ids[kept]:
            segments.append(
                Segment(np.array(kept_ids, np.uint32), offsets[kept][-1][1], partial(offsets_in, start, kept))
            )
        if last is None:
            return segments
        start, first, ids, offsets = next_start, next_first, next_ids, next_offsets


def _joint(earlier: tuple[list[int], list[Span]], later: tuple[list[int], list[Span]], start: int) -> tuple[int, int]:
    """Return the index in each window of the first token that is taken from the later one, which begins at `start`."""
    (ids, offsets), (later_ids, later_offsets) = earlier, later
    index, later_index = locate_in(offsets, start + _MARGIN)[0], locate_in(later_offsets, start + _MARGIN)[0]
    trusted = range(index, locate_in(offsets, start + 2 * _MARGIN)[0])
    places = {(ids[i], offsets[i]): i for i in reversed(trusted)}
    for candidate in range(later_index, locate_in(later_offsets, start + 2 * _MARGIN)[0]):
        if (place := places.get((later_ids[candidate], later_offsets[candidate]))) is not None:
            return place, candidate
    last, is_cut = locate_in(offsets, start)
    if not is_cut:
        return last, 0
    return last + 1, sum(first < offsets[last][1] for first, _ in later_offsets)  # such as a long word's one UNK
