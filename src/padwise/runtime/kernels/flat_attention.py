"""An encoder's attention over the sequences of a flat row, in one call, for inference in float32."""

from typing import Any

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from padwise.runtime.kernels.vectors import (
    LANES,
    Floats,
    Integers,
    add,
    broadcast,
    divide,
    exp,
    full,
    inlined,
    kernel,
    load,
    maximum,
    multiply,
    multiply_add,
    store,
    take_turn,
)


def attend_flat(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, scale: float | None) -> Tensor:
    """All are [tokens, heads, head size], and each token sees its whole sequence."""
    parts = [np.ascontiguousarray(each.numpy()) for each in (query, key, value)]
    out = np.empty(value.shape, np.float32)
    _attend(*parts, cu_seqlens.numpy(), np.float32(scale or query.shape[-1] ** -0.5), out, np.zeros(1, np.int64))
    return torch.from_numpy(out)


@inlined
def _combine(x: Floats, outer: tuple[int, int], inner: tuple[int, int], vectors: Floats, out: Floats) -> None:
    """out[i] is the sum over j of x[i, j] * vectors[j]. `outer` and `inner` are the count and stride of i and of j."""
    (count, stride), last = outer, outer[0] - 1
    for i in range(0, count, 4):  # past the end, the last is computed again
        i1, i2, i3 = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        a = b = c = d = full(0.0)
        for j in range(inner[0]):
            vector, at = load(vectors, j * LANES), j * inner[1]
            a = multiply_add(broadcast(x, at + i * stride), vector, a)
            b = multiply_add(broadcast(x, at + i1 * stride), vector, b)
            c = multiply_add(broadcast(x, at + i2 * stride), vector, c)
            d = multiply_add(broadcast(x, at + i3 * stride), vector, d)
        store(out, i * LANES, a)
        store(out, i1 * LANES, b)
        store(out, i2 * LANES, c)
        store(out, i3 * LANES, d)


@inlined
def _softmax_numerators(scores: Floats, length: int) -> Any:
    """Turn each lane's scores into unnormalised weights, and give their sums."""
    peaks, sums = full(-np.inf), full(0.0)
    for at in range(0, length * LANES, LANES):
        peaks = maximum(peaks, load(scores, at))
    peaks = multiply(peaks, full(-1.0))
    for at in range(0, length * LANES, LANES):
        weights = exp(add(load(scores, at), peaks))
        store(scores, at, weights)
        sums = add(sums, weights)
    return sums


@njit
def _gathered(x: Floats, start: int, length: int, head: int) -> Any:
    out = np.empty((length, x.shape[2]), np.float32)
    for token in range(length):
        own = x[start + token, head]
        for i in range(len(own)):
            out[token, i] = own[i]
    return out


@njit(error_model="numpy")
def _attend_head(
    query: Floats, key: Floats, value: Floats, start: int, length: int, head: int, scale: float, out: Floats
) -> None:
    """Each lane is one query, so that the softmax needs no step across lanes."""
    size, width = key.shape[2], value.shape[2]
    keys, values = _gathered(key, start, length, head), _gathered(value, start, length, head)
    queries, scores = np.zeros((size, LANES), np.float32), np.empty((length, LANES), np.float32)
    mixed = np.empty((width, LANES), np.float32)
    for first in range(start, start + length, LANES):
        lanes = min(LANES, start + length - first)
        for lane in range(lanes):
            own = query[first + lane, head]
            for i in range(size):
                queries[i, lane] = own[i] * scale
        _combine(keys, (length, size), (size, 1), queries, scores)
        shares = divide(full(1.0), _softmax_numerators(scores, length))
        _combine(values, (width, 1), (length, width), scores, mixed)
        for at in range(0, width * LANES, LANES):
            store(mixed, at, multiply(load(mixed, at), shares))
        for lane in range(lanes):
            own = out[first + lane, head]
            for i in range(width):
                own[i] = mixed[i, lane]


@njit(error_model="numpy")
def _take_turns(
    query: Floats, key: Floats, value: Floats, cu_seqlens: Integers, scale: float, out: Floats, counter: Integers
) -> None:
    for _ in range(len(cu_seqlens) * query.shape[1]):
        sequence, head = divmod(take_turn(counter), query.shape[1])
        if sequence >= len(cu_seqlens) - 1:
            break
        _attend_head(
            query, key, value, cu_seqlens[sequence], cu_seqlens[sequence + 1] - cu_seqlens[sequence], head, scale, out
        )


@kernel(parallel=True)
def _attend(
    query: Floats, key: Floats, value: Floats, cu_seqlens: Integers, scale: float, out: Floats, counter: Integers
) -> None:
    for _ in prange(len(cu_seqlens) * query.shape[1]):
        _take_turns(query, key, value, cu_seqlens, scale, out, counter)
