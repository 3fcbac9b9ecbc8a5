"""`pack_dataset`: pack a tokenized data set that fits in memory."""

import warnings
from typing import Any, TypeVar, get_args

import numpy as np
import pyarrow
import pyarrow.compute
from numpy.typing import NDArray

from padwise.batch_keys import PER_TOKEN
from padwise.batching.lengths import require_count, steps_within
from padwise.batching.packing.plan import plan_packing
from padwise.batching.packing.rows import Overflow, packed_rows
from padwise.checkpoint.reading import ModelSource, read_checkpoint
from padwise.checkpoint.spec import build_spec
from padwise.errors import PadwiseError, PadwiseWarning, require_one_of
from padwise.messages.media import is_media_name, media_key
from padwise.options import ArrowRows
from padwise.records.unpacking import Unpacked, UnpackingError, unpack_rows

Rows = TypeVar("Rows", bound=ArrowRows)


def pack_dataset(
    dataset: Rows, max_length: int, *, overflow: Overflow = "error", seed: int = 0, model: ModelSource | None = None
) -> Rows:
    """Pack a `datasets.Dataset` or an Arrow table that has `input_ids`, into another of its kind.

    >>> table = pyarrow.table({"input_ids": [[5, 6, 7], [8], [9, 10]]})
    >>> sorted(pack_dataset(table, 3)["seq_lengths"].to_pylist())
    [[1, 2], [3]]

    Columns with a number for each token are packed alike, and `position_ids` and `seq_lengths` are added. The others,
    such as the text, describe one sequence and are left out.

    Args:
        dataset: A `datasets.Dataset` or an Arrow table, with a sequence in each row.
        max_length: The most tokens in a packed row.
        overflow: What becomes of a longer sequence: "error" raises; "truncate", "split" and "drop" warn with a count.
        seed: Shuffles the rows.
        model: A hub id, a path or a loaded model, from whose first position `position_ids` count. By default they count
            from where the rows' own do, or from 0. `Collator` and `unpad` move them to the model's first position.
    """
    require_count("max_length", max_length)
    require_one_of("overflow", overflow, get_args(Overflow))
    given: Any = dataset  # datasets is no dependency, so its class is known by its looks
    is_dataset = all(hasattr(given, name) for name in ("with_format", "features", "__len__"))
    table = given.with_format("arrow")[:] if is_dataset else dataset
    if not isinstance(table, pyarrow.Table):
        raise PadwiseError(f"pack_dataset takes one datasets.Dataset or an Arrow table, not {type(dataset).__name__}.")
    if "input_ids" not in table.column_names or not _holds_number_lists(table["input_ids"]) or not len(table):
        raise PadwiseError("There are no rows with 'input_ids'. Encode first: dataset.map(SafeTokenizer(model), ...).")

    for name in filter(is_media_name, table.column_names):
        if any(media_key({name: cell.as_py()}) for cell in table[name]):
            raise PadwiseError(
                f"The rows have {name!r}, and packed rows hold only text. Batch them with Collator(model, flat=True)."
            )

    unpacked = _sequences(table)
    starts, lengths = _fitted(unpacked.lengths, unpacked.rows, max_length, overflow)

    def fetch(members: NDArray[np.int64]) -> dict[str, NDArray[Any]]:
        tokens = np.repeat(starts[members], lengths[members]) + steps_within(lengths[members])
        return {name: values[tokens] for name, values in unpacked.columns.items()}

    offset = _first_position(table) if model is None else build_spec(read_checkpoint(model)).position_offset
    plan = plan_packing(lengths, max_length, seed=seed)
    packed = pyarrow.Table.from_batches(list(packed_rows(plan, lengths, fetch, offset)))
    result: Rows = type(given)(packed) if is_dataset else packed
    return result


def _sequences(table: pyarrow.Table) -> Unpacked:
    sizes = _sizes(table["input_ids"])
    columns = {}
    for name in table.column_names:
        if name == "seq_lengths":
            continue
        differs = _sizes(table[name]) != sizes if _holds_number_lists(table[name]) else np.ones(len(table), bool)
        if not differs.any():
            columns[name] = _values(table, name)
        elif name in PER_TOKEN and table[name].null_count < len(table):
            raise PadwiseError(
                f"At index {differs.argmax()}, {name!r} lacks a value for each token. "
                "Only data for causal or masked language modelling can be packed."
            )
    is_packed = "seq_lengths" in table.column_names
    seq_lengths = (_values(table, "seq_lengths"), _sizes(table["seq_lengths"])) if is_packed else None
    try:
        unpacked = unpack_rows(columns, sizes, seq_lengths)
    except UnpackingError as error:
        raise PadwiseError(f"At index {error.row}, {error}. Mend or remove it.") from error
    if (empty := np.flatnonzero(np.bincount(unpacked.rows, minlength=len(table)) == 0)).size:
        raise PadwiseError(f"The row at index {empty[0]} has no tokens. Remove empty rows from the data.")
    return unpacked


def _first_position(table: pyarrow.Table) -> int:
    """Return the lowest position that the rows give a real token, or 0 if they give none."""
    present = [name for name in ("position_ids", "attention_mask") if name in table.column_names]
    values = {name: _values(table, name) for name in present if table[name].null_count < len(table)}
    if "position_ids" not in values:
        return 0
    is_real = values.get("attention_mask", np.ones_like(values["position_ids"])) != 0
    return int(values["position_ids"][is_real].min())


def _fitted(
    lengths: NDArray[np.int64], rows: NDArray[np.int64], max_length: int, overflow: Overflow
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return where each sequence starts among the tokens, and its length, once none is too long."""
    starts, too_long = lengths.cumsum() - lengths, lengths > max_length
    if not too_long.any():
        return starts, lengths
    how_many = f"{too_long.sum():,} of {len(lengths):,} sequences are longer than max_length={max_length}"
    if overflow == "error" or (overflow == "drop" and too_long.all()):
        raise PadwiseError(
            f"{how_many}: the first, at index {rows[too_long][0]}, has {lengths[too_long][0]:,} tokens. "
            "Raise max_length, or pass overflow='truncate', 'split' or 'drop'."
        )
    message = f"{how_many}, and overflow={overflow!r} applies to them."
    warnings.warn(message, PadwiseWarning, stacklevel=3)
    pieces = {"truncate": np.ones_like(lengths), "split": -(-lengths // max_length), "drop": 1 - too_long}[overflow]
    into = steps_within(pieces) * max_length
    return np.repeat(starts, pieces) + into, np.minimum(np.repeat(lengths, pieces) - into, max_length)


def _holds_number_lists(column: Any) -> bool:
    types = pyarrow.types
    is_list = types.is_list(column.type) or types.is_large_list(column.type) or types.is_fixed_size_list(column.type)
    return is_list and any(
        test(column.type.value_type) for test in (types.is_integer, types.is_floating, types.is_boolean)
    )


def _sizes(column: Any) -> NDArray[np.int64]:
    return np.asarray(pyarrow.compute.list_value_length(column).fill_null(0), np.int64)


def _values(table: Any, name: str) -> NDArray[Any]:
    values = pyarrow.compute.list_flatten(table[name])
    if values.null_count:
        raise PadwiseError(f"{name!r} holds nulls among its numbers. Replace them.")
    array = np.asarray(values)
    return array.astype(np.int64) if name == "labels" and array.dtype.kind == "u" else array  # to hold -100
