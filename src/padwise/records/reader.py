"""Stream one file, or rows in memory, as numbered records. A bad row is an error in its place, and reading goes on."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from padwise.errors import DataError, ImageError, PadwiseError, RecordError
from padwise.locations.choice import STDIN
from padwise.locations.remote import is_uri
from padwise.records.formats.file_rows import file_rows
from padwise.records.formats.streams import EMPTY_ROW, Piece
from padwise.records.kept import values_in
from padwise.records.options import ReadOptions
from padwise.records.record import Record
from padwise.records.shapes import read_row
from padwise.records.unread import ColumnUse, require_whole_prompt

# A file that starts with this many bad rows is being misread, and one message says more than a list of them.
MAX_BAD_ROWS_AT_START = 1000


class Row(NamedTuple):
    file: str
    number: int  # counts records from 1
    line: int | None
    record: Record | RecordError
    columns: ColumnUse | None = None
    notes: tuple[str, ...] = ()  # on what was assumed or skipped. A file's come with its last row
    kept: Mapping[str, Any] = {}  # the values in those of `ReadOptions.kept` that it has


def read_file(
    name: str, options: ReadOptions, folder: Path, stamp: str | None, piece: Piece | None = None
) -> Iterator[Row]:
    """Read a file's rows. A relative name starts from `folder`, and the file must keep its `stamp`."""
    shown, place = "<stdin>" if name == STDIN else name, name if name == STDIN or is_uri(name) else str(folder / name)
    notes, of_images = Counter[str](), None if name == STDIN or is_uri(name) else str(Path(place).parent)
    values = file_rows(place, shown, stamp, options, notes, piece)
    return _numbered(shown, values, options, notes, of_images, piece.first_row if piece else 0)


def read_memory(data: Any, options: ReadOptions) -> Iterator[Row]:
    """Read rows such as a list of dicts, a `datasets.Dataset`, an Arrow table or a DataFrame."""
    from padwise.records.formats.arrow_rows import marking_structs

    if hasattr(data, "to_batches"):  # an Arrow table, which iterates over its columns
        data = map(marking_structs(data.schema), chain.from_iterable(b.to_pylist() for b in data.to_batches(128)))
    elif hasattr(data, "iterrows"):  # a DataFrame, likewise
        data = (row.dropna().to_dict() for _, row in data.iterrows())
    elif isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise PadwiseError(f"data is a path, a list of paths, or the rows of one split of a data set, not {data!r:.60}")
    elif schema := getattr(getattr(data, "features", None), "arrow_schema", None):
        data = map(marking_structs(schema, is_json_parsed=True), data)
    return _numbered("<data>", ((None, row) for row in data), options, Counter())


def _numbered(
    file: str,
    values: Iterable[tuple[int | None, Any]],
    options: ReadOptions,
    notes: Counter[str],
    folder: str | None = None,
    rows_before: int = 0,
) -> Iterator[Row]:
    held: list[Row] = []  # the bad rows before the first good one; after that, the latest row
    is_sound = rows_before > 0
    for number, (line, value) in enumerate(_with_empty_rows(values, options, notes), rows_before + 1):
        try:
            if isinstance(value, RecordError):
                raise value
            record, columns = read_row(value, options.fields, folder)
            if options.refuses_unread_prompts:
                require_whole_prompt(record, columns)
            row = Row(file, number, line, record, columns)
            is_sound = True
        except RecordError as error:
            row = Row(file, number, line, error)
            is_sound |= isinstance(error, ImageError)  # Its shape was understood.
        if options.kept:
            row = row._replace(kept=values_in(value, options.kept))
        if is_sound:
            yield from held
            held.clear()
        held.append(row)
        if len(held) == MAX_BAD_ROWS_AT_START:
            break
    if not held:
        raise DataError(f"{file}: is empty: it has no rows. Check the export that made it.")
    if not is_sound:
        which = f"none of its first {len(held):,} rows can be read" if len(held) > 1 else "its only row cannot be read"
        raise DataError(f"{file}: {which}. Row 1: {held[0].record}.")
    yield held[0]._replace(notes=tuple(f"{file}: {note.format(f'{n:,}', 's' * (n > 1))}." for note, n in notes.items()))


def _with_empty_rows(
    values: Iterable[tuple[int | None, Any]], options: ReadOptions, notes: Counter[str]
) -> Iterator[tuple[int | None, Any]]:
    """Give an empty row as an empty text where results must line up. Skip those at the end, which shift nothing."""
    waiting = 0
    for line, value in values:
        if value is EMPTY_ROW:
            waiting += 1
            continue
        if waiting and line and options.keeps_empty_rows:
            yield from ((earlier, "") for earlier in range(line - waiting, line))
            waiting = 0
        yield line, value
    if waiting:
        notes["skipped {} empty row{}"] += waiting
