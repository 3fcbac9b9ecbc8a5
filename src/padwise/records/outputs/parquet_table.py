"""Write a table as Parquet."""

import warnings
from collections.abc import Iterator
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from padwise.errors import PadwiseWarning
from padwise.records.outputs.column_type import ColumnType
from padwise.records.outputs.json_values import as_json
from padwise.records.outputs.table import OutputTable
from padwise.records.source import in_lists

_ROWS_AT_A_TIME = 128
_GROUP_BYTES = 2**25
_JSON = "json"  # the type of a column whose objects differ in their keys


def write_parquet(file: IO[bytes], table: OutputTable) -> None:
    types = _types(table)
    mixed = [name for name, kind in types.items() if kind is None]
    for name in mixed:
        message = f"The values of {name!r} have no one Parquet type, so each is written as JSON text."
        warnings.warn(message, PadwiseWarning, stacklevel=1)
    as_text = [*mixed, *(name for name in types if table.types[name] == _JSON)]
    schema = pyarrow.schema(types | dict.fromkeys(as_text, _json_type()))
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for group in in_lists(_batches(table, schema, as_text), lambda batch: int(batch.nbytes), _GROUP_BYTES):
            writer.write_table(pyarrow.Table.from_batches(group))


def _types(table: OutputTable) -> dict[str, Any]:
    found = {name: ColumnType() for name, kind in table.types.items() if kind is None}
    unseen = set(table.optional)
    for row in table.rows():
        unseen -= row.keys()
        for name, column_type in found.items():
            column_type.add(row.get(name))
    types = {name: kind for name, kind in table.types.items() if name not in unseen}
    return {name: found[name].arrow_type() if kind is None else _arrow_type(kind) for name, kind in types.items()}


def _arrow_type(kind: Any) -> Any:
    if isinstance(kind, dict):
        return pyarrow.struct({name: _arrow_type(each) for name, each in kind.items()})
    if isinstance(kind, str):
        return _json_type() if kind == _JSON else pyarrow.type_for_alias(kind)
    return (pyarrow.list_ if isinstance(kind, list) else pyarrow.map_)(*map(_arrow_type, kind))


def _json_type() -> Any:
    return pyarrow.json_() if hasattr(pyarrow, "json_") else pyarrow.string()  # from pyarrow 19


def _batches(table: OutputTable, schema: Any, mixed: list[str]) -> Iterator[Any]:
    for rows in in_lists(table.rows(), lambda _: 1, _ROWS_AT_A_TIME):
        as_text = [row | {name: as_json(row[name]) for name in mixed if row.get(name) is not None} for row in rows]
        yield pyarrow.RecordBatch.from_pylist(as_text, schema)
