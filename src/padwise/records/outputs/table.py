"""Rows to write, and the columns that they have."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Table:
    """It is read twice where a format needs the columns before the first row."""

    rows: Callable[[], Iterator[dict[str, Any]]]
    types: Mapping[str, Any]  # each column's Arrow type, in order; None where its values decide
    optional: frozenset[str] = frozenset()  # columns that are left out if no row has them
