"""Find which of a model's tensors differ from its base's, and how. Each is read a block at a time."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from padwise.audit.measure.release.tensors import INDEX, NOT_DOWNLOADED, Pair, paired, tensors_of, under_gguf_names
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.settings import config_value
from padwise.checkpoint.weights.tensors import Table

State = Literal["rounded", "changed", "unrelated", "zero", "not a number", "reshaped", "missing", "new", "not compared"]
DAMAGED: tuple[State, ...] = ("unrelated", "zero", "not a number")

_BYTES_AT_A_TIME = 2**22
_SMALLEST_JUDGED = 256  # values. Fewer can look unrelated by chance
_SAME_LENGTH = 0.002  # of a row, after rounding to 16 bits
_SHORTEST_RESET = 16  # values
# How far storing a tensor in each type can move it, as a share of its norm. Coarser types leave it only related.
_ROUNDING = {"F64": 0.0, "F32": 2**-23, "F16": 2**-10, "BF16": 2**-8, "Q8_0": 2**-6}


@dataclass(frozen=True)
class TensorChange:
    name: str
    state: State
    base: str | None  # the type and the shape
    model: str | None
    distance: float | None = None  # the norm of the difference, as a share of the base's norm
    file: str | None = None
    is_matrix: bool = False  # or has more axes still


@dataclass(frozen=True)
class WeightChanges:
    compared: int  # tensors, those that are the same included
    tensors: tuple[TensorChange, ...]  # all but those that are the same
    matrices: int  # of the compared tensors
    usual_distance: float | None  # the median over the matrices that are still related to the base's
    unmatched: float  # the share of the values that have no counterpart to be compared with, on the side with fewer

    def having(self, *states: State) -> list[TensorChange]:
        return [tensor for tensor in self.tensors if tensor.state in states]


def compare_weights(model: Checkpoint, base: Checkpoint, *, is_conversion: bool) -> WeightChanges | str:
    """Return the changes, or the reason that the weights could not be compared."""
    after, before = tensors_of(model), tensors_of(base)
    if isinstance(after, str) and not (after == NOT_DOWNLOADED and isinstance(before, str)):
        return after
    if isinstance(before, str):
        return f"in the base, {before}"
    assert not isinstance(after, str)
    if is_conversion and model.gguf:
        before = under_gguf_names(before, model.gguf)
    elif is_conversion and base.gguf:
        after = under_gguf_names(after, base.gguf)
    pairs = paired(before, after)
    if model.adapter:
        pairs += paired(base.adapter.tables if base.adapter else [], model.adapter.tables)
    return _summed_up(pairs, [_change(old, new, is_conversion=is_conversion) for old, new in pairs])


def are_as_initialised(model: Checkpoint, tensors: Sequence[TensorChange]) -> bool:
    """Say whether most of these matrices have exactly the spread that the config starts a new matrix with."""
    spread, tables = config_value(model, "initializer_range"), tensors_of(model)
    if not isinstance(spread, float) or isinstance(tables, str):
        return False
    names = {each.name for each in tensors if each.is_matrix}
    blocks = (next(table.blocks())[1] for table in tables if table.name in names)
    matches = [abs(block.std() / spread - 1) < 3 / block.size**0.5 for block in blocks]
    return 2 * sum(matches) > len(matches)


def have_rows_reordered(model: Checkpoint, base: Checkpoint, tensors: Sequence[TensorChange]) -> bool:
    """Say whether these matrices have the base's rows in another order, as the rows' lengths show."""
    after, before = tensors_of(model), tensors_of(base)
    if isinstance(after, str) or isinstance(before, str):
        return False

    def lengths(table: Table) -> NDArray[Any]:
        return np.sort(np.concatenate([np.linalg.norm(rows, axis=1) for _, rows in table.blocks()]))

    names = {each.name for each in tensors}
    pairs = [(old, new) for old, new in paired(before, after) if old and new and new.name in names]
    are_alike = bool(pairs) and all(old.shape == new.shape and len(old.shape) == 2 for old, new in pairs)
    return are_alike and all(np.allclose(lengths(old), lengths(new), rtol=_SAME_LENGTH, atol=0) for old, new in pairs)


def _summed_up(pairs: Sequence[Pair], changes: Sequence[TensorChange | None]) -> WeightChanges:
    compared, distances, matrices = 0, [], 0
    sizes, unmatched = np.zeros(2), np.zeros(2)
    for pair, change in zip(pairs, changes, strict=True):
        size = np.array([prod(table.shape) if table else 0 for table in pair])
        sizes += size
        if change and change.state in ("missing", "new", "not compared"):
            unmatched += size
            continue
        compared += 1
        if pair[1] and len(pair[1].shape) > 1:
            matrices += 1
            if change is None or (change.distance is not None and change.state not in DAMAGED):
                distances.append((change and change.distance) or 0.0)
    differing = sorted(filter(None, changes), key=lambda each: INDEX.sub(lambda number: number[0].zfill(9), each.name))
    usual = float(np.median(distances)) if distances else None
    return WeightChanges(compared, tuple(differing), matrices, usual, float(min(unmatched / np.maximum(sizes, 1))))


def _change(old: Table | None, new: Table | None, *, is_conversion: bool) -> TensorChange | None:
    """Say how a tensor differs from the base's. Return None if it is the same."""
    table = old if new is None else new
    assert table is not None
    forms = [None if each is None else f"{each.dtype} {list(each.shape)}" for each in (old, new)]
    state: State | None
    distance = None
    if old is None or new is None:
        state = "missing" if new is None else "not a number" if not is_conversion and _has_nan(new) else "new"
    elif forms[0] == forms[1] and _have_same_bytes(old, new):
        return None
    else:
        state, distance = _judged(old, new, is_conversion=is_conversion)
    # A converter also splits, joins and rescales tensors, in ways that differ from one architecture to the next.
    if is_conversion and (state in ("new", "missing") or (state == "reshaped" and distance is None)):
        state = "not compared"
    if is_conversion and len(table.shape) == 1 and state in ("changed", "zero"):
        state = "not compared"
    return state and TensorChange(table.name, state, forms[0], forms[1], distance, table.file, len(table.shape) > 1)


def _has_nan(table: Table) -> bool:
    return table.read is not None and 0 not in table.shape and any(np.isnan(rows).any() for _, rows in table.blocks())


def _have_same_bytes(old: Table, new: Table) -> bool:
    if old.read_bytes is None or new.read_bytes is None:
        return False
    for start in itertools.count(0, _BYTES_AT_A_TIME):
        before, after = (read(slice(start, start + _BYTES_AT_A_TIME)) for read in (old.read_bytes, new.read_bytes))
        if not np.array_equal(before, after):
            return False
        if len(before) < _BYTES_AT_A_TIME:
            break
    return True


def _judged(old: Table, new: Table, *, is_conversion: bool) -> tuple[State | None, float | None]:
    """Say how a tensor has changed, and how far. If it has gained or lost rows, the common rows are judged."""
    is_transposed = is_conversion and len(old.shape) == 2 and old.shape == new.shape[::-1] != new.shape
    if (old.shape[1:] != new.shape[1:] and not is_transposed) or 0 in (*old.shape, *new.shape):
        return "reshaped", None
    if old.read is None or new.read is None:
        has_other_bytes = (old.dtype, old.shape) == (new.dtype, new.shape) and old.read_bytes and new.read_bytes
        return "changed" if has_other_bytes else "not compared", None
    views = [] if is_transposed else [_products(old, new)]
    if views and views[0].distance == 0 and old.dtype == new.dtype:
        return None if old.shape == new.shape else "reshaped", 0.0
    if is_conversion and len(old.shape) == 2 and not (views and views[0].distance <= _rounding(old, new)):
        views += _products_of_sums(old, new)
    closest = min(views, key=lambda view: view.distance)
    if not np.isfinite(closest.new) and np.isfinite(closest.old):
        return "not a number", None
    if closest.new == 0 < closest.old:
        return "zero", 1.0
    distance = closest.distance if np.isfinite(closest.distance) else None
    if len(old.shape) > 1 and prod(old.shape) >= _SMALLEST_JUDGED and all(view.is_unrelated for view in views):
        return "unrelated", distance
    if not is_conversion and closest.distance > _rounding(old, new) and _was_reset(old, new):
        return "unrelated", distance
    if closest.distance > _rounding(old, new) or (old.dtype == new.dtype and not is_conversion):
        return "changed", distance
    return "rounded" if is_transposed or old.shape == new.shape else "reshaped", distance


def _was_reset(old: Table, new: Table) -> bool:
    """Say whether a vector has one value throughout, as a norm starts with, where the base's has many."""
    return len(new.shape) == 1 and len(new) >= _SHORTEST_RESET and bool(np.ptp(new[:]) == 0 < np.ptp(old[:]))


def _rounding(old: Table, new: Table) -> float:
    """Return how far apart one tensor can lie when it is stored in the two types."""
    return max(_ROUNDING.get(table.dtype, 0.75) for table in (old, new))


@dataclass(frozen=True)
class _Products:
    """The sums of squares of two arrays and of their difference, and their number of values."""

    old: float
    new: float
    difference: float
    size: int

    @staticmethod
    def of(old: NDArray[Any], new: NDArray[Any]) -> "_Products":
        with np.errstate(all="ignore"):
            flat = [each.ravel() for each in (old, new, new - old)]
            squares = [float(each @ each) for each in flat]
            if not np.isfinite(squares).all():  # an overflow, or a stored mask that is infinite on both sides
                kept = ~((old == new) & np.isinf(old)).ravel()
                squares = [float(np.square(each[kept], dtype=np.float64).sum()) for each in flat]
        return _Products(squares[0], squares[1], squares[2], old.size)

    def __add__(self, other: "_Products") -> "_Products":
        return _Products(
            self.old + other.old, self.new + other.new, self.difference + other.difference, self.size + other.size
        )

    @property
    def distance(self) -> float:
        if self.difference == 0:
            return 0.0
        return float(np.sqrt(self.difference / self.old)) if self.old and np.isfinite(self.difference) else np.inf

    @property
    def is_unrelated(self) -> bool:
        """Whether the cosine between the two is within what two random arrays of this size give."""
        product, chance = (self.old + self.new - self.difference) / 2, 0.02 + 4 / self.size**0.5
        return bool(product < chance * (self.old * self.new) ** 0.5) if self.old else False


def _products(old: Table, new: Table) -> _Products:
    blocks = old.blocks(min(len(old), len(new)))
    return sum((_Products.of(block, new[start : start + len(block)]) for start, block in blocks), _Products(0, 0, 0, 0))


def _products_of_sums(old: Table, new: Table) -> list[_Products]:
    """Compare the sums along each axis, which stay as they were when a converter reorders or transposes a matrix."""

    def sums(table: Table) -> tuple[NDArray[Any], NDArray[Any]]:
        of_rows, of_columns = np.zeros(len(table)), np.zeros(table.shape[1])
        for start, block in table.blocks():
            of_rows[start : start + len(block)] = block.sum(1, np.float64)
            of_columns += block.sum(0, np.float64)
        return of_rows, of_columns

    return [_Products.of(a, b) for a, b in itertools.product(sums(old), sums(new)) if len(a) == len(b)]
