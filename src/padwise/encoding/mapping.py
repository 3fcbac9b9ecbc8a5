"""Find out whether the caller of a function is a `map` of `datasets` that lets the number of rows change.

A streamed or formatted data set's `map` passes a plain dict, just as a transform does, which must give one row for
each. Only the calling frame tells them apart. A frame that is not as expected counts as a caller that cannot.
"""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial
from types import FrameType
from typing import Any

# Takes the row that each new row is from. Gives the columns that the function must return beside its own.
RowRepeater = Callable[[Sequence[int]], dict[str, Any]]


def row_repeater(batch: Mapping[str, Any], caller: FrameType) -> RowRepeater | None:
    """Return what repeats the columns that `map` keeps, or None if the rows of `batch` must stay as many."""
    if hasattr(batch, "pa_table") and isinstance(batch, MutableMapping):
        return partial(_repeat_in_place, batch)
    module, names = caller.f_globals.get("__name__"), caller.f_locals
    if module == "datasets.iterable_dataset" and getattr(names.get("self"), "batched", False):
        return partial(_repeated, batch, getattr(names["self"], "remove_columns", None) or ())
    if module == "datasets.arrow_dataset" and "pa_inputs" in names:
        while "remove_columns" not in caller.f_locals and caller.f_back:
            caller = caller.f_back
        if caller.f_globals.get("__name__") == module and caller.f_locals.get("batched"):
            return partial(_taken, names["pa_inputs"], caller.f_locals["remove_columns"] or ())
    return None


def schema_of_caller(caller: FrameType) -> Any:
    """Return the Arrow schema of the streamed or formatted data set whose `map` is calling, or None."""
    module, names = caller.f_globals.get("__name__"), caller.f_locals
    if module == "datasets.iterable_dataset":
        features = getattr(getattr(names.get("self"), "ex_iterable", None), "features", None)
        return getattr(features, "arrow_schema", None)
    return getattr(names.get("pa_inputs"), "schema", None) if module == "datasets.arrow_dataset" else None


def _repeat_in_place(batch: MutableMapping[str, Any], origins: Sequence[int]) -> dict[str, Any]:
    batch.update(_repeated(batch, (), origins))
    return {}


def _repeated(batch: Mapping[str, Any], removed: Sequence[str], origins: Sequence[int]) -> dict[str, Any]:
    return {name: [values[index] for index in origins] for name, values in batch.items() if name not in removed}


def _taken(table: Any, removed: Sequence[str], origins: Sequence[int]) -> dict[str, Any]:
    """Take the columns from Arrow, since a format hides some and rounds others."""
    return dict(table.select([name for name in table.column_names if name not in removed]).take(origins).to_pydict())
