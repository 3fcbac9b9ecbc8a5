"""Tell which embedding rows training never moved, by comparing them with the model's own typical rows.

Distances are 1 - cosine. Each limit is a share of the typical row's value, and lies between the unused and the
trained rows of SmolLM2, GPT-2, BERT, DistilBERT, RoBERTa, ModernBERT and T5.
"""

from collections.abc import Collection, Iterator

import numpy as np
from numpy.typing import NDArray

from padwise.checkpoint.weights.tensors import Rows, Table

_ZERO = 0.02  # of the norm
AT_THE_MEAN = 0.06  # of the distance from the mean
_TWIN = 0.01  # of the distance to the nearest row
_IN_A_CLUSTER = 0.1  # the same, for a row that is as close to its neighbours as they are to each other
_NEIGHBOURS = 8
_TYPICAL = 96
_MOST_COMPARED = 256  # with every row
_SKETCH = 128  # columns, which are enough to choose those


def untrained_rows(table: Table, ids: Collection[int], tokens: int | None, initial_std: float | None) -> dict[int, str]:
    """Those of `ids` whose rows look untrained, each with the sign of it.

    `tokens` rows have a token, and the rest are spare. `initial_std` is the standard deviation of a fresh row.
    """
    asked = np.array(sorted(each for each in set(ids) if 0 <= each < len(table)), np.int64)
    if not len(asked):
        return {}
    tokens = min(tokens or len(table), len(table))
    typical = np.random.default_rng(0).choice(tokens, min(_TYPICAL, tokens), replace=False)
    mean, _ = table.mean_and_std(tokens)
    usual_norm, usual_reach = (np.median(_norms(table[typical] - centre)) for centre in (0, mean))

    rows = table[asked]
    signs = dict.fromkeys(asked[_norms(rows - mean) < AT_THE_MEAN * usual_reach].tolist(), "is still the mean row")
    signs |= dict.fromkeys(asked[_norms(rows) <= _ZERO * usual_norm].tolist(), "is zero")
    width = rows.shape[1]
    is_fresh_size = np.abs(_norms(rows) / ((initial_std or np.inf) * width**0.5) - 1) < 3 / (2 * width) ** 0.5

    suspects = _suspects(table, asked, rows, is_fresh_size)
    distances = _nearest_distance(table, np.concatenate([typical, asked[suspects]]))
    usual, nearest = np.median(distances[: len(typical)]), distances[len(typical) :]
    by_chance = 1 - (np.sqrt(2 * np.log(len(table))) + 0.5) / width**0.5  # a random row has nothing nearer
    for token_id in asked[suspects][is_fresh_size[suspects] & (usual < by_chance) & (by_chance < nearest)].tolist():
        signs.setdefault(token_id, "is still random")
    close = nearest < _IN_A_CLUSTER * usual
    ids_close = asked[suspects][close]
    for token_id, distance, near in zip(ids_close.tolist(), nearest[close], _neighbours(table, ids_close), strict=True):
        if distance < _TWIN * usual or distance < 3 * _tightness(table[near]):
            signs.setdefault(token_id, "is nearly the same as other unused rows")
    return dict(sorted(signs.items()))


def _norms(rows: Rows) -> Rows:
    norms: Rows = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return norms


def _unit(rows: Rows) -> Rows:
    return np.asarray(rows / np.maximum(_norms(rows), 1e-30)[:, None], np.float32)


def _suspects(table: Table, asked: NDArray[np.int64], rows: Rows, is_fresh_size: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Of many rows, those nearest to where unused ones gather: the table's two ends, and any large cluster."""
    if len(asked) <= _MOST_COMPARED:
        return np.arange(len(asked))
    edge = np.arange(min(384, len(table)))
    landmarks = np.unique([*edge, *(len(table) - 1 - edge), *np.linspace(0, len(table) - 1, 512).astype(int)])
    cosines = _unit(rows[:, :_SKETCH]) @ _unit(table[landmarks][:, :_SKETCH]).T
    cosines[asked[:, None] == landmarks] = -1
    return np.argsort(-np.maximum(cosines.max(1), 0.9 * is_fresh_size))[:_MOST_COMPARED]


def _cosines(table: Table, ids: NDArray[np.int64]) -> Iterator[tuple[int, Rows]]:
    """Of these rows with each block of the table. A row's with itself is -1."""
    own = _unit(table[ids])
    for start, block in table.blocks() if len(ids) else ():
        cosines = own @ _unit(block).T
        inside = np.flatnonzero((start <= ids) & (ids < start + len(block)))
        cosines[inside, ids[inside] - start] = -1
        yield start, cosines


def _nearest_distance(table: Table, ids: NDArray[np.int64]) -> Rows:
    return np.asarray(1 - np.max([cosines.max(1) for _, cosines in _cosines(table, ids)], axis=0), np.float32)


def _neighbours(table: Table, ids: NDArray[np.int64]) -> NDArray[np.int64]:
    found, best = np.empty((len(ids), 0), np.int64), np.empty((len(ids), 0), np.float32)
    for start, cosines in _cosines(table, ids):
        columns = np.argpartition(-cosines, min(_NEIGHBOURS, cosines.shape[1]) - 1, axis=1)[:, :_NEIGHBOURS]
        found, best = np.hstack([found, start + columns]), np.hstack([best, np.take_along_axis(cosines, columns, 1)])
    return np.take_along_axis(found, (-best).argsort(1)[:, :_NEIGHBOURS], 1)


def _tightness(rows: Rows) -> float:
    """The usual distance between these rows."""
    unit = _unit(rows)
    return float(np.median((1 - unit @ unit.T)[np.triu_indices(len(rows), 1)]))
