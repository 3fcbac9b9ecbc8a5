"""Open a file, and hand it to the reader of its format."""

import codecs
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any

from padwise.errors import DataError, RecordError, first_line
from padwise.locations.choice import TOKEN_FORMATS, format_by_name, is_token_name
from padwise.locations.stamps import watching
from padwise.records.columns import is_header
from padwise.records.formats import streams
from padwise.records.formats.json_rows import json_rows, rows_of_piece, starts_with_rows
from padwise.records.formats.table_rows import is_table, table_rows
from padwise.records.options import ReadOptions
from padwise.records.record import MAX_ROW_CHARACTERS

_ARROW_MAGIC = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")


def file_rows(
    name: str,
    shown: str,
    stamp: str | None,
    options: ReadOptions,
    notes: Counter[str],
    piece: streams.Piece | None = None,
) -> Iterator[tuple[int | None, Any]]:
    """Yield each row's line, and its value or a `RecordError`. `notes` counts what is assumed or skipped.

    Raises `DataError` if the file changes while it is read, or has lost the `stamp` that it had when the run began.
    """
    encoding = options.encoding
    with watching(name, shown, stamp), ExitStack() as stack:
        try:
            head, stream = streams.open_bytes(name, stamp, stack)
            if head.startswith(_ARROW_MAGIC):
                from padwise.records.formats.arrow_rows import arrow_rows

                yield from arrow_rows(stream, head, piece)
                return
            if piece:
                yield from rows_of_piece(streams.open_piece(stream, piece), piece.first_line)
                return
            encoding = streams.detect_encoding(head, encoding)
            start = codecs.getincrementaldecoder(encoding)("replace").decode(head)
            data_format = _text_format(shown, start, options, notes)
            text = streams.open_text(stream, encoding, start, is_prose=data_format == "text")
            if data_format == "json":
                yield from json_rows(text, start, options.fields, notes)
            elif data_format == "text":
                yield from _text_rows(text, options)
            else:
                is_given = options.data_format is not None
                yield from table_rows(text, start, data_format, options.fields, notes, is_given=is_given)
        except DataError as error:
            raise DataError(f"{shown}: {error}.") from error
        except UnicodeError as error:
            raise DataError(f"{shown}: is not {encoding} ({error}). Give its real --encoding.") from error
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError) as error:
            problem = f"it is damaged or cut short ({first_line(error)}). Export or download it again"
            if isinstance(error, OSError) and error.strerror:
                problem = f"cannot be read ({error.strerror}). Check its path and permissions"
            raise DataError(f"{shown}: {problem}.") from error


def _text_format(name: str, start: str, options: ReadOptions, notes: Counter[str]) -> str:
    """Take the format that was given, or that the name gives. Only what would else be plain text is looked into."""
    named = options.data_format or format_by_name(name)
    if start.startswith("version https://git-lfs"):
        raise DataError("is a Git LFS pointer, not the data. Run `git lfs pull`")
    if named in TOKEN_FORMATS or (is_token_name(name) and not options.data_format and re.search("[\0-\10]", start)):
        raise DataError("is a token file, which only `check` and `show` read. Give the rows that it was made from")
    if start and named in ("parquet", "arrow"):
        raise DataError(f"is not a {named.title()} file. Give its real --data-format, or export it again")
    if named != "json" and sum(map(start.count, "\0\1\2\3")) > max(len(start) / 100, 4):
        raise DataError("is binary, or text in an unknown encoding. Convert it to JSONL or Parquet, or give --encoding")
    if options.data_format or named not in ("text", None) or options.documents:
        return named or "text"
    is_json = starts_with_rows(start, options.fields, must_be_known=bool(named))
    if start.startswith(("{'", "[{'")) and _starts_with_printed_row(start, options):
        raise DataError(
            "holds rows as Python prints them, which is not JSON. Write each with json.dumps, "
            "or pass --data-format text to read its lines as texts"
        )
    found = "json" if is_json else "csv" if is_table(start, options.fields, is_named_text=bool(named)) else "text"
    if found != named:
        kind = {"json": "JSON", "csv": "a table", "text": "text, a row a line"}[found]
        notes[f"read as {kind}, by how it starts; --data-format chooses"] += 1
    return found


def _starts_with_printed_row(start: str, options: ReadOptions) -> bool:
    return is_header(re.findall(r"(?:\{|, )'(\w+)': ", start.partition("\n")[0]), options.fields)


def _text_rows(text: IO[str], options: ReadOptions) -> Iterator[tuple[int, Any]]:
    if options.fields.named:
        raise DataError("is plain text, and has no columns to name. Leave the field options out, or give --data-format")
    if options.documents:
        whole = text.read(MAX_ROW_CHARACTERS + 1)
        problem = RecordError(streams.TOO_LONG) if len(whole) > MAX_ROW_CHARACTERS else streams.encoding_problem(whole)
        yield 1, problem or whole.replace("\r\n", "\n")
        return
    for number, line in enumerate(streams.lines_of(text), 1):
        if isinstance(line, RecordError):
            yield number, line
        else:
            row = streams.encoding_problem(line) or line.rstrip("\r\n").removeprefix("\ufeff")
            yield number, row if line.strip() else streams.EMPTY_ROW
