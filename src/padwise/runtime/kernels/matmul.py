"""`x @ weight.T + bias` in float32, on weights that are laid out once in the order in which they are read.

BLAS rearranges the weights on every call, which at a decoding step's few rows takes as long as the arithmetic. Weights
that bfloat16 holds exactly, as in most checkpoints, are kept in it: the results are the same, from half the memory.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import prange
from numpy.typing import NDArray

from padwise.runtime.kernels.vectors import (
    LANES,
    Floats,
    Integers,
    broadcast,
    inlined,
    kernel,
    load,
    multiply_add,
    store,
    take_turn,
)

_TILE = 6  # rows whose sums stay in registers
_TURN_WORK = 2**15  # floats of x times panels: some ten microseconds
_BLOCK_FLOATS = 2**16  # of x at a time, which stay in the second-level cache


@dataclass(frozen=True)
class PackedWeight:
    panels: NDArray[Any]  # [outputs / LANES, inputs, LANES], or pairs of bfloat16 in the last axis
    bias: NDArray[np.float32]
    outputs: int

    @staticmethod
    def of(weight: NDArray[np.float32], bias: NDArray[np.float32] | None) -> "PackedWeight":
        outputs, inputs = weight.shape
        spare = -outputs % LANES
        bits: NDArray[Any] = (np.pad(weight, ((0, spare), (0, 0))) if spare else weight).view(np.uint32)
        bits = bits.reshape(-1, LANES, inputs)
        is_short = not np.bitwise_or.reduce(bits, axis=None) & 0xFFFF
        if is_short:
            bits = bits[:, : LANES // 2] >> 16 | bits[:, LANES // 2 :]
        panels = aligned_zeros((len(bits), inputs, bits.shape[1]), np.uint32)
        panels[:] = bits.transpose(0, 2, 1)
        padded_bias = np.pad(np.zeros(outputs, np.float32) if bias is None else bias, (0, spare))
        return PackedWeight(panels if is_short else panels.view(np.float32), padded_bias, outputs)

    def times(self, x: NDArray[np.float32]) -> NDArray[np.float32]:
        """`x` is [rows, inputs], and contiguous."""
        if x.shape[1] != self.panels.shape[1]:
            raise ValueError(f"This layer takes {self.panels.shape[1]} inputs, not {x.shape[1]}.")
        out = np.empty((len(x), len(self.bias)), np.float32)
        _matmul(x, self.panels, self.bias, out, np.zeros(1, np.int64))
        return out if self.outputs == out.shape[1] else np.ascontiguousarray(out[:, : self.outputs])


def times_unpacked(x: Floats, weight: Floats) -> Floats:
    """`x @ weight.T`, for weights that are too many to keep a second time. The rows of `x` are packed instead."""
    panels = np.zeros((-(-len(x) // LANES), x.shape[1], LANES), np.float32)
    for panel, start in zip(panels, range(0, len(x), LANES), strict=True):
        panel[:, : len(x) - start] = x[start : start + LANES].T
    packed = PackedWeight(panels, np.zeros(len(panels) * LANES, np.float32), len(x))
    return np.ascontiguousarray(packed.times(weight).T) if len(x) else np.zeros((0, len(weight)), np.float32)


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Starts on a cache line, and takes memory only as it is written."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return np.ndarray(shape, dtype, memory, start)


@inlined
def _tile(rows: int, x: Floats, row: int, panels: Floats, panel: int, bias: Floats, out: Floats) -> None:
    """`rows` is a constant wherever this is inlined, so the conditions cost nothing."""
    _, inputs, width = panels.shape
    a = b = c = d = e = f = load(bias, panel * LANES)
    at, weights_at = row * inputs, panel * inputs * width
    for k in range(inputs):
        weights = load(panels, weights_at + k * width)
        a = multiply_add(broadcast(x, at + k), weights, a)
        if rows > 1:
            b = multiply_add(broadcast(x, at + inputs + k), weights, b)
        if rows > 2:
            c = multiply_add(broadcast(x, at + 2 * inputs + k), weights, c)
        if rows > 3:
            d = multiply_add(broadcast(x, at + 3 * inputs + k), weights, d)
        if rows > 4:
            e = multiply_add(broadcast(x, at + 4 * inputs + k), weights, e)
        if rows > 5:
            f = multiply_add(broadcast(x, at + 5 * inputs + k), weights, f)
    for index, sums in enumerate((a, b, c, d, e, f)):
        if index < rows:
            store(out, (row + index) * out.shape[1] + panel * LANES, sums)


@inlined
def _panel(x: Floats, first: int, last: int, panels: Floats, panel: int, bias: Floats, out: Floats) -> None:
    """Tiles of even height, since a low one wastes time."""
    tiles = -((first - last) // _TILE)
    for tile in range(tiles):
        row = first + (last - first) * tile // tiles
        rows = first + (last - first) * (tile + 1) // tiles - row
        if rows == 6:
            _tile(6, x, row, panels, panel, bias, out)
        elif rows == 5:
            _tile(5, x, row, panels, panel, bias, out)
        elif rows == 4:
            _tile(4, x, row, panels, panel, bias, out)
        elif rows == 3:
            _tile(3, x, row, panels, panel, bias, out)
        elif rows == 2:
            _tile(2, x, row, panels, panel, bias, out)
        else:
            _tile(1, x, row, panels, panel, bias, out)


@inlined
def _take_turns(
    x: Floats, blocks: int, turns: int, counter: Integers, panels: Floats, bias: Floats, out: Floats
) -> None:
    rows, count = len(x), len(panels)
    for _ in range(blocks * turns):
        block, turn = divmod(take_turn(counter), turns)
        if block >= blocks:
            break
        for panel in range(count * turn // turns, count * (turn + 1) // turns):
            _panel(x, rows * block // blocks, rows * (block + 1) // blocks, panels, panel, bias, out)


@kernel(parallel=True)
def _matmul(x: Floats, panels: Floats, bias: Floats, out: Floats, counter: Integers) -> None:
    rows, count = len(x), len(panels)
    blocks = -(-rows // max(_BLOCK_FLOATS // x.shape[1], 8 * _TILE))
    # Threads take work as they get to it: with fixed shares, all would wait for a core that is slower or busy.
    at_a_time = -(-_TURN_WORK // (max(rows // max(blocks, 1), _TILE) * x.shape[1]))
    turns = -(-count // at_a_time)
    for _ in prange(blocks * turns):
        _take_turns(x, blocks, turns, counter, panels, bias, out)
