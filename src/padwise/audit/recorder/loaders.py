"""The rest of the data set that a batch came from, as its own collator prepares it."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ...batch_keys import PER_TOKEN, TOKEN_TARGETS
from .calls import is_integers, tensors_in

_MOST_BATCHES = 256  # which a trainer may fetch at once, to accumulate their gradients
_MOST_TOKENS = 1_000_000
_MOST_SECONDS = 10.0  # for a data set whose rows are slow to read, as those with images are


class Collated(NamedTuple):
    dataset: Any
    collate: Callable[[list[Any]], Any]
    arrays: dict[tuple[Any, ...], Any]


class Loaders:
    def __init__(self) -> None:
        self._latest: deque[Collated] = deque(maxlen=_MOST_BATCHES)

    def add(self, dataset: Any, collate: Callable[[list[Any]], Any], batch: Any) -> None:
        if hasattr(dataset, "__len__") and (arrays := integer_arrays(batch)):
            self._latest.append(Collated(dataset, collate, arrays))

    def source_of(self, ids: list[Any]) -> Collated | None:
        """Find the loader that gave these ids, if they reached the model as it gave them."""
        return next((each for each in reversed(self._latest) if _path_of(ids, each.arrays) is not None), None)


def integer_arrays(batch: Any) -> dict[tuple[Any, ...], Any]:
    return {path: each for path, each in tensors_in(batch) if is_integers(each) or "bool" in str(each.dtype)}


def _path_of(rows: Any, arrays: Mapping[tuple[Any, ...], Any], key: str = "") -> tuple[Any, ...] | None:
    """Find the array that holds these rows. One that has the same `key` comes first."""
    paths = sorted(arrays, key=lambda path: path[-1:] != (key,))
    return next((path for path in paths if len(arrays[path]) == len(rows) and arrays[path].tolist() == rows), None)


def spread_numbers(size: int, most: int) -> list[int]:
    """Choose up to `most` evenly spaced row numbers, in an order in which each start of the list is even too."""
    count = min(size, most)
    return [at * size // count for at in sorted(range(count), key=lambda at: f"{at:032b}"[::-1])]


def collated_sample(collated: Collated, batch: Mapping[str, Any], most: int) -> dict[str, Any]:
    """Collate an even sample of the data set's rows, each by itself. `batch` is what the model got of `collated`.

    `first` is that batch as the collator gave it, which shows whether the script changes its labels afterwards. The
    sample ends at a row on which the data set or the collator fails, since a collator may need a whole batch.
    """
    found = {key: _path_of(batch[key], collated.arrays, key) for key in PER_TOKEN if key in batch}
    paths = {key: (key,) for key in TOKEN_TARGETS} | {key: path for key, path in found.items() if path is not None}

    def named(arrays: Mapping[tuple[Any, ...], Any]) -> dict[str, Any]:
        return {key: arrays[path].tolist() for key, path in paths.items() if path in arrays}

    rows, tokens, deadline = [], 0, time.monotonic() + _MOST_SECONDS
    with suppress(Exception):
        for number in spread_numbers(len(collated.dataset), most):
            arrays = integer_arrays(collated.collate([collated.dataset[number]]))
            tokens += arrays[paths["input_ids"]].numel()
            rows.append((number, named(arrays)))
            if tokens > _MOST_TOKENS or time.monotonic() > deadline:
                break
    rows.sort(key=lambda each: each[0])
    return {"size": len(collated.dataset), "rows": rows, "first": named(collated.arrays), "given": dict(batch)}
