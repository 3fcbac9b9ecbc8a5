"""Stream the rows of a CSV or TSV file, finding its separator and its header."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

from padwise.errors import DataError, RecordError
from padwise.records.columns import Fields, is_header, names_two_columns, plain_name
from padwise.records.formats.streams import TOO_LONG, encoding_problem, lines_of
from padwise.records.record import MAX_ROW_CHARACTERS
from padwise.records.values import as_messages

_SEPARATORS = ",;\t|"
_MAX_LINES_ABOVE_HEADER = 20


@dataclass(frozen=True)
class Header:
    separator: str
    line: int
    cells: list[str]

    @property
    def is_beyond_doubt(self) -> bool:
        """One cell of data may happen to say "text". Two do not happen to say "question" and "answer"."""
        return names_two_columns(cell.strip(' "') for cell in self.cells)

    @property
    def is_spaced(self) -> bool:
        """Whether the file was written with a space after each separator, which is then no part of the text."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:] if cell)


def find_header(head: str, usual_separator: str, fields: Fields) -> Header | None:
    """The first line that names known columns, provided that what stands above it cannot be data."""
    lines = list(islice(io.StringIO(head), _MAX_LINES_ABOVE_HEADER + 1))
    found = []
    for separator in dict.fromkeys(usual_separator + _SEPARATORS):
        above: list[int] = []  # how many values each line has
        for number, line in enumerate(lines, 1):
            cells = _split(line, separator)
            width = sum(bool(cell.strip()) for cell in cells)
            if is_header((cell.strip(' "') for cell in cells), fields):
                header = Header(separator, number, cells)
                is_below_title = not above or not above[-1] or all(each < width for each in above) or above == [1]
                if is_below_title or header.is_beyond_doubt:
                    found.append(header)
                break
            above.append(width)
    # Under another separator, a title or the header itself can pass for a narrower one.
    return max(found, key=lambda header: (len(header.cells), -header.line), default=None)


def table_rows(text: IO[str], head: str, usual_separator: str, fields: Fields) -> Iterator[tuple[int, Any]]:
    """Each row's line and its values by column, or a `RecordError` in their place."""
    header = find_header(head, usual_separator, fields) or _first_line_as_header(head, usual_separator)
    names = [cell.strip().strip('"') for cell in header.cells]
    if repeated := next((name for name in names if name and names.count(name) > 1), None):
        raise DataError(f"line {header.line}: two columns are called {repeated!r}. Rename one")
    needed = max((index + 1 for index, name in enumerate(names) if name), default=0)

    for line, cells in _records(_Lines(text, skip=header.line), header):
        if isinstance(cells, RecordError):
            yield line, cells
        elif not "".join(cells).strip() or (len(cells) > 1 and cells == header.cells):
            continue  # an empty row, or the header again where files were joined
        elif len(cells) < needed or any(cell.strip() for cell in cells[len(names) :]):
            yield (
                line,
                RecordError(
                    f"it has {len(cells)} values, and the header has {len(names)}. "
                    f"Put a text that holds {header.separator!r} or a line break in double quotes"
                ),
            )
        else:
            row = {name: _value(name, cell) for name, cell in zip(names, cells, strict=False) if name}
            yield line, encoding_problem("".join(cells)) or row


def _value(column: str, cell: str) -> Any:
    """The cell; or its messages, where it holds some in a column that takes either text or a chat."""
    if cell.startswith("[{") and plain_name(column) in ("prompt", "completion", "chosen", "rejected"):
        with suppress(RecordError):
            return as_messages(cell, column)
    return cell


def _first_line_as_header(head: str, usual_separator: str) -> Header:
    """For a table with no known columns, so that the error can list the ones that it has."""
    lines = enumerate(head.split("\n"), 1)
    number, line = next(((n, line) for n, line in lines if re.sub(r"^sep=|[\s,;|]", "", line)), (1, ""))
    separator = max(usual_separator + _SEPARATORS, key=line.count)
    return Header(separator, number, _split(line, separator))


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.replace("\0", "").rstrip("\n")], delimiter=separator), [])


class _Lines:
    """Feeds the csv module, and can take back the lines that a stray quote swallowed."""

    def __init__(self, text: IO[str], skip: int) -> None:
        self._fresh = islice(enumerate(lines_of(text), 1), skip, None)
        self._returned: deque[tuple[int, str | RecordError]] = deque()
        self.taken: list[tuple[int, str | RecordError]] = []

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        self.taken.append(self._returned.popleft() if self._returned else next(self._fresh))
        line = self.taken[-1][1]
        if isinstance(line, RecordError):
            raise csv.Error(TOO_LONG)
        return line

    def are_whole_rows(self, width: int) -> bool:
        """Whether several lines were taken, of which each has all the tabs of a row."""
        tabs = [str(line).count("\t") for _, line in self.taken if str(line).strip()]
        return len(tabs) > 1 and width > 1 and set(tabs) == {width - 1}

    def keep_only_first(self) -> None:
        self._returned.extendleft(reversed(self.taken[1:]))


def _records(lines: _Lines, header: Header) -> Iterator[tuple[int, list[str] | RecordError]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=header.is_spaced, strict=True)
    while True:
        lines.taken.clear()
        cells: list[str] | RecordError
        try:
            cells = next(reader)
            if header.separator == "\t" and lines.are_whole_rows(len(header.cells)):
                raise csv.Error  # two stray quotes, which have swallowed the rows between them
        except StopIteration:
            return
        except csv.Error as error:
            lines.keep_only_first()
            first = lines.taken[0][1]
            if isinstance(first, RecordError):
                cells = first
            elif header.separator == "\t":  # in most TSV files a quote is an ordinary character
                cells = first.rstrip("\n").split("\t")
            else:
                cells = RecordError(f'its quotes are not valid CSV ({error}). Write a quote inside a text as ""')
        yield lines.taken[0][0], cells
