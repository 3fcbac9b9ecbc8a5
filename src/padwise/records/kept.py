"""The columns that `--keep` copies from the data to an output."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from padwise.errors import PadwiseError, RecordError
from padwise.messages.values import plain_name
from padwise.records.cells import Cells


def kept_columns(given: Iterable[str], output_keys: Collection[str]) -> dict[str, str]:
    """Return the data's column for each name in the output. Each of `given` is COLUMN, or NAME=COLUMN."""
    columns: dict[str, str] = {}
    for each in dict.fromkeys(given):
        name, column = each.split("=", 1) if "=" in each else (each, each)
        if not name or not column:
            raise PadwiseError(f"--keep {each!r} lacks a name. Give COLUMN, or NAME=COLUMN.")
        # Many readers of tables do not tell `Text` from `text`.
        if plain_name(name) in map(plain_name, [*output_keys, *columns]):
            raise PadwiseError(
                f"--keep {each}: the output has a column {name!r} already. "
                f"Give this one another name, as in --keep input_{name}={column}."
            )
        columns[name] = column
    return columns


def values_in(row: Any, columns: Sequence[str]) -> dict[str, Any]:
    """Return a row's values in those of `columns` that it has. A bare text is `text`, and a bare list `messages`."""
    if isinstance(row, str | list) and row:
        row = {"text" if isinstance(row, str) else "messages": row}
    if not isinstance(row, Mapping):
        return {}
    cells, names, values = Cells(row), set(map(plain_name, row)), {}
    for column in columns:
        with suppress(RecordError):  # a dotted name that leads into plain text, or a name that two columns have
            if (value := cells.get(column)) is not None or plain_name(column) in names:
                values[column] = value
    return values
