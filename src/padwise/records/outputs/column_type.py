"""Find the Arrow type that holds all of a column's values unchanged."""

from collections import defaultdict
from collections.abc import Hashable
from decimal import Decimal
from typing import Any

import pyarrow

_LIST, _WHOLE, _NO_TYPE = "list", "a whole number that a float holds too", "a value that Arrow cannot hold"
_DECIMAL_DIGITS = 38


class ColumnType:
    """A column's type. It is shown the values one at a time, so that none need stay in memory."""

    def __init__(self) -> None:
        self._kinds: set[Hashable] = set()
        self._has_negative = False
        self._inner: dict[str | None, ColumnType] = defaultdict(ColumnType)  # None stands for a list's items

    def add(self, value: Any) -> None:
        if value is None or _NO_TYPE in self._kinds:
            return
        self._kinds.add(_kind_of(value))
        self._has_negative |= type(value) is int and value < 0
        if len(self._kinds) > 1 and self._number_type() is None:
            self._kinds, self._inner = {_NO_TYPE}, {}
        elif isinstance(value, list):
            for item in value:
                self._inner[None].add(item)
        elif isinstance(value, dict):
            for key, item in value.items():
                self._inner[key].add(item)

    def arrow_type(self) -> Any:
        """Return the type, or None for values of mixed types and for objects whose keys differ."""
        if not self._kinds:
            return pyarrow.null()
        if _NO_TYPE in self._kinds:
            return None
        if (number_type := self._number_type()) is not None:
            return number_type
        (kind,) = self._kinds
        if kind == _LIST:
            item_type = self._inner[None].arrow_type()
            return None if item_type is None else pyarrow.list_(item_type)
        if isinstance(kind, frozenset):
            fields = {key: each.arrow_type() for key, each in self._inner.items()}
            return None if any(each is None for each in fields.values()) else pyarrow.struct(fields)
        return kind

    def _number_type(self) -> Any:
        if pyarrow.uint64() in self._kinds and not self._has_negative:  # such as a hash
            return pyarrow.uint64() if self._kinds <= {_WHOLE, pyarrow.int64(), pyarrow.uint64()} else None
        return next((each for each in (pyarrow.int64(), pyarrow.float64()) if self._kinds <= {_WHOLE, each}), None)


def _kind_of(value: Any) -> Hashable:
    kind: Hashable = _NO_TYPE
    if isinstance(value, list):
        kind = _LIST
    elif isinstance(value, dict):
        if value and all(map(_is_text, value)):  # Parquet has no struct without fields
            kind = frozenset(value)
    elif isinstance(value, str):
        if _is_text(value):
            kind = pyarrow.string()
    elif type(value) is int:
        if abs(value) < 2**63:
            kind = _WHOLE if abs(value) <= 2**53 else pyarrow.int64()
        elif 0 < value < 2**64:
            kind = pyarrow.uint64()
    elif type(value) is float:
        kind = pyarrow.float64()
    else:
        kind = _scalar_type(value)
    return kind


def _scalar_type(value: Any) -> Any:
    """Give one type to all values of a kind, where Arrow would choose a type for each value."""
    try:
        found = pyarrow.scalar(value).type
    except (pyarrow.ArrowException, OverflowError):
        return _NO_TYPE
    if isinstance(value, Decimal) and found.precision <= _DECIMAL_DIGITS:
        return pyarrow.decimal128(_DECIMAL_DIGITS, found.scale)
    if pyarrow.types.is_timestamp(found) and hasattr(value, "nanosecond"):
        return pyarrow.timestamp("ns", found.tz)
    return found


def _is_text(value: object) -> bool:
    """Tell whether a value is a text that UTF-8 can hold. JSON can also hold half of a character."""
    return isinstance(value, str) and (value.isascii() or value.encode(errors="replace").decode() == value)
