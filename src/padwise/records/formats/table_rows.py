"""Stream the rows of a CSV or TSV file, finding its separator and its header."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, repeat
from typing import IO, Any, NamedTuple

from padwise.errors import DataError, RecordError
from padwise.records.columns import Fields, is_header, known_columns
from padwise.records.formats.streams import EMPTY_ROW, TOO_LONG, encoding_problem, lines_of
from padwise.records.record import MAX_ROW_CHARACTERS, Cell

_SEPARATORS = ",;\t|"
_MAX_LINES_ABOVE_HEADER = 20
_MAY_BE_ROWS = (
    "read {} quoted cell{} that could also be several rows; if quotes are ordinary text, pass --data-format plain-tsv"
)


class _Header(NamedTuple):
    first_line: int
    line: int  # its last
    separator: str
    cells: list[str]


def is_table(head: str, fields: Fields, *, must_be_sure: bool) -> bool:
    """Whether text of no stated format has a header. Prose can say "Sorry,text", but not go on in two columns."""
    header = _find_header(head, ",", fields)
    if header is None or fields.named:
        return header is not None
    is_sure = known_columns(header.cells) > 1
    if len(header.cells) == 1 or not (
        is_sure or (header.first_line == 1 and (header.separator == "\t" or not must_be_sure))
    ):
        return False
    widths = []
    with suppress(csv.Error):
        for cells in islice(csv.reader(_lines_in(head)[header.line :], delimiter=header.separator), 20):
            widths += [len(cells)] if "".join(cells).strip() else []
    return widths.count(len(header.cells)) > len(widths) * (0.5 if is_sure else 0.9)


def table_rows(text: IO[str], head: str, name: str, fields: Fields, notes: Counter[str]) -> Iterator[tuple[int, Any]]:
    """`head` is how the text begins, and `name` is the format's."""
    usual = "," if name == "csv" else "\t"
    header = _find_header(head, usual, fields) or _first_line_as_header(head, usual)
    names = [cell.strip().strip('"') for cell in header.cells]
    if repeated := next((name for name in names if name and names.count(name) > 1), None):
        raise DataError(f"line {header.line}: two columns are called {repeated!r}. Rename one")
    if header.first_line > 1:
        notes["skipped {} line{} above the header"] += header.first_line - 1
    needed = max((index + 1 for index, name in enumerate(names) if name), default=0)

    for line, cells, source in _records(text, header, is_quoted=name != "plain-tsv"):
        if isinstance(cells, RecordError):
            yield line, cells
        elif not source.strip("\r\n" + header.separator) or (len(cells) < needed and source.isspace()):
            yield line, EMPTY_ROW
        elif len(cells) > 1 and [cells[0].lstrip("\ufeff"), *cells[1:]] == header.cells:  # where files were joined
            notes["skipped {} repeat{} of the header"] += 1
        elif len(cells) < needed or any(cell.strip() for cell in cells[len(names) :]):
            remedy = f"Put a text that holds {header.separator!r} or a line break in double quotes"
            yield line, RecordError(f"it has {len(cells)} values, and the header has {len(names)}. {remedy}")
        else:
            if len(lines := source.rstrip("\r\n").split("\n")) > 1:
                if header.separator == "\t" and {each.count("\t") for each in lines} == {len(names) - 1} != {0}:
                    notes[_MAY_BE_ROWS] += 1
                if lines[0].endswith("\r"):
                    notes["kept the CRLF line ends inside the cells of {} row{}"] += 1
            yield line, encoding_problem(source) or {n: Cell(cell) for n, cell in zip(names, cells, strict=False) if n}


def _find_header(head: str, usual_separator: str, fields: Fields) -> _Header | None:
    """The first record that names known columns, provided that what stands above it cannot be data."""
    lines = [f"{line}\n" for line in _lines_in(head)[: _MAX_LINES_ABOVE_HEADER + 1]]
    records = [each for separator in dict.fromkeys(usual_separator + _SEPARATORS) for each in _parsed(lines, separator)]
    # A table inside a cell is only text.
    in_cells = {line for each in records for line in range(each.first_line + 1, each.line + 1)}
    known = (each for each in records if is_header((cell.strip(' "') for cell in each.cells), fields))
    candidates = [each for each in known if each.first_line not in in_cells]
    if not (header := min(candidates, key=lambda each: (each.first_line, -len(each.cells)), default=None)):
        return None
    so_far = (each for each in records if each.separator == header.separator and each.line <= header.line)
    *widths, width = (sum(bool(cell.strip()) for cell in each.cells) for each in so_far)
    is_below_title = not widths or not widths[-1] or max(widths) < width or widths == [1]
    return header if is_below_title or known_columns(header.cells) > 1 else None


def _parsed(lines: list[str], separator: str) -> Iterator[_Header]:
    reader, first_line = csv.reader(lines, delimiter=separator), 1
    for cells in reader:
        yield _Header(first_line, reader.line_num, separator, cells)
        first_line = reader.line_num + 1


def _first_line_as_header(head: str, usual_separator: str) -> _Header:
    """For a table with no known columns, so that the error can list the ones that it has."""
    lines = enumerate(_lines_in(head), 1)
    number, line = next(((n, line) for n, line in lines if re.sub(r"^sep=|[\s,;|]", "", line)), (1, ""))
    separator = max(usual_separator + _SEPARATORS, key=line.count)
    return _Header(number, number, separator, next(csv.reader([line], delimiter=separator), []))


def _lines_in(head: str) -> list[str]:
    return re.split("\r*\n|\r", head.replace("\0", ""))


def _records(text: IO[str], header: _Header, *, is_quoted: bool) -> Iterator[tuple[int, list[str] | RecordError, str]]:
    """Each one's line, cells and source. After a stray quote, the lines that it swallowed are read again."""
    fresh = islice(enumerate(lines_of(text), 1), header.line, None)
    taken: list[tuple[int, str | RecordError]] = []
    returned: deque[tuple[int, str | RecordError]] = deque()

    def next_line(_: None) -> str:
        taken.append(returned.popleft() if returned else next(fresh))
        if isinstance(line := taken[-1][1], RecordError):
            raise csv.Error(TOO_LONG)
        return line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(
        map(next_line, repeat(None)),  # unlike a generator, this goes on after an error or the end
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        # A space after each separator of the header is the file's layout, and no part of its texts.
        skipinitialspace=len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:] if cell),
        strict=True,
    )
    while True:
        taken.clear()
        cells: list[str] | RecordError | None
        try:
            cells = next(reader, None)
        except csv.Error as error:
            returned.extendleft(reversed(taken[1:]))
            del taken[1:]
            if isinstance(first := taken[0][1], RecordError):
                cells = first
            elif header.separator == "\t":  # in many TSV files a quote is an ordinary character
                cells = first.rstrip("\r\n").split("\t")
            else:
                cells = RecordError(f'its quotes are not valid CSV ({error}). Write a quote inside a text as ""')
        if cells is None:
            return
        yield taken[0][0], cells, "".join(str(line) for _, line in taken)
