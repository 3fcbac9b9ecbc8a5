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
from padwise.wording import count

_SEPARATORS = ",;\t|"
_MAX_LINES_ABOVE_HEADER = 20
_MOST_TITLE_LINES = 4  # that are not blank. More could as well be the rows of a file with no header
_NO_SEPARATOR = "\ud800"  # no decoded text holds half of a character
_MAY_BE_ROWS = (
    "it is one quoted cell over {} lines, or as many rows with stray quotes. "
    "Pass --data-format plain-tsv if quotes are ordinary text, or --data-format tsv if they enclose cells"
)


class _Header(NamedTuple):
    first_line: int
    line: int  # its last
    separator: str
    cells: list[str]
    lines_above: int = 0  # that are not blank
    is_below_rows: bool = False  # what is above it could be data, and not a title


def is_table(head: str, fields: Fields, *, is_named_text: bool) -> bool:
    """Tell whether text of no stated format has a header. Prose can say "Sorry,text", but not go on in columns."""
    header = _find_header(head, ",", fields)
    if header is None or fields.named:
        return header is not None
    is_sure = known_columns(header.cells) > 1
    is_sentence = any(cell.startswith(" ") for cell in header.cells[1:])  # as "Question, answer" is
    if len(header.cells) == 1 or (is_named_text and (is_sentence or header.lines_above > (header.separator == "\t"))):
        return False
    if not is_sure and (header.first_line > 1 or (is_named_text and header.separator != "\t")):
        return False
    widths = []
    with suppress(csv.Error):
        for cells in islice(csv.reader(_lines_in(head)[header.line :], delimiter=header.separator), 20):
            widths += [len(cells)] if "".join(cells).strip() else []
    if widths.count(len(header.cells)) <= len(widths) * (0.5 if is_sure else 0.9):
        return False
    if is_sentence or header.is_below_rows:
        raise DataError(f"line {header.line} could be prose, or a table's header. Give --data-format text or csv")
    return True


def table_rows(
    text: IO[str], head: str, name: str, fields: Fields, notes: Counter[str], *, is_given: bool
) -> Iterator[tuple[int, Any]]:
    """Yield each row's line and values. `head` begins the text, and `is_given` says the user chose format `name`."""
    usual = "," if name == "csv" else "\t"
    header = _find_header(head, usual, fields) or _first_line_as_header(head, usual)
    if header.is_below_rows:
        raise DataError(
            f"line {header.line} looks like its header, and the {count(header.lines_above, 'line')} above could be "
            "rows. Put the header on the first line, or name the first line's columns, as with --text-field"
        )
    names = [cell.strip().strip('"') for cell in header.cells]
    if repeated := next((name for name in names if name and names.count(name) > 1), None):
        raise DataError(f"line {header.line}: two columns are called {repeated!r}. Rename one")
    if header.first_line > 1:
        notes["skipped {} line{} above the header"] += header.first_line - 1
    needed = max((index + 1 for index, name in enumerate(names) if name), default=0)
    widest = 1 if needed == 1 else len(names)  # after a lone column, an unnamed one would take the rest of a text
    has_one_column = len(names) == 1
    blank = "\r\n" if has_one_column else "\r\n" + header.separator

    for line, cells, source in _records(text, header, is_quoted=name != "plain-tsv"):
        if isinstance(cells, RecordError):
            yield line, cells
        elif not source.strip(blank) or (len(cells) < needed and source.isspace()):
            yield line, EMPTY_ROW
        elif len(cells) > 1 and [cells[0].lstrip("\ufeff"), *cells[1:]] == header.cells:  # where files were joined
            notes["skipped {} repeat{} of the header"] += 1
        elif len(cells) < needed or any(cell.strip() for cell in cells[widest:]):
            remedy = f"Put a text that holds {header.separator!r} or a line break in double quotes"
            yield line, RecordError(f"it has {len(cells)} values, and the header has {widest}. {remedy}")
        else:
            if len(lines := source.rstrip("\r\n").split("\n")) > 1:
                if header.separator == "\t" and not is_given and _could_be_rows(lines, len(names)):
                    yield line, RecordError(_MAY_BE_ROWS.format(len(lines)))
                    continue
                if lines[0].endswith("\r"):
                    notes["kept the CRLF line ends inside the cells of {} row{}"] += 1
            yield line, encoding_problem(source) or {n: Cell(cell) for n, cell in zip(names, cells, strict=False) if n}


def _could_be_rows(lines: list[str], width: int) -> bool:
    """Tell whether each line of a TSV record is as wide as a row. Lines indented with a tab are a cell's text."""
    is_indented = all(line.startswith("\t") for line in lines[1:])
    return width > 1 and not is_indented and all(line.count("\t") == width - 1 for line in lines if line.strip("\r"))


def _find_header(head: str, usual_separator: str, fields: Fields) -> _Header | None:
    """Find the first record that names known columns, unless it is one word among the rows of another header."""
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
    lines_above = sum(map(bool, widths))
    is_set_apart = not widths or not widths[-1] or max(widths) < width
    if not (is_set_apart or widths == [1] or known_columns(header.cells) > 1):
        return None
    is_below_title = lines_above <= (_MOST_TITLE_LINES if is_set_apart else 1)
    return header._replace(lines_above=lines_above, is_below_rows=not is_below_title)


def _parsed(lines: list[str], separator: str) -> Iterator[_Header]:
    reader, first_line = csv.reader(lines, delimiter=separator), 1
    for cells in reader:
        yield _Header(first_line, reader.line_num, separator, cells)
        first_line = reader.line_num + 1


def _first_line_as_header(head: str, usual_separator: str) -> _Header:
    """Take the first line as the header of a table with no known columns, so that the error can list its own."""
    lines = enumerate(_lines_in(head), 1)
    number, line = next(((n, line) for n, line in lines if re.sub(r"^sep=|[\s,;|]", "", line)), (1, ""))
    separator = max(usual_separator + _SEPARATORS, key=line.count)
    return _Header(number, number, separator, next(csv.reader([line], delimiter=separator), []))


def _lines_in(head: str) -> list[str]:
    return re.split("\r*\n|\r", head.replace("\0", ""))


def _records(text: IO[str], header: _Header, *, is_quoted: bool) -> Iterator[tuple[int, list[str] | RecordError, str]]:
    """Yield each record's line, cells and source. After a stray quote, the lines that it swallowed are read again."""
    fresh = islice(enumerate(lines_of(text), 1), header.line, None)
    taken: list[tuple[int, str | RecordError]] = []
    returned: deque[tuple[int, str | RecordError]] = deque()

    def next_line(_: None) -> str:
        taken.append(returned.popleft() if returned else next(fresh))
        if isinstance(line := taken[-1][1], RecordError):
            raise csv.Error(TOO_LONG)
        return line

    separator = header.separator if len(header.cells) > 1 else _NO_SEPARATOR
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(
        map(next_line, repeat(None)),  # unlike a generator, this goes on after an error or the end
        delimiter=separator,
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
                cells = first.rstrip("\r\n").split(separator)
            else:
                cause = str(error).replace(f"'{_NO_SEPARATOR}'", "the line's end")
                cells = RecordError(f'its quotes are not valid CSV ({cause}). Write a quote inside a text as ""')
        if cells is None:
            return
        yield taken[0][0], cells, "".join(str(line) for _, line in taken)
