"""Carry the values of `--keep` through the journal, which is JSON, with their types."""

import base64
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from padwise.errors import DataError
from padwise.records.outputs.json_values import as_json
from padwise.records.reader import Row
from padwise.records.source import Source
from padwise.wording import listed

_ROWS_OF_A_PIPE = 1000  # which are held in memory while they are searched
_MOST_NAMED = 20


def require_kept_in_files(source: Source) -> None:
    """Raise unless some row of each file has each column to keep. The search usually ends at the first row."""
    for part in source.by_file() if source.options.kept else ():
        _require_kept(part.rows(), source.options.kept, "row")


def with_kept_required(rows: Iterator[Row], columns: Sequence[str]) -> Iterator[Row]:
    """Pass on a pipe's rows, and raise if the first of them lack a column to keep. A pipe can be read only once."""
    first = list(islice(rows, _ROWS_OF_A_PIPE if columns else 0))
    _require_kept(first, columns, "row" if len(first) < _ROWS_OF_A_PIPE else f"row of its first {len(first):,}")
    return chain(first, rows)


def _require_kept(rows: Iterable[Row], columns: Sequence[str], searched: str) -> None:
    missing, seen, file = list(columns), dict[str, None](), ""
    for row in rows:
        if not (missing := [column for column in missing if column not in row.kept]):
            return
        file = row.file
        if len(seen) <= _MOST_NAMED:
            seen |= dict.fromkeys([*row.columns.used, *row.columns.unused] if row.columns else [])
    if missing:
        others = listed(map(repr, seen or ["text"]), _MOST_NAMED)
        raise DataError(f"{file}: no {searched} has the column {missing[0]!r}. Give --keep one that it has: {others}.")


def stored(value: Any) -> dict[str, Any]:
    """Store a value as it is, if JSON has its type. A date, a decimal or bytes become an Arrow array of one value."""
    try:
        json.dumps(value)
    except TypeError:
        import pyarrow.ipc

        from padwise.records.outputs.column_type import ColumnType

        column_type = ColumnType()
        column_type.add(value)
        if (kind := column_type.arrow_type()) is None:
            return {"json": json.loads(as_json(value))}
        batch = pyarrow.record_batch([pyarrow.array([value], kind)], ["value"])
        stream = pyarrow.BufferOutputStream()
        with pyarrow.ipc.new_stream(stream, batch.schema) as writer:
            writer.write_batch(batch)
        return {"arrow": base64.b64encode(stream.getvalue()).decode()}
    return {"json": value}


def restored(value: dict[str, Any]) -> Any:
    if "json" in value:
        return value["json"]
    import pyarrow.ipc

    return pyarrow.ipc.open_stream(base64.b64decode(value["arrow"])).read_next_batch()[0][0].as_py()
