"""Check one value of a row, and bring it to the type that is needed."""

import ast
import json
import unicodedata
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from padwise.errors import RecordError

MAX_NESTING = 100
TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep, which is the limit. Flatten it"


class ArrowStruct(dict[str, Any]):
    """An object as Arrow stores it: with every key that any row has, and null in those that this row lacked."""

    class_names: Mapping[str, Sequence[str]] = {}  # for a whole row, those of each `ClassLabel` column


@lru_cache(maxsize=1024)
def plain_name(name: Hashable) -> str:
    """Rid a column's or a role's name of the differences that typing and spreadsheets bring."""
    return unicodedata.normalize("NFKC", str(name)).strip(" \t\ufeff").casefold()


def as_text(value: object, column: str) -> str:
    if isinstance(value, str):
        return str(value)
    if type(value) in (int, float) and value == value:
        return str(value)
    raise RecordError(f"{column!r} is {described(value)}, and should be text")


def as_nested(value: Any, column: str) -> Any:
    """Read a list or an object, which CSV files and some exports hold as JSON or as Python's repr."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    if (nested := parsed(value)) is value:
        raise RecordError(f"{column!r} is text that is not valid JSON, and should be a list")
    return nested


def parsed(text: str) -> Any:
    """Parse `text` as JSON or as a Python literal. Return `text` itself if it is neither."""
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return check_nesting(value)
    return text


def as_flag(value: object) -> bool | None:
    """Read true, false, 1 or 0, also as a CSV file spells them. Return None for any other value."""
    return {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}.get(str(value).lower())


def check_nesting(value: Any) -> Any:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return value
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise RecordError(TOO_DEEP)


def described(value: object) -> str:
    if value is None or value != value:
        return "missing"
    if isinstance(value, list | tuple):
        return "a list" if value else "an empty list"
    if isinstance(value, dict):
        return "an object"
    return {str: "text", bool: "true or false", bytes: "bytes"}.get(type(value), "a number")
