"""Lists that an export has written as text, as a CSV file must."""

import json
import re
from itertools import product
from typing import Any

from padwise.errors import RecordError
from padwise.messages.values import check_nesting
from padwise.records.record import Cell

_STRING = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
# Outside its strings, numpy's printing has items with no comma between them, `array(`, or dots for what it left out.
_BY_NUMPY = re.compile(r'[\]})"\d]\s+[\[{("\d-]|(array|list)\(|\.\.\.')
_STRINGS_BY_NUMPY = re.compile(rf"\[{_STRING}(\s+{_STRING})+\]")
_OPENS_OBJECTS = re.compile(r"\s*(?:array\()?(?:[\[(]\s*(?:\w+\(|\{)|\{)")
_ROLE = re.compile(
    r"""\b(role|from)["']*\s*[:=]\s*["']*(?:system|developer|user|human|assistant|gpt|model|tool)\b""", re.IGNORECASE
)
_CONTENT = re.compile(r"""\b(content|value|tool_calls)["']*\s*[:=]""", re.IGNORECASE)
_KEYS_OF_A_MESSAGE = {("role", "content"), ("role", "tool_calls"), ("from", "value")}
_REMEDY = "Export the data as JSONL or Parquet, or write each list with json.dumps"


def from_text(value: Any, column: str) -> Any:
    """Parse a text that spells JSON, or else return `value` itself. Raise `RecordError` for numpy's printing.

    Python would read numpy's `['a' 'b']` as `['ab']`, and a long array is printed with its middle left out.
    """
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        if value.lstrip().startswith(("[", "{", "array(")) and _BY_NUMPY.search(re.sub(_STRING, '""', value)):
            raise _printed_by_numpy(column) from None
        return value
    return check_nesting(parsed) if isinstance(parsed, list | dict) else value


def spells_messages(text: str) -> bool:
    """Tell whether a text is, from its start to its end, some printing of messages, which may be cut short."""
    if not _OPENS_OBJECTS.match(text):
        return False
    keys = ({key.lower() for key in pattern.findall(text)} for pattern in (_ROLE, _CONTENT))
    if _KEYS_OF_A_MESSAGE.isdisjoint(product(*keys)):
        return False
    return text.rstrip().endswith(("]", "}", ")")) or (text.lstrip()[0] == "[" and not re.search(r"[})]\s*\]", text))


def require_not_printed(text: object, column: str) -> None:
    """Raise `RecordError` for a cell that is numpy's printing of several texts.

    In a file that can hold lists, such a text is meant, as the answer to a question on numpy is.
    """
    if isinstance(text, Cell) and _STRINGS_BY_NUMPY.fullmatch(text):
        raise _printed_by_numpy(column)


def unreadable_messages(column: str) -> RecordError:
    return RecordError(f"{column!r} is a list of messages that was printed or cut short, and is not JSON. {_REMEDY}")


def _printed_by_numpy(column: str) -> RecordError:
    return RecordError(
        f"{column!r} is a list as numpy prints it, which cannot be read back. "
        f"pandas writes that to CSV for a list that came from Parquet. {_REMEDY}"
    )
