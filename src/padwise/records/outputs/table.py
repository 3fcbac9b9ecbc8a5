"""Rows to write, and the columns that they have."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class OutputTable:
    """Rows and their types. The rows are read twice where a format needs the columns before the first row."""

    rows: Callable[[], Iterator[dict[str, Any]]]
    # Each column's type, in order: Arrow's name, [item], (key, value) or {field: type}. None if its values decide.
    types: Mapping[str, Any]
    optional: frozenset[str] = frozenset()  # columns that are left out if no row has them
