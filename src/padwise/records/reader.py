"""Stream data of any format as numbered records. A bad row is an error in its place, and reading goes on."""

import codecs
import json
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from padwise.errors import DataError, PadwiseError, RecordError, first_line
from padwise.records.columns import Fields, is_header
from padwise.records.formats.json_rows import json_rows
from padwise.records.formats.streams import detect_encoding, encoding_problem, lines_of, open_bytes, open_text
from padwise.records.formats.table_rows import find_header, table_rows
from padwise.records.paths import STDIN, expand, format_by_name
from padwise.records.record import Record, Single, sequences_of, size_of
from padwise.records.remote import is_uri
from padwise.records.shapes import extras_of, to_record
from padwise.sources import DataSource

# A file that starts with this many bad rows is being misread, and one message says more than a list of them.
MAX_BAD_ROWS_AT_START = 1000

_ARROW_MAGIC = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")


@dataclass(frozen=True)
class Row:
    file: str
    number: int  # counts records from 1, without headers and blank lines
    line: int | None
    record: Record | RecordError
    extras: Mapping[str, Any] | None = None  # its values in the columns that `Fields.extras` names


def read_rows(data: DataSource, fields: Fields | None = None, encoding: str | None = None) -> Iterator[Row]:
    """Read a path, folder or glob, a list of them, or rows in memory such as a `datasets.Dataset`.

    Missing files are reported at once; all else as the rows are taken.
    """
    fields = fields or Fields()
    require_known_encoding(encoding)
    if isinstance(data, str | os.PathLike):
        data = [data]
    if isinstance(data, list | tuple) and data and all(isinstance(item, str | os.PathLike) for item in data):
        return (row for name in expand(data) for row in read_file(name, fields, encoding, Path()))
    if hasattr(data, "to_batches"):  # an Arrow table, which iterates over its columns
        data = (row for batch in data.to_batches(128) for row in batch.to_pylist())
    elif hasattr(data, "iterrows"):  # a DataFrame, likewise
        data = (row.dropna().to_dict() for _, row in data.iterrows())
    elif isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise PadwiseError(
            f"data is a path, a list of paths, or rows such as one split of a data set, not {data!r:.60}"
        )
    return _numbered("<data>", ((None, row) for row in data), fields)


def in_shards(rows: Iterable[Row], size: int = 2**15) -> Iterator[list[Row]]:
    """Rows in lists of about `size` characters. The default keeps a list's tokens in the processor's cache."""
    shard: list[Row] = []
    filled = 0
    for row in rows:
        shard.append(row)
        filled += 64 + (0 if isinstance(row.record, RecordError) else size_of(row.record))
        if filled >= size:
            yield shard
            shard, filled = [], 0
    if shard:
        yield shard


def pick_rows(rows: Iterable[Row], numbers: Sequence[int]) -> list[tuple[str, Single]]:
    """The sequences of the rows with these numbers, each with a name. Reads no further than it must."""
    found: dict[int, Row] = {}
    last = 0
    for row in rows:
        last = max(last, row.number)
        if row.number in numbers:
            found.setdefault(row.number, row)
        if found.keys() >= set(numbers):
            break
    picked = []
    for number in numbers:
        if number not in found:
            raise DataError(f"There is no row {number}: the last is row {last}.")
        row = found[number]
        if isinstance(row.record, RecordError):
            raise DataError(f"{row.file}, row {number}: {row.record}.")
        sequences = sequences_of(row.record)
        for index, sequence in enumerate(sequences, 1):
            picked.append((f"row {number}, sequence {index}" if len(sequences) > 1 else f"row {number}", sequence))
    return picked


def require_known_encoding(encoding: str | None) -> None:
    try:
        b"x".decode(encoding or "utf-8", "ignore")
    except LookupError as error:
        raise PadwiseError(f"{encoding!r} is no known encoding. Common ones: utf-8, cp1252, shift_jis, gbk.") from error


def read_file(name: str, fields: Fields, encoding: str | None, folder: Path) -> Iterator[Row]:
    """A relative name starts from `folder`."""
    shown, place = "<stdin>" if name == STDIN else name, name if name == STDIN or is_uri(name) else str(folder / name)
    return _numbered(shown, _values_of_file(place, shown, fields, encoding), fields)


def _numbered(file: str, values: Iterable[tuple[int | None, Any]], fields: Fields) -> Iterator[Row]:
    held: list[Row] | None = []  # the bad rows before the first good one
    for number, (line, value) in enumerate(values, 1):
        try:
            record = value if isinstance(value, RecordError) else to_record(value, fields)
        except RecordError as error:
            record = error
        row = Row(file, number, line, record, extras_of(value, fields.extras) if fields.extras else None)
        if held is None:
            yield row
        elif isinstance(record, RecordError):
            held.append(row)
            if len(held) == MAX_BAD_ROWS_AT_START:
                break
        else:
            yield from (*held, row)
            held = None
    if held:
        which = f"None of its first {len(held):,} rows can be read" if len(held) > 1 else "Its only row cannot be read"
        raise DataError(f"{file}: {which.lower()}. Row 1: {held[0].record}.")
    if held is not None:
        raise DataError(f"{file}: is empty: it has no rows. Check the export that made it.")


def _values_of_file(name: str, shown: str, fields: Fields, encoding: str | None) -> Iterator[tuple[int | None, Any]]:
    with ExitStack() as stack:
        try:
            head, stream = open_bytes(name, stack)
            if head.startswith(_ARROW_MAGIC):
                from padwise.records.formats.arrow_rows import arrow_rows

                yield from arrow_rows(stream, head)
                return
            encoding = detect_encoding(head, encoding)
            start = codecs.getincrementaldecoder(encoding)("replace").decode(head)
            start = start.replace("\r\n", "\n").replace("\r", "\n")
            text = open_text(stream, encoding)
            match _text_format(name, start, fields):
                case "json":
                    yield from json_rows(text, start)
                case "csv":
                    yield from table_rows(text, start, ",", fields)
                case "tsv":
                    yield from table_rows(text, start, "\t", fields)
                case _:
                    for number, line in enumerate(lines_of(text), 1):
                        if isinstance(line, RecordError):
                            yield number, line
                        elif line.strip():
                            yield number, encoding_problem(line) or line.removesuffix("\n").removeprefix("\ufeff")
        except DataError as error:
            raise DataError(f"{shown}: {error}.") from error
        except UnicodeError as error:
            raise DataError(f"{shown}: is not {encoding} ({error}). Give its real --encoding.") from error
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError) as error:
            if isinstance(error, OSError) and error.strerror:
                raise DataError(
                    f"{shown}: cannot be read ({error.strerror}). Check its path and permissions."
                ) from error
            problem = f"it is damaged or cut short ({first_line(error)}). Export or download it again"
            raise DataError(f"{shown}: {problem}.") from error


def _text_format(name: str, start: str, fields: Fields) -> str:
    """The format that the name gives; for a .txt file, a pipe or another name, the one that the content shows."""
    by_name = format_by_name(name)
    if start.startswith("version https://git-lfs"):
        raise DataError("is a Git LFS pointer, not the data. Run `git lfs pull`")
    if start and by_name in ("parquet", "arrow"):
        raise DataError(f"is not a {by_name.title()} file, whatever its name says. Rename it, or export it again")
    if sum(map(start.count, "\0\1\2\3")) > max(len(start) / 100, 4):
        raise DataError("is binary, or text in an unknown encoding. Convert it to JSONL or Parquet, or give --encoding")
    if by_name in ("json", "csv", "tsv"):
        return by_name
    if _starts_with_json(start, fields, is_named_text=by_name == "text"):
        return "json"
    header = find_header(start, ",", fields)
    if header and (fields != Fields() or (header.separator == "\t" and header.is_beyond_doubt)):
        return "csv"
    if header and header.line == 1 and len(header.cells) > 1 and not any(" " in cell.strip() for cell in header.cells):
        return "csv"
    if fields != Fields():
        raise DataError("is plain text, a row a line, and has no columns to name. Leave the field options out")
    return "text"


def _starts_with_json(start: str, fields: Fields, *, is_named_text: bool) -> bool:
    compact = "".join(start[:200].split())
    if not is_named_text:
        return compact.startswith(('{"', "[{", "[[", '["'))
    try:
        value = json.JSONDecoder().raw_decode(start.lstrip().removeprefix("[").lstrip())[0]
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and is_header(value, fields)
