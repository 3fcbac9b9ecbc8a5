"""Attention over a paged cache, in float32. A block holds one vector's worth of tokens.

Queries that read the same keys go in tiles, so that each key and value is loaded once for all of them. A query's sums
run in the same order in any tile, so its bits depend on nothing but its own sequence.
"""

from typing import Any

import numba
import numpy as np
from numba import prange

from padwise.runtime.kernels.threads import MOST_THREADS
from padwise.runtime.kernels.vectors import (
    LANES,
    Floats,
    Integers,
    add,
    broadcast,
    exp,
    full,
    inlined,
    keep_in_registers,
    kernel,
    largest,
    load,
    maximum,
    multiply,
    multiply_add,
    new_counter,
    prefetch,
    store,
    take_turn,
    total,
)

_TILE = 6  # queries whose sums stay in registers
# Each token's place in the cache, and the places to copy. Each chunk's blocks, offset in the row, and first position.
Where = tuple[Integers, Integers, Integers, Integers, Integers]
Settings = tuple[int, float, float, Floats]  # the window, the scale, the soft cap and any sinks


def attend_paged(
    rows: Floats, keys: Floats, values: Floats, value_size: int, where: Where, settings: Settings
) -> Floats:
    """Write a step's keys and values, then attend. Each row is a token's queries, keys and values, side by side."""
    _, heads, size, _ = keys.shape
    query_heads = (rows.shape[1] - heads * (size + value_size)) // size
    out = np.empty((len(rows), query_heads, values.shape[3]), np.float32)
    _attend(rows, keys, values, value_size, *where, *settings, out, MOST_THREADS)
    return out.reshape(len(rows), -1) if value_size == out.shape[2] else out[..., :value_size].reshape(len(rows), -1)


@inlined
def _tile(
    count: int,
    x: Floats,
    at: int,
    stride: int,
    vectors: Floats,
    run: tuple[int, int, int, int],
    out: Floats,
    to: tuple[int, int],
    adds: bool,
) -> None:
    """out[i] is the sum over j of x[i, j] * vectors[j], for `count` rows, which is a constant where this is inlined.

    `run` is where the vectors start, their stride, their number, and how far ahead those that come next lie.
    """
    (start, step, length, ahead), (out_at, out_stride) = run, to
    a = b = c = d = e = f = full(0.0)
    if adds:
        a, b = load(out, out_at), load(out, out_at + min(1, count - 1) * out_stride)
        c, d = load(out, out_at + min(2, count - 1) * out_stride), load(out, out_at + min(3, count - 1) * out_stride)
        e, f = load(out, out_at + min(4, count - 1) * out_stride), load(out, out_at + min(5, count - 1) * out_stride)
    for j in range(length):
        vector = load(vectors, start + j * step)
        prefetch(vectors, start + j * step + ahead)
        a = multiply_add(broadcast(x, at + j), vector, a)
        if count > 1:
            b = multiply_add(broadcast(x, at + stride + j), vector, b)
        if count > 2:
            c = multiply_add(broadcast(x, at + 2 * stride + j), vector, c)
        if count > 3:
            d = multiply_add(broadcast(x, at + 3 * stride + j), vector, d)
        if count > 4:
            e = multiply_add(broadcast(x, at + 4 * stride + j), vector, e)
            f = multiply_add(broadcast(x, at + 5 * stride + j), vector, f)
        keep_in_registers(count)
    for index, sums in enumerate((a, b, c, d, e, f)):
        if index < count:
            store(out, out_at + index * out_stride, sums)


@numba.njit(_nrt=False)
def _combine(
    count: int,
    x: Floats,
    at: int,
    vectors: Floats,
    run: tuple[int, int, int, int],
    out: Floats,
    out_at: int,
    adds: bool,
) -> None:
    """`x` and `out` have a row for each query of a whole tile."""
    stride, to = x.shape[1], (out_at, out.shape[1])
    if count > 4:
        _tile(6, x, at, stride, vectors, run, out, to, adds)
    elif count == 4:
        _tile(4, x, at, stride, vectors, run, out, to, adds)
    elif count == 3:
        _tile(3, x, at, stride, vectors, run, out, to, adds)
    else:
        _tile(2, x, at, stride, vectors, run, out, to, adds)


@inlined
def _distance(first: Floats, second: Floats) -> Any:
    """In elements, from the start of one array to that of another."""
    return (np.int64(second.ctypes.data) - np.int64(first.ctypes.data)) // 4


@inlined
def _softmax_numerators(scores: Floats, start: int, end: int, sink: float) -> Any:
    """Turn scores into unnormalised weights, and give their sum."""
    peaks = full(sink)
    for at in range(start, end, LANES):
        peaks = maximum(peaks, load(scores, at))
    peak, sums = largest(peaks), full(0.0)
    for at in range(start, end, LANES):
        weights = exp(add(load(scores, at), full(-peak)))
        store(scores, at, weights)
        sums = add(sums, weights)
    return total(sums) + np.exp(np.float32(sink - peak))


@numba.njit(_nrt=False, error_model="numpy")
def _attend_tile(
    rows: Floats,
    keys: Floats,
    values: Floats,
    block_table: Integers,
    tile: tuple[int, int, int, int, int],
    settings: Settings,
    scratch: tuple[Floats, Floats, Floats, Floats],
    out: Floats,
) -> None:
    """A chunk's queries that share a key head count token by token. `tile` has `count` of them, from `first`."""
    (head, first, count, offset, start), (window, scale, softcap, sinks) = tile, settings
    queries, scores, mixed, shares = scratch
    heads, size, width = keys.shape[1], keys.shape[2], values.shape[3]
    group, stride = out.shape[1] // heads, scores.shape[1]
    begin = max(start + first // group + 1 - window, 0) if window else 0
    end = start + (first + count - 1) // group + 1
    first_block, blocks = begin // LANES, (end - 1) // LANES + 1

    for i in range(count):
        token, member = divmod(first + i, group)
        own = rows[offset + token, (head * group + member) * size :]
        for j in range(size):
            queries[i, j] = own[j] * np.float32(scale)
    for block in range(first_block, blocks):
        here = (block_table[block] * heads + head) * size * LANES
        if block + 1 < blocks:
            ahead = (block_table[block + 1] - block_table[block]) * heads * size * LANES
        else:
            ahead = _distance(keys, values[block_table[first_block], head]) - here
        _combine(count, queries, 0, keys, (here, LANES, size, ahead), scores, block * LANES, False)

    for i in range(count):
        token, member = divmod(first + i, group)
        own_end = start + token + 1
        own_begin = max(own_end - window, 0) if window else 0
        if softcap:
            for at in range(own_begin, own_end):
                scores[i, at] = softcap * np.tanh(scores[i, at] / softcap)
        for at in range(first_block * LANES, own_begin):
            scores[i, at] = -np.inf
        for at in range(own_end, blocks * LANES):
            scores[i, at] = -np.inf
        sink = sinks[head * group + member] if len(sinks) else np.float32(-np.inf)
        shares[i] = 1 / _softmax_numerators(scores, i * stride + first_block * LANES, i * stride + blocks * LANES, sink)

    for block in range(first_block, blocks):
        at = max(begin, block * LANES)
        ahead = (block_table[min(block + 1, blocks - 1)] - block_table[block]) * heads * LANES * width
        here = ((block_table[block] * heads + head) * LANES + at % LANES) * width
        for lane in range(0, width, LANES):
            run = (here + lane, width, min(end, (block + 1) * LANES) - at, ahead)
            _combine(count, scores, at, values, run, mixed, lane, block > first_block)

    for i in range(count):
        token, member = divmod(first + i, group)
        to = ((offset + token) * out.shape[1] + head * group + member) * width
        for lane in range(0, width, LANES):
            store(out, to + lane, multiply(load(mixed, i * width + lane), full(shares[i])))


@numba.njit(_nrt=False)
def _write(row: Floats, keys: Floats, values: Floats, value_size: int, place: int) -> None:
    block, lane = divmod(place, LANES)
    heads, size = keys.shape[1], keys.shape[2]
    at = len(row) - heads * (size + value_size)
    for head in range(heads):
        key, value = row[at + head * size :], row[at + heads * size + head * value_size :]
        own_keys, own_values = keys[block, head], values[block, head, lane]
        for i in range(size):
            own_keys[i, lane] = key[i]
        for i in range(value_size):
            own_values[i] = value[i]


@numba.njit(_nrt=False)
def _copy(keys: Floats, values: Floats, source: int, target: int) -> None:
    (block, lane), (to_block, to_lane) = divmod(source, LANES), divmod(target, LANES)
    for head in range(keys.shape[1]):
        for i in range(keys.shape[2]):
            keys[to_block, head, i, to_lane] = keys[block, head, i, lane]
        for i in range(values.shape[3]):
            values[to_block, head, to_lane, i] = values[block, head, lane, i]


@numba.njit
def _take_turns(
    rows: Floats,
    keys: Floats,
    values: Floats,
    chunks: tuple[Integers, Integers, Integers],
    settings: Settings,
    out: Floats,
    counter: Integers,
) -> None:
    block_tables, offsets, starts = chunks
    heads, turn, own = keys.shape[1], 0, take_turn(counter)
    scratch = (
        np.zeros((_TILE, keys.shape[2]), np.float32),
        np.zeros((_TILE, block_tables.shape[1] * LANES), np.float32),
        np.zeros((_TILE, values.shape[3]), np.float32),
        np.zeros(_TILE, np.float32),
    )
    for chunk in range(len(starts)):
        queries = (offsets[chunk + 1] - offsets[chunk]) * (out.shape[1] // heads)
        for head in range(heads):
            for batch in range(0, queries, 4 * _TILE):
                if turn == own:
                    for first in range(batch, min(batch + 4 * _TILE, queries), _TILE):
                        tile = (head, first, min(_TILE, queries - first), offsets[chunk], starts[chunk])
                        _attend_tile(rows, keys, values, block_tables[chunk], tile, settings, scratch, out)
                    own = take_turn(counter)
                turn += 1


@kernel(parallel=True)
def _attend(
    rows: Floats,
    keys: Floats,
    values: Floats,
    value_size: int,
    places: Integers,
    copies: Integers,
    block_tables: Integers,
    offsets: Integers,
    starts: Integers,
    window: int,
    scale: float,
    softcap: float,
    sinks: Floats,
    out: Floats,
    threads: int,
) -> None:
    counter = new_counter()
    if len(rows) == 1:  # for which starting the threads would take longer
        _write(rows[0], keys, values, value_size, places[0])
    else:
        for token in prange(len(rows)):
            _write(rows[token], keys, values, value_size, places[token])
    for index in range(copies.shape[1]):
        _copy(keys, values, copies[0, index], copies[1, index])
    for _ in prange(threads):
        _take_turns(rows, keys, values, (block_tables, offsets, starts), (window, scale, softcap, sinks), out, counter)
