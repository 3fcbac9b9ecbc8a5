"""Steps that torch takes in several passes over memory, each in one."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import njit, prange

from padwise.runtime.kernels import activations
from padwise.runtime.kernels.vectors import LANES, Floats, kernel, load, store

_REORDERS_SUMS = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}


@dataclass(frozen=True)
class RmsNorm:
    weight: Floats
    epsilon: float

    def __call__(self, x: Floats) -> Floats:
        out: Floats = rms_norm(x, self.weight, self.epsilon)
        return out


@kernel()
def rms_norm(x: Floats, weight: Floats, epsilon: float) -> Any:
    out = np.empty_like(x)
    for row in range(len(x)):
        scale = _inverse_root_mean_square(x[row], np.float32(0), epsilon)
        for i in range(x.shape[1]):
            out[row, i] = x[row, i] * scale * weight[i]
    return out


@njit(_nrt=False, **_REORDERS_SUMS)
def _inverse_root_mean_square(row: Floats, centre: float, epsilon: float) -> Any:
    squares = np.float32(0)
    for i in range(len(row)):
        squares += (row[i] - centre) * (row[i] - centre)
    return np.float32(1 / np.sqrt(squares / len(row) + epsilon))


@njit(_nrt=False, **_REORDERS_SUMS)
def _mean(row: Floats) -> Any:
    total = np.float32(0)
    for i in range(len(row)):
        total += row[i]
    return total / np.float32(len(row))


@njit(_nrt=False)
def _normalise(row: Floats, mean: float, weight: Floats, bias: Floats, epsilon: float) -> None:
    scale = _inverse_root_mean_square(row, mean, epsilon)
    for i in range(len(row)):
        row[i] = (row[i] - mean) * scale * weight[i] + bias[i]


@kernel(parallel=True)
def layer_norm_in_place(x: Floats, weight: Floats, bias: Floats, epsilon: float) -> None:
    for row in prange(len(x)):
        _normalise(x[row], _mean(x[row]), weight, bias, epsilon)


@kernel()
def rms_norm_heads(rows: Floats, first: int, count: int, weight: Floats, epsilon: float) -> None:
    """In place, for `count` heads from the head `first` of each row."""
    size = len(weight)
    for token in range(len(rows)):
        for head in range(first, first + count):
            own = rows[token, head * size : (head + 1) * size]
            scale = _inverse_root_mean_square(own, np.float32(0), epsilon)
            for i in range(size):
                own[i] = own[i] * scale * weight[i]


@kernel()
def rotate_heads(rows: Floats, count: int, size: int, cos: Floats, sin: Floats) -> None:
    """RoPE in place, for the first `count` heads of each row. It turns as much of a head as `cos` is wide."""
    half = cos.shape[1] // 2
    for token in range(len(rows)):
        cos_low, cos_high, sin_low, sin_high = cos[token], cos[token, half:], sin[token], sin[token, half:]
        for head in range(count):
            low, high = rows[token, head * size :], rows[token, head * size + half :]
            for i in range(half):
                low[i], high[i] = (
                    low[i] * cos_low[i] - high[i] * sin_low[i],
                    high[i] * cos_high[i] + low[i] * sin_high[i],
                )


@kernel(parallel=True)
def gelu(x: Floats) -> Any:
    """A row is a whole number of vectors."""
    out = np.empty(x.shape, np.float32)
    for index in prange(len(x)):
        for at in range(np.int64(index) * x.shape[1], (np.int64(index) + 1) * x.shape[1], LANES):
            store(out, at, activations.gelu(load(x, at)))
    return out
