"""Cut a large JSONL or Parquet file into pieces that separate processes can read, with their rows' true numbers."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padwise.errors import DataError
from padwise.locations.choice import format_by_name
from padwise.locations.remote import is_uri, open_file
from padwise.locations.stamps import size_in
from padwise.records.formats.json_rows import holds_a_row, is_one_a_line
from padwise.records.formats.streams import HEAD_BYTES, Piece, detect_encoding
from padwise.records.source import ALIGNED_ROWS, Source

MapItems = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


def in_pieces(source: Source, size: int, map_items: MapItems) -> Iterator[Source]:
    """Yield a source for each file, or for each piece of about `size` bytes. `map_items` counts the lines of JSONL."""
    for whole in source.by_file():
        (name,) = whole.files
        place, total = name if is_uri(name) else str(whole.folder / name), size_in(whole.stamps.get(name) or "0")
        pieces: list[Piece] = []
        if total > 2 * size:
            with suppress(OSError, ValueError, DataError):  # which its reader will report
                pieces = _pieces(place, total, size, whole, map_items)
        skipped = whole.skipped
        for piece, after in pairwise([*pieces, None]):
            if piece and (after is None or after.first_row > skipped):
                notes = () if piece.first_row > skipped else whole.notes
                yield replace(whole, piece=piece, skipped=max(skipped - piece.first_row, 0), notes=notes)
        if not pieces:
            yield whole


def _pieces(place: str, total: int, size: int, source: Source, map_items: MapItems) -> list[Piece]:
    with open_file(place) as file:
        if (head := file.read(HEAD_BYTES)).startswith(b"PAR1"):
            from pyarrow.parquet import read_metadata

            metadata = read_metadata(file)
            count = sum(metadata.row_group(each).num_rows for each in range(metadata.num_row_groups))
            # A piece reads each of its row groups from the start, so none is much smaller than one.
            rows = max(count * size // total, count // max(metadata.num_row_groups, 1), 1)
            step = -(-rows // ALIGNED_ROWS) * ALIGNED_ROWS
            return [Piece(first, first + step, first) for first in range(0, count, step)]
    is_json = (source.options.data_format or format_by_name(source.files[0])) == "json"
    is_utf8 = detect_encoding(head, source.options.encoding) in ("utf-8", "utf-8-sig")
    if not (is_json and is_utf8 and is_one_a_line(head.decode("utf-8-sig", "replace"))):
        return []
    starts, rows, lines = [(0, 0, 0)], 0, 0
    for offsets, numbers, count in map_items(partial(_rows_in, place), pairwise([*range(0, total, size), total])):
        if (first := -rows % ALIGNED_ROWS) < len(offsets) and rows + first:
            starts.append((int(offsets[first]), rows + first, lines + int(numbers[first])))
        rows, lines = rows + len(offsets), lines + count
    stops = [start for start, _, _ in starts[1:]] + [total]
    return [Piece(start, stop, row, line) for (start, row, line), stop in zip(starts, stops, strict=True)]


def _rows_in(place: str, span: tuple[int, int]) -> tuple[NDArray[np.int64], NDArray[np.int64], int]:
    """Of the lines that start in a span of bytes, return each row's offset and line, and how many lines there are."""
    (start, stop), offsets, numbers, count = span, [], [], 0
    with open_file(place) as file:
        file.seek(max(start - 1, 0))
        at = start - 1 + len(file.readline()) if start else 0
        while at < stop and (line := file.readline()):
            if holds_a_row(line):
                offsets.append(at)
                numbers.append(count)
            at, count = at + len(line), count + 1
    return np.array(offsets, np.int64), np.array(numbers, np.int64), count
