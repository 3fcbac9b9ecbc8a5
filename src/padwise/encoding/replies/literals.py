"""Read a value that is written as JSON, as Python, or with a template's own quotes and bare keys."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from padwise.encoding.replies.syntax import Quoting
from padwise.messages.values import MAX_NESTING

# It stands before each control token in a text that was decoded from ids, which tells one from its spelling.
# It is half of a surrogate pair, so no real text has it.
TOKEN_MARK = "\udbff"

_SPACE = re.compile(r"\s*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_CONSTANT = re.compile(rf"(?:{'|'.join(_CONSTANTS)})\b")
_BARE_KEY = re.compile(r"[^:{}\[\],\n]+(?=:)")
_QUOTED = {quote: re.compile(rf"{quote}([^{quote}\\]*(?:\\.[^{quote}\\]*)*){quote}", re.DOTALL) for quote in "'\""}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
_ESCAPED = dict(zip("\\/'\"bfnrt", "\\/'\"\b\f\n\r\t", strict=True))
_AFTER_A_VALUE = r"\s*[,:}\]]"
_JSON = Quoting()

# Given where a string starts and the places at which it could end, this returns the one at which it does.
ChooseEnd = Callable[[int, Iterator[re.Match[str]]], re.Match[str] | None]


class MalformedError(Exception):
    """A text is not what the syntax asks for, or ends too soon."""


def unmarked(text: str) -> str:
    return text.replace(TOKEN_MARK, "")


def whole_literal(text: str) -> Any:
    """Return the value that all of a text spells, or raise `MalformedError`."""
    value, end = LiteralReader(text).read(0)
    if text[end:].strip():
        raise MalformedError
    return value


class LiteralReader:
    """Reads values out of one text. A repeated key, NaN or an unknown escape is malformed, since it has no one meaning.

    Args:
        mark: What stands before the quote, if that is a control token.
    """

    def __init__(self, text: str, quoting: Quoting = _JSON, mark: str = "", choose_end: ChooseEnd | None = None):
        self._text, self._has_bare_keys = text, quoting.has_bare_keys
        self._own_quote = mark + quoting.quote if quoting.quote not in (*_QUOTED, "") else None
        self._choose_end = choose_end or (lambda _, places: next(places, None))

    def read(self, at: int, depth: int = 0) -> tuple[Any, int]:
        """Return the value that starts at or after `at`, and where it ends."""
        text, at = self._text, self._skip(at)
        if depth > MAX_NESTING:
            raise MalformedError
        if self._own_quote and text.startswith(self._own_quote, at):
            return self._own_string(self._own_quote, at + len(self._own_quote))
        if text.startswith(("'", '"'), at):
            if not (quoted := _QUOTED[text[at]].match(text, at)):
                raise MalformedError
            return _unescaped(unmarked(quoted[1])), quoted.end()
        if text.startswith("[", at):
            return self._items(at + 1, "]", lambda start: self.read(start, depth + 1))
        if text.startswith("{", at):
            pairs, end = self._items(at + 1, "}", lambda start: self._pair(start, depth + 1))
            if len(dict(pairs)) < len(pairs):
                raise MalformedError
            return dict(pairs), end
        if number := _NUMBER.match(text, at):
            return _number(number), number.end()
        if constant := _CONSTANT.match(text, at):
            return _CONSTANTS[constant[0]], constant.end()
        raise MalformedError

    def _own_string(self, quote: str, start: int) -> tuple[str, int]:
        closer = re.compile(rf"{re.escape(quote)}(?={_AFTER_A_VALUE})")
        if not (end := self._choose_end(start, closer.finditer(self._text, start))):
            raise MalformedError
        return unmarked(self._text[start : end.start()]), end.end()

    def _items(self, at: int, closer: str, read: Callable[[int], tuple[Any, int]]) -> tuple[list[Any], int]:
        items = []
        while not self._text.startswith(closer, at := self._skip(at)):
            item, at = read(at)
            items.append(item)
            if self._text.startswith(",", at := self._skip(at)):
                at += 1
            elif not self._text.startswith(closer, at):
                raise MalformedError
        return items, at + 1

    def _pair(self, at: int, depth: int) -> tuple[tuple[str, Any], int]:
        is_quoted = self._text.startswith(("'", '"', self._own_quote or '"'), at)
        if self._has_bare_keys and not is_quoted and (bare := _BARE_KEY.match(self._text, at)):
            key, at = unmarked(bare[0]).rstrip(), bare.end()
        else:
            key, at = self.read(at, depth)
        if not isinstance(key, str) or not self._text.startswith(":", at := self._skip(at)):
            raise MalformedError
        value, at = self.read(at + 1, depth)
        return (key, value), at

    def _skip(self, at: int) -> int:
        return found.end() if (found := _SPACE.match(self._text, at)) else at


def _number(found: re.Match[str]) -> int | float:
    try:
        value = float(found[0]) if found[1] or found[2] else int(found[0])
    except ValueError as error:  # Python's limit on a number's length
        raise MalformedError from error
    if isinstance(value, float) and math.isinf(value):
        raise MalformedError
    return value


def _unescaped(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        return chr(int(escape[1][1:], 16)) if len(escape[1]) > 1 else _ESCAPED[escape[1]]

    try:  # JSON writes a character beyond 16 bits as two escapes, which UTF-16 joins.
        return _ESCAPE.sub(character, text).encode("utf-16", "surrogatepass").decode("utf-16")
    except (KeyError, ValueError, OverflowError) as error:
        raise MalformedError from error
