"""Attention over a paged cache, in float32. A block holds one vector's worth of tokens."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from padwise.runtime.kernels.vectors import (
    LANES,
    Floats,
    Integers,
    add,
    broadcast,
    exp,
    full,
    inlined,
    kernel,
    largest,
    load,
    maximum,
    multiply,
    multiply_add,
    store,
    total,
)


def attend_paged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layer: tuple[Tensor, Tensor],
    where: tuple[Any, Any, Any],
    window: int,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    """Write a step's keys and values, then attend. `where` is the block tables, and each token's chunk and position."""
    parts = [np.ascontiguousarray(each.numpy()[0].swapaxes(0, 1)) for each in (query, key, value)]
    keys, values = (each.numpy() for each in layer)
    out = np.empty((1, *parts[0].shape[:2], values.shape[-1]), np.float32)
    sink_logits = np.full(query.shape[1], -np.inf, np.float32) if sinks is None else sinks.detach().numpy()
    _attend(*parts, keys, values, *where, window, scale, softcap, sink_logits, out[0], torch.get_num_threads())
    return torch.from_numpy(out[..., : value.shape[-1]])


@inlined
def _score_block(query: Floats, at: int, keys: Floats, start: int, size: int) -> Any:
    """One query against a block. Four sums, so that no addition waits for the one before."""
    a = b = c = d = full(0.0)
    for i in range(0, size - 3, 4):
        a = multiply_add(broadcast(query, at + i), load(keys, start + i * LANES), a)
        b = multiply_add(broadcast(query, at + i + 1), load(keys, start + (i + 1) * LANES), b)
        c = multiply_add(broadcast(query, at + i + 2), load(keys, start + (i + 2) * LANES), c)
        d = multiply_add(broadcast(query, at + i + 3), load(keys, start + (i + 3) * LANES), d)
    for i in range(size - size % 4, size):
        a = multiply_add(broadcast(query, at + i), load(keys, start + i * LANES), a)
    return add(add(a, b), add(c, d))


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
    return total(sums) + np.exp(sink - peak)


@inlined
def _mix_block(
    scores: Floats, at: int, count: int, values: Floats, start: int, width: int, out: Floats, out_at: int
) -> None:
    """Add `count` weighted values to the output, reading them in the order in which they lie."""
    fours = width - width % (4 * LANES)
    for lane in range(0, fours, 4 * LANES):
        to = out_at + lane
        a, b, c, d = load(out, to), load(out, to + LANES), load(out, to + 2 * LANES), load(out, to + 3 * LANES)
        for i in range(count):
            weight, row = broadcast(scores, at + i), start + i * width + lane
            a = multiply_add(weight, load(values, row), a)
            b = multiply_add(weight, load(values, row + LANES), b)
            c = multiply_add(weight, load(values, row + 2 * LANES), c)
            d = multiply_add(weight, load(values, row + 3 * LANES), d)
        for index, sums in enumerate((a, b, c, d)):
            store(out, to + index * LANES, sums)
    for lane in range(fours, width, LANES):
        a = load(out, out_at + lane)
        for i in range(count):
            a = multiply_add(broadcast(scores, at + i), load(values, start + i * width + lane), a)
        store(out, out_at + lane, a)


@inlined
def _attend_group(
    query: Floats,
    token: int,
    head: int,
    keys: Floats,
    values: Floats,
    block_table: Integers,
    seen: tuple[int, int],
    scale: float,
    softcap: float,
    sinks: Floats,
    scores: Floats,
    out: Floats,
) -> None:
    """One token's query heads that share the key head `head`, over the positions in the range `seen`."""
    heads, size, width = keys.shape[1], keys.shape[2], values.shape[3]
    group, stride = query.shape[1] // heads, scores.shape[1]
    first, end = seen
    first_block, blocks = first // LANES, (end - 1) // LANES + 1
    first_head = (token * heads + head) * group

    for block in range(first_block, blocks):
        here = block_table[block] * heads + head
        for member in range(group):
            dots = _score_block(query, (first_head + member) * size, keys, here * size * LANES, size)
            store(scores, member * stride + block * LANES, multiply(dots, full(scale)))

    for member in range(group):
        if softcap:
            for at in range(first, end):
                scores[member, at] = softcap * np.tanh(scores[member, at] / softcap)
        for at in range(first_block * LANES, first):
            scores[member, at] = -np.inf
        for at in range(end, blocks * LANES):
            scores[member, at] = -np.inf
        start = member * stride
        scores[member, -1] = _softmax_numerators(
            scores, start + first_block * LANES, start + blocks * LANES, sinks[head * group + member]
        )
        for lane in range(0, width, LANES):
            store(out, (first_head + member) * width + lane, full(0.0))

    for block in range(first_block, blocks):
        here = block_table[block] * heads + head
        at = max(first, block * LANES)
        count, start = min(end, (block + 1) * LANES) - at, (here * LANES + at % LANES) * width
        for member in range(group):
            _mix_block(scores, member * stride + at, count, values, start, width, out, (first_head + member) * width)

    for member in range(group):
        for at in range((first_head + member) * width, (first_head + member + 1) * width, LANES):
            store(out, at, multiply(load(out, at), full(1 / scores[member, -1])))


@kernel(parallel=True)
def _attend(
    query: Floats,
    key: Floats,
    value: Floats,
    keys: Floats,
    values: Floats,
    block_tables: Integers,
    chunk_of: Integers,
    positions: Integers,
    window: int,
    scale: float,
    softcap: float,
    sinks: Floats,
    out: Floats,
    threads: int,
) -> None:
    tokens, heads, _ = key.shape
    for task in prange(tokens * heads):
        token, head = divmod(np.int64(task), heads)
        block, place = block_tables[chunk_of[token], positions[token] // LANES], positions[token] % LANES
        for i in range(key.shape[2]):
            keys[block, head, i, place] = key[token, head, i]
        for i in range(value.shape[2]):
            values[block, head, place, i] = value[token, head, i]

    # Threads take turns at the tasks, since sequences differ in length and neighbours have about the same.
    for thread in prange(threads):
        scores = np.empty(
            (query.shape[1] // heads, (block_tables.shape[1] + 1) * LANES), np.float32
        )  # each ends in its sum
        for task in range(np.int64(thread), tokens * heads, threads):
            head, token = divmod(task, tokens)
            end = positions[token] + 1
            seen = (max(end - window, 0) if window else 0, end)
            _attend_group(
                query,
                token,
                head,
                keys,
                values,
                block_tables[chunk_of[token]],
                seen,
                scale,
                softcap,
                sinks,
                scores,
                out,
            )
