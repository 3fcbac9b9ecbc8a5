"""Stream the rows of a JSON file: one a line, or the items of an array of any size."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

from padwise.errors import DataError, RecordError
from padwise.messages.values import MAX_NESTING, TOO_DEEP, check_nesting
from padwise.records.columns import Fields, is_header
from padwise.records.formats.streams import TOO_LONG, encoding_problem, lines_of
from padwise.records.record import MAX_ROW_CHARACTERS
from padwise.wording import listed

_BLANK = " \t\r\n\ufeff"  # files that were joined keep their byte-order marks
_SKIP_BLANK = re.compile(f"[{_BLANK}]*")
_WRAPPERS = ("data", "rows", "records", "examples")
_MAX_TABLE_CHARACTERS = 2**28  # of a file that is one object, which must be read whole
_TABLE_TOO_LONG = (
    f"it starts with one object of over {_MAX_TABLE_CHARACTERS:,} characters, which cannot be streamed. "
    "Save one row a line, as pandas does for to_json(orient='records', lines=True)"
)
_ENCODED_TWICE = (
    "it is JSON inside a string, as json.dump writes for what is JSON already. Encode it only once, "
    'or write {"text": ...} around it to read it as a text'
)
_decode = json.JSONDecoder().raw_decode


def starts_with_rows(head: str, fields: Fields, *, must_be_known: bool) -> bool:
    """Tell whether text of no stated format is JSON. `must_be_known` asks for a first row of a known shape too."""
    if not must_be_known:
        return "".join(head[:200].split()).startswith(('{"', "[{", "[[", '["'))
    try:
        value = _decode(head.lstrip().removeprefix("[").lstrip())[0]
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and is_header(value, fields)


def json_rows(text: IO[str], head: str, fields: Fields, notes: Counter[str]) -> Iterator[tuple[int, Any]]:
    """Return each row's line and value. `head` is how the text begins."""
    may_be_table = head.lstrip(_BLANK).startswith("{")  # which is known only once the first object has been read
    longest_first = _MAX_TABLE_CHARACTERS if may_be_table else MAX_ROW_CHARACTERS
    rows = _Document(text, longest_first).rows() if _is_one_document(head) else _one_a_line(text, longest_first)
    first = list(islice(rows, 2))
    if len(first) == 1 and isinstance(whole := first[0][1], dict) and (within := _rows_within(whole, fields, notes)):
        return ((first[0][0], row) for row in within)
    if may_be_table and first and isinstance(first[0][1], dict) and _is_too_long(first[0][1]):
        first[0] = (first[0][0], RecordError(TOO_LONG))
    return chain(first, rows)


def is_one_a_line(head: str) -> bool:
    """Say whether a file starts with whole rows that each have a line, so that any line can be read by itself."""
    first, *later = head.lstrip(_BLANK).split("\n", 2)
    return len(later) > 1 and "\r" not in first.rstrip() and _parses(first) and not _is_one_document(head)


def holds_a_row(line: bytes) -> bool:
    if line[:1] == b"{":
        return True
    text = line.decode("utf-8", "replace")
    return bool(text.strip(_BLANK)) or len(text.removesuffix("\n")) > MAX_ROW_CHARACTERS


def rows_of_piece(text: IO[str], first_line: int) -> Iterator[tuple[int, Any]]:
    return ((first_line + line, value) for line, value in _one_a_line(text, MAX_ROW_CHARACTERS))


def _is_too_long(row: dict[str, Any]) -> bool:
    return len(json.dumps(row, ensure_ascii=False, separators=(",", ":"))) > MAX_ROW_CHARACTERS


def _rows_by_index(whole: dict[str, dict[str, Any]], fields: Fields) -> list[Any] | None:
    """Read the rows of a table that pandas wrote with its index as keys: within each column, or one for each row."""
    first = next(iter(whole.values()))
    has_one_index = all(each.keys() == first.keys() for each in whole.values())
    is_one_row = not first.keys().isdisjoint(("role", "from")) or any("." in name for name in fields.named)
    if has_one_index and (_are_numbers(first) or (is_header(whole, fields) and not is_one_row)):
        return [{name: column[index] for name, column in whole.items()} for index in first]
    if not is_header(whole, fields) and (_are_numbers(whole) or is_header(first, fields)):
        return list(whole.values())
    return None


def _are_numbers(keys: Iterable[str]) -> bool:
    return "".join(keys).isdigit()


def _rows_within(whole: dict[str, Any], fields: Fields, notes: Counter[str]) -> list[Any] | None:
    """Read the rows of a file that is one object: the table that pandas wrote, or the list that the object wraps."""
    if whole and all(isinstance(each, dict) for each in whole.values()):
        return _rows_by_index(whole, fields)
    if is_header(whole, fields):
        return None
    rows: list[Any] | None = next((whole[key] for key in _WRAPPERS if isinstance(whole.get(key), list)), None)
    if rows and isinstance(whole.get("columns"), list) and all(isinstance(row, list) for row in rows):
        return [dict(zip(whole["columns"], row, strict=False)) for row in rows]
    if not rows or not all(isinstance(row, dict) and "role" not in row for row in rows):
        return None
    lists = [key for key, each in whole.items() if isinstance(each, list) and each and isinstance(each[0], dict)]
    lists = [key for key in lists if whole[key] is rows or is_header(whole[key][0], fields)]
    if len(lists) > 1:
        raise DataError(f"it has several lists of rows: {listed(map(repr, lists))}. Save each as a file")
    if len(whole) > 1:
        notes["read the list of rows inside its one object, and skipped the {} key{} beside it"] += len(whole) - 1
    return rows


def _is_one_document(head: str) -> bool:
    """Tell an array or indented values from a row a line. The content decides, as .json and .jsonl get mixed up."""
    first, _, rest = head.replace("\r\n", "\n").replace("\r", "\n").lstrip(_BLANK).partition("\n")
    if not first.startswith("["):
        return first.strip() == "{" or (first.startswith("{") and rest.startswith((" ", "\t")) and not _parses(first))
    return not (rest.strip(_BLANK) and _parses(first))  # else every line is an array: a list of messages


def _parses(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _one_a_line(text: IO[str], longest_first: int) -> Iterator[tuple[int, Any]]:
    first = [text.readline(longest_first + 1)] if longest_first > MAX_ROW_CHARACTERS else []
    if first and len(first[0]) > longest_first:
        raise DataError(_TABLE_TOO_LONG)
    for number, line in enumerate(chain(first, lines_of(text)), 1):
        if isinstance(line, RecordError):
            yield number, line
        elif source := line.strip(_BLANK):
            try:
                yield number, _checked(json.loads(source), source)
            except json.JSONDecodeError as error:
                problem = RecordError(f"it is not valid JSON ({error.msg}: column {error.colno}). Mend or remove it")
                yield number, encoding_problem(source) or problem
            except RecursionError:
                yield number, RecordError(TOO_DEEP)
            except ValueError:
                yield number, RecordError("it holds a number with too many digits. Put it in quotes")


def _checked(value: Any, source: str) -> Any:
    try:
        if source.count("[") + source.count("{") > MAX_NESTING:
            check_nesting(value)
    except RecordError as error:
        return error
    if isinstance(value, str) and starts_with_rows(value, Fields(), must_be_known=True) and _parses(value):
        return RecordError(_ENCODED_TWICE)
    return encoding_problem(source) or value


class _Document:
    """Walks an array, or values that follow each other, holding one row's text at a time.

    After a syntax error there is no telling where the next row starts, so that ends the file.
    """

    def __init__(self, text: IO[str], longest_first: int) -> None:
        self._text, self._buffer, self._at, self._line = text, "", 0, 1
        self._longest = longest_first  # that the next value may be

    def rows(self) -> Iterator[tuple[int, Any]]:
        while start := self._next_character():
            if start != "[":
                yield self._value()
                continue
            self._at += 1
            while self._next_character() != "]":
                yield self._value()
                if (after := self._next_character()) == ",":
                    self._at += 1
                elif after != "]":
                    raise self._broken("Expecting ',' or ']'" if after else "the file ends inside its array", self._at)
            self._at += 1

    def _next_character(self) -> str:
        """Skip blanks, and return the next character without taking it. At the end, return an empty text."""
        while True:
            self._advance(_SKIP_BLANK.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _value(self) -> tuple[int, Any]:
        while True:
            try:
                value, end = _decode(self._buffer, self._at)
                if end < len(self._buffer) or not self._read_more():  # a number may go on in the next read
                    break
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if may_be_cut and len(self._buffer) - self._at > self._longest:
                    if self._longest > MAX_ROW_CHARACTERS:
                        raise DataError(_TABLE_TOO_LONG) from error
                    raise DataError(f"line {self._line}: {TOO_LONG}, or save one row a line") from error
                if not may_be_cut or not self._read_more():
                    raise self._broken(error.msg, error.pos) from error
            except RecursionError as error:
                raise DataError(f"line {self._line}: {TOO_DEEP}") from error
            except ValueError as error:
                raise self._broken("a number has too many digits", self._at) from error
        line, source = self._line, self._buffer[self._at : end]
        self._advance(end)
        longest, self._longest = self._longest, MAX_ROW_CHARACTERS
        return line, RecordError(TOO_LONG) if len(source) > longest else _checked(value, source)

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        more = self._text.read(max(2**18, len(self._buffer) - self._at))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _broken(self, why: str, position: int) -> DataError:
        line = self._line + self._buffer.count("\n", self._at, position)
        return DataError(f"line {line}: it is not valid JSON ({why}). Mend the file there")
