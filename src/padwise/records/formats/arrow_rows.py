"""Stream the rows of a Parquet or Arrow file."""

import json
import shutil
import sys
import tempfile
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from itertools import accumulate
from typing import IO, Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from padwise.errors import DataError, RecordError, first_line
from padwise.messages.values import ArrowStruct, plain_name
from padwise.records.formats.packed_file import require_known_version
from padwise.records.formats.streams import Piece

_ROWS_AT_A_TIME = 128


def arrow_rows(stream: IO[bytes], head: bytes, piece: Piece | None = None) -> Iterator[tuple[None, Any]]:
    """Yield each row's values by column, with None for its line, since these formats have no lines."""
    with ExitStack() as stack:
        is_parquet, is_arrow_file = head.startswith(b"PAR1"), head.startswith(b"ARROW1")
        if (is_parquet or is_arrow_file) and not stream.seekable():  # both keep their index at the end
            spool = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, spool)
            stream = spool
        try:
            if is_parquet:
                parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=2**23, pre_buffer=False)
                require_known_version(parquet.schema_arrow)
                batches = _batches_of(parquet, piece or Piece(0, sys.maxsize, 0))
            elif is_arrow_file:
                file = pyarrow.ipc.open_file(stream)
                batches = map(file.get_batch, range(file.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(stream)
            for batch in batches:
                mark = marking_structs(batch.schema)
                for start in range(0, len(batch), _ROWS_AT_A_TIME):
                    yield from ((None, mark(row)) for row in _as_rows(batch.slice(start, _ROWS_AT_A_TIME)))
        except pyarrow.ArrowException as error:
            raise DataError(f"it is damaged or cut short ({first_line(error)}). Export or download it again") from error


def _batches_of(parquet: Any, piece: Piece) -> Iterator[Any]:
    ends = list(accumulate(parquet.metadata.row_group(each).num_rows for each in range(parquet.num_row_groups)))
    groups = range(bisect_right(ends, piece.start), min(bisect_left(ends, piece.stop) + 1, len(ends)))
    at = [0, *ends][groups.start]
    for batch in parquet.iter_batches(_ROWS_AT_A_TIME, list(groups), use_threads=False) if groups else ():
        if at >= piece.stop:
            return
        if at + len(batch) > piece.start:
            yield batch[max(piece.start - at, 0) : piece.stop - at]
        at += len(batch)


def marking_structs(schema: Any, *, is_json_parsed: bool = False) -> Callable[[Any], Any]:
    """Make a converter of rows: a struct becomes an `ArrowStruct`, a map a dict, and a JSON value is parsed."""

    def converter(kind: Any) -> Callable[[Any], Any] | None:
        if pyarrow.types.is_struct(kind):
            inner = {field.name: convert for field in kind if (convert := converter(field.type))}
            return lambda value: _struct(value, inner) if isinstance(value, Mapping) else value
        if pyarrow.types.is_map(kind):
            return dict
        if getattr(kind, "extension_name", None) == "arrow.json":
            return None if is_json_parsed else json.loads
        if hasattr(kind, "value_field") and (of_item := converter(kind.value_type)):
            return lambda items: [None if item is None else of_item(item) for item in items]
        return None

    return naming_classes(schema, converter(pyarrow.struct(list(schema))) or dict)


def naming_classes(schema: Any, convert: Callable[[Any], Any] = dict) -> Callable[[Any], Any]:
    """Wrap `convert` so that a row knows the names of its classes, which `datasets` stores as their indexes."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"].items()
        names = {plain_name(name): each["names"] for name, each in features if _is_class_label(each)}
    except (TypeError, KeyError, ValueError, AttributeError):  # `datasets` did not write it
        return convert

    def with_names(row: Any) -> ArrowStruct:
        named = ArrowStruct(convert(row))
        named.class_names = names
        return named

    return with_names if names else convert


def _is_class_label(feature: Any) -> bool:
    return isinstance(feature, dict) and feature.get("_type") == "ClassLabel"


def _struct(value: Mapping[str, Any], converters: Mapping[str, Callable[[Any], Any]]) -> ArrowStruct:
    struct = ArrowStruct(value)
    struct.update({key: convert(item) for key, convert in converters.items() if (item := value.get(key)) is not None})
    return struct


def _as_rows(batch: Any) -> list[Any]:
    try:
        return list(batch.to_pylist())
    except (ValueError, OverflowError) as error:
        if len(batch) == 1:
            return [RecordError(f"one of its values cannot be read ({first_line(error)})")]
        return [row for index in range(len(batch)) for row in _as_rows(batch.slice(index, 1))]
