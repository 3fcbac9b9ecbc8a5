"""Tell which embedding rows training never moved, by comparing them with the model's own typical rows.

Distances are 1 - cosine. Each limit is a share of the typical row's value, and lies between the unused and the
trained rows of SmolLM2, GPT-2, BERT, DistilBERT, RoBERTa, ModernBERT and T5.
"""

from collections.abc import Collection, Iterator
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from padwise.checkpoint.weights.starts import carries_start_noise, is_same_row, start_noise
from padwise.checkpoint.weights.tensors import Rows, Table

_ZERO = 0.02  # of the norm
_TWIN = 0.01  # of the distance to the nearest row
_IN_A_CLUSTER = 0.1  # the same, for a row that is as close to its neighbours as they are to each other
_NEIGHBOURS = 8
_TYPICAL = 96
_MOST_COMPARED = 256  # with every row
_SKETCH = 128  # columns, which are enough to choose those
_NEAR_THE_MEAN = 0.12  # of the distance from the mean. The rows that pretraining never used lie further out
_MEAN_SHIFT = 0.002  # the same
_NOISE_SLACK = 0.03  # of the noise, since the new rows have changed the mean and the spread that it was drawn by


class Sign(Enum):
    """What shows that a row is untrained. Each value completes the sentence "The row ..."."""

    ZERO = "is zero"
    AT_START = "is still as it was started"
    RANDOM = "is still random"
    TWIN = "is nearly the same as other unused rows"
    NEAR_THE_MEAN = "has hardly moved from the mean row"

    @property
    def is_doubtful(self) -> bool:
        """Whether a short run that did train the row leaves it so too."""
        return self is Sign.NEAR_THE_MEAN

    def __str__(self) -> str:
        return self.value


def untrained_rows(
    table: Table, ids: Collection[int], tokens: int | None, initial_std: float | None
) -> dict[int, Sign]:
    """Return each of `ids` whose row looks untrained, with the sign that shows it.

    `tokens` rows have a token, and the rest are spare. `initial_std` is the standard deviation of a fresh row.
    """
    asked = np.array(sorted(each for each in set(ids) if 0 <= each < len(table)), np.int64)
    if not len(asked):
        return {}
    tokens = min(tokens or len(table), len(table))
    typical = np.random.default_rng(0).choice(tokens, min(_TYPICAL, tokens), replace=False)
    mean, std = table.mean_and_std(tokens)
    usual_norm, usual_reach = (float(np.median(_norms(table[typical] - centre))) for centre in (0, mean))

    rows = table[asked]
    signs: dict[int, Sign | None] = {}  # None for a row that is known to be trained
    for token_id in asked[_norms(rows - mean) < _NEAR_THE_MEAN * usual_reach].tolist():
        row = table[[token_id]][0]
        if carries_start_noise(row - mean, token_id, std):
            signs[token_id] = _if_at_start(row, mean, token_id, std)
        else:  # other tools take the mean with the spare rows, or without; and each row that joins it moves it
            means = [mean, table.mean_and_std()[0]] if tokens < len(table) else [mean]
            is_mean = any(is_same_row(row, each, (_MEAN_SHIFT + 1 / tokens) * usual_reach) for each in means)
            signs[token_id] = Sign.AT_START if is_mean else Sign.NEAR_THE_MEAN
    zero = asked[_norms(rows) <= _ZERO * usual_norm].tolist()
    signs |= {token_id: Sign.ZERO for token_id in zero if signs.get(token_id, Sign.ZERO)}
    width = rows.shape[1]
    is_fresh_size = np.abs(_norms(rows) / ((initial_std or np.inf) * width**0.5) - 1) < 3 / (2 * width) ** 0.5

    suspects = _suspects(table, asked, rows, is_fresh_size)
    distances = _nearest_distance(table, np.concatenate([typical, asked[suspects]]))
    usual, nearest = np.median(distances[: len(typical)]), distances[len(typical) :]
    by_chance = 1 - (np.sqrt(2 * np.log(len(table))) + 0.5) / width**0.5  # a random row has nothing nearer
    for token_id in asked[suspects][is_fresh_size[suspects] & (usual < by_chance) & (by_chance < nearest)].tolist():
        signs.setdefault(token_id, Sign.RANDOM)
    close = nearest < _IN_A_CLUSTER * usual
    ids_close = asked[suspects][close]
    for token_id, distance, near in zip(ids_close.tolist(), nearest[close], _neighbours(table, ids_close), strict=True):
        tightness = _tightness(table[near])
        if distance < _TWIN * usual or (distance < 3 * tightness and tightness < 2 * _IN_A_CLUSTER * usual):
            row, twin = table[[token_id, near[0]]]
            is_copy = carries_start_noise(row - twin, token_id, std)  # as `add-tokens --like` makes one
            signs.setdefault(token_id, _if_at_start(row, twin, token_id, std) if is_copy else Sign.TWIN)
    return {token_id: sign for token_id, sign in sorted(signs.items()) if sign}


def _if_at_start(row: Rows, origin: Rows, token_id: int, std: Rows) -> Sign | None:
    """Return `AT_START` if a row that padwise started from `origin` has not moved since, and otherwise None."""
    noise = start_noise(token_id, std)
    return Sign.AT_START if is_same_row(row, origin + noise, _NOISE_SLACK * float(np.linalg.norm(noise))) else None


def _norms(rows: Rows) -> Rows:
    norms: Rows = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return norms


def _unit(rows: Rows) -> Rows:
    return np.asarray(rows / np.maximum(_norms(rows), 1e-30)[:, None], np.float32)


def _suspects(table: Table, asked: NDArray[np.int64], rows: Rows, is_fresh_size: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Pick the rows nearest to where unused ones gather: the table's two ends, and any large cluster."""
    if len(asked) <= _MOST_COMPARED:
        return np.arange(len(asked))
    edge = np.arange(min(384, len(table)))
    landmarks = np.unique([*edge, *(len(table) - 1 - edge), *np.linspace(0, len(table) - 1, 512).astype(int)])
    cosines = _unit(rows[:, :_SKETCH]) @ _unit(table[landmarks][:, :_SKETCH]).T
    cosines[asked[:, None] == landmarks] = -1
    return np.argsort(-np.maximum(cosines.max(1), 0.9 * is_fresh_size))[:_MOST_COMPARED]


def _cosines(table: Table, ids: NDArray[np.int64]) -> Iterator[tuple[int, Rows]]:
    """Yield the cosines of these rows with each block of the table. A row's cosine with itself is set to -1."""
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
    """Return the usual distance between these rows."""
    unit = _unit(rows)
    return float(np.median((1 - unit @ unit.T)[np.triu_indices(len(rows), 1)]))
