"""An encoder's attention over the sequences of a flat row, in one call, for inference in float32."""

from typing import Any

import numpy as np
import torch
from numba import njit, prange
from numpy.typing import NDArray
from torch import Tensor

from padwise.runtime.kernels.threads import MOST_THREADS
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
    new_counter,
    store,
    take_turn,
)


def attend_flat(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, scale: float | None) -> Tensor:
    """All are [tokens, heads, head size], and each token sees its whole sequence."""
    heads = np.stack([each.numpy() for each in (query, key, value)], axis=1)
    return torch.from_numpy(attend_stacked(heads, cu_seqlens.numpy(), scale))


def attend_stacked(heads: Floats, cu_seqlens: NDArray[np.int32], scale: float | None = None) -> Floats:
    """`heads` is [tokens, 3, heads, head size]: each token's queries, keys and values."""
    out = np.empty((len(heads), *heads.shape[2:]), np.float32)
    _attend(heads, cu_seqlens, np.float32(scale or heads.shape[3] ** -0.5), out, MOST_THREADS)
    return out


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


@njit(_nrt=False, error_model="numpy")
def _attend_head(
    heads: Floats, start: int, length: int, head: int, scale: float, scratch: tuple[Floats, ...], out: Floats
) -> None:
    """Each lane is one query, so that the softmax needs no step across lanes."""
    (keys, values, queries, scores, mixed), size = scratch, heads.shape[3]
    for token in range(length):
        key, value = heads[start + token, 1, head], heads[start + token, 2, head]
        own_key, own_value = keys[token], values[token]
        for i in range(size):
            own_key[i], own_value[i] = key[i], value[i]
    for first in range(start, start + length, LANES):
        lanes = min(LANES, start + length - first)
        for lane in range(lanes):
            own = heads[first + lane, 0, head]
            for i in range(size):
                queries[i, lane] = own[i] * scale
        _combine(keys, (length, size), (size, 1), queries, scores)
        shares = divide(full(1.0), _softmax_numerators(scores, length))
        _combine(values, (size, 1), (length, size), scores, mixed)
        for at in range(0, size * LANES, LANES):
            store(mixed, at, multiply(load(mixed, at), shares))
        for lane in range(lanes):
            own = out[first + lane, head]
            for i in range(size):
                own[i] = mixed[i, lane]


@njit(error_model="numpy")
def _take_turns(heads: Floats, cu_seqlens: Integers, scale: float, out: Floats, counter: Integers) -> None:
    longest, size = np.max(cu_seqlens[1:] - cu_seqlens[:-1]), heads.shape[3]
    scratch = (
        np.empty((longest, size), np.float32),
        np.empty((longest, size), np.float32),
        np.zeros((size, LANES), np.float32),
        np.empty((longest, LANES), np.float32),
        np.empty((size, LANES), np.float32),
    )
    sequence, head = divmod(take_turn(counter), heads.shape[2])
    while sequence < len(cu_seqlens) - 1:
        start = cu_seqlens[sequence]
        _attend_head(heads, start, cu_seqlens[sequence + 1] - start, head, scale, scratch, out)
        sequence, head = divmod(take_turn(counter), heads.shape[2])


@kernel(parallel=True)
def _attend(heads: Floats, cu_seqlens: Integers, scale: float, out: Floats, threads: int) -> None:
    counter = new_counter()
    for _ in prange(threads):
        _take_turns(heads, cu_seqlens, scale, out, counter)
