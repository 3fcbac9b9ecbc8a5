"""Steps that torch takes in several passes over memory, each in one."""

from typing import Any

import numpy as np
from numba import prange

from padwise.runtime.kernels.vectors import (
    LANES,
    Floats,
    add,
    divide,
    exp,
    full,
    kernel,
    load,
    maximum,
    multiply,
    multiply_add,
    store,
)


@kernel(fastmath={"reassoc", "contract"}, error_model="numpy")
def rms_norm(x: Floats, weight: Floats, epsilon: float) -> Any:
    out = np.empty_like(x)
    for row in range(len(x)):
        squares = np.float32(0)
        for i in range(x.shape[1]):
            squares += x[row, i] * x[row, i]
        scale = np.float32(1 / np.sqrt(squares / x.shape[1] + epsilon))
        for i in range(x.shape[1]):
            out[row, i] = x[row, i] * scale * weight[i]
    return out


@kernel(parallel=True)
def swiglu(x: Floats) -> Any:
    """silu(gate) * up, where a row of `x` is the gate and then up, each a whole number of vectors."""
    width = x.shape[1] // 2
    out = np.empty((len(x), width), np.float32)
    for index in prange(len(x)):
        row = np.int64(index)
        for at in range(0, width, LANES):
            gate, up = load(x, 2 * row * width + at), load(x, (2 * row + 1) * width + at)
            store(out, row * width + at, divide(multiply(gate, up), add(full(1.0), exp(multiply(gate, full(-1.0))))))
    return out


@kernel(parallel=True)
def gelu(x: Floats) -> Any:
    """max(x, 0) less |x| times the normal tail, by Abramowitz and Stegun's 7.1.28, which is within 2e-7."""
    out = np.empty(x.shape, np.float32)
    for index in prange(len(x)):
        for at in range(np.int64(index) * x.shape[1], (np.int64(index) + 1) * x.shape[1], LANES):
            value = load(x, at)
            size = maximum(value, multiply(value, full(-1.0)))
            root = full(0.0000430638 / 2**3)
            for term in (
                0.0002765672 / 2**2.5,
                0.0001520143 / 4,
                0.0092705272 / 2**1.5,
                0.0422820123 / 2,
                0.0705230784 / 2**0.5,
                1.0,
            ):
                root = multiply_add(root, size, full(term))
            for _ in range(4):
                root = multiply(root, root)
            store(out, at, add(maximum(value, full(0.0)), divide(multiply(size, full(-0.5)), root)))
    return out
