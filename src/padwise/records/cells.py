"""A row's values by name, and which of them were read."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from padwise.errors import RecordError
from padwise.messages.values import ArrowStruct, as_nested, as_text, plain_name
from padwise.records.printed import from_text

_OPTIONAL = ("input", "context", "history", "system", "system_prompt", "tools", "functions", "chat_template_kwargs")


class Cells:
    """One row's values. Names match in any letter case, and a dotted one reaches into a nested value."""

    def __init__(self, row: Mapping[str, Any]) -> None:
        self.row = {key: value for key, value in row.items() if value is not None and not _is_gap(key, value)}
        self._class_names = row.class_names if isinstance(row, ArrowStruct) else {}
        self.columns = tuple(self.row)
        self.by_name = _by_plain_name(self.columns)
        self.used: dict[str, None] = {}

    def get(self, name: str) -> Any:
        if name in self.row:
            self.used[name] = None
            return self.row[name]
        if found := self.by_name.get(plain_name(name)):
            if len(found) > 1:
                raise RecordError(f"the columns {found[0]!r} and {found[1]!r} have the same name. Rename one")
            self.used[found[0]] = None
            return self.row[found[0]]
        if "." not in name:
            return None
        column, *steps = name.split(".")
        value = self.get(column)
        for step in steps:
            value = as_nested(from_text(value, column), column)
            if isinstance(value, list) and step.isdecimal():
                value = value[int(step)] if int(step) < len(value) else None
            else:
                value = value.get(step) if isinstance(value, Mapping) else None
        return value

    def text(self, name: str) -> str:
        value = self.get(name)
        names = self._class_names and self._class_names.get(plain_name(name))
        if names and type(value) is int:
            value = names[value] if 0 <= value < len(names) else None  # -1 is a class that is withheld
        return as_text(value, name)

    def ids(self, name: str) -> list[int]:
        ids = as_nested(from_text(self.get(name), name), name)
        if not isinstance(ids, list | tuple) or not set(map(type, ids)) <= {int}:
            null = ids.index(None) if isinstance(ids, list | tuple) and None in ids else None
            cause = "" if null is None else f", and has null at index {null}, as the id of a token that is not set"
            raise RecordError(f"{name!r} should be a flat list of integers{cause}")
        return list(ids)

    def nested(self, name: str, kind: type) -> Any:
        """Read an optional list or object. An empty cell gives None."""
        value = self.get(name)
        if value is None or (isinstance(value, str) and not value.strip()):
            return None
        value = as_nested(from_text(value, name), name)
        if not isinstance(value, kind):
            raise RecordError(f"{name!r} should be {'a list' if kind is list else 'an object'}")
        return value or None

    def settings(self, names: Collection[str]) -> dict[str, Any]:
        """Read the values in these columns. What a CSV file holds as text is read as JSON, where it is that."""
        found = {name: value for name in names if (value := self.get(name)) not in (None, "")}
        for name, value in found.items():
            with suppress(ValueError, TypeError, RecursionError):
                found[name] = value if name == "stop" and value[:2] != '["' else json.loads(value)
        # pandas writes a column of whole numbers with gaps as 3.0.
        return {name: int(v) if isinstance(v, float) and v.is_integer() else v for name, v in found.items()}

    def peek(self, name: str) -> Any:
        """Return a column's value, without counting it as read."""
        found = self.by_name.get(name)
        return self.row[found[0]] if found else None

    def unused(self) -> dict[str, Any]:
        """Return the columns that have a value and were not read."""
        others = ((name, value) for name, value in self.row.items() if name not in self.used)
        return {str(name): value for name, value in others if not isinstance(value, str | list) or value}


def _is_gap(name: str, value: Any) -> bool:
    """Tell whether an optional cell is empty. pandas gives such a cell as NaN, and `json.dumps` writes that."""
    return isinstance(value, float) and value != value and plain_name(name) in _OPTIONAL


@lru_cache(maxsize=256)
def _by_plain_name(columns: tuple[str, ...]) -> dict[str, list[str]]:
    by_name: dict[str, list[str]] = {}
    for column in columns:
        by_name.setdefault(plain_name(column), []).append(column)
    return by_name
