"""`x @ weight.T + bias` in float32, on weights that are laid out once in the order in which they are read.

BLAS rearranges the weights on every call, which at a decoding step's few rows takes as long as the arithmetic. Weights
that 16 bits hold exactly, as in most checkpoints, are kept so: the results are the same, from half the memory. Each
output is one chain of additions in the order of the inputs, so its bits depend on no other row and no thread.
"""

from typing import Any

import numpy as np
from numba import njit, prange
from numpy.typing import NDArray

from padwise.runtime.kernels.activations import gelu, silu
from padwise.runtime.kernels.pointwise import RmsNorm, rms_norm
from padwise.runtime.kernels.threads import MOST_THREADS
from padwise.runtime.kernels.vectors import (
    LANES,
    REGISTERS_HOLD,
    Floats,
    Integers,
    add,
    broadcast,
    inlined,
    keep_in_registers,
    kernel,
    load,
    multiply,
    multiply_add,
    new_counter,
    prefetch,
    prefetch_line,
    store,
    take_turn,
)

# What becomes of a sum while it is still at hand. Under SWIGLU, each gate's panel is followed by the one that it gates.
PLAIN, RESIDUAL, GELU, SWIGLU = range(4)

_TILE = 6  # rows whose sums stay in registers
_HAS_WIDE_TILES = REGISTERS_HOLD > 2 * _TILE
_BLOCK_FLOATS = 2**16  # of x at a time, which stay in the second-level cache
_NEAR, _LONGEST_TURN = 32, 48  # vectors, and panels
_NOTHING, _NO_NORM = np.zeros((0, 0), np.float32), RmsNorm(np.zeros(0, np.float32), 0.0)


class PackedWeight:
    def __init__(self, panels: NDArray[Any], bias: Floats, outputs: int) -> None:
        """`panels` is [outputs / LANES, inputs, LANES], or has pairs of bfloat16 in the last axis."""
        self.panels, self.bias, self.outputs = panels, bias, outputs
        self._inputs, self._width = panels.shape[1], len(bias)

    def times(self, x: Floats, then: int = PLAIN, residual: Floats = _NOTHING, norm: RmsNorm = _NO_NORM) -> Floats:
        """`x` is [rows, inputs], and goes through any `norm` first. It is contiguous, as is a `residual` to add."""
        (rows, inputs), width = x.shape, self._width
        if inputs != self._inputs:
            raise ValueError(f"This layer takes {self._inputs} inputs, not {inputs}.")
        if residual is not _NOTHING:
            if self.outputs != width or residual.shape != (rows, width):
                return self.times(x, norm=norm) + residual
            then = RESIDUAL
        out = np.empty((rows, width // 2 if then == SWIGLU else width), np.float32)
        _matmul(x, norm.weight, norm.epsilon, self.panels, self.bias, then, residual, out, MOST_THREADS)
        return out if self.outputs == width else np.ascontiguousarray(out[:, : self.outputs])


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
def _tile(
    rows: int, x: Floats, row: int, panels: Floats, panel: int, bias: Floats, ahead: tuple[int, int], sums: Floats
) -> None:
    """`rows` is a constant wherever this is inlined, so the conditions cost nothing.

    `ahead` is the start and the stride of the weights to fetch meanwhile, so that a later tile need not wait for them.
    """
    _, inputs, width = panels.shape
    a = b = c = d = e = f = load(bias, panel * LANES)
    at, weights_at = row * inputs, panel * inputs * width
    for k in range(inputs):
        weights = load(panels, weights_at + k * width)
        prefetch(panels, ahead[0] + k * ahead[1])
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
        keep_in_registers(rows)
    for index, each in enumerate((a, b, c, d, e, f)):
        if index < rows:
            store(sums, index * LANES, each)


@inlined
def _wide_tile(
    rows: int, x: Floats, row: int, panels: Floats, panel: int, bias: Floats, ahead: tuple[int, int], sums: Floats
) -> None:
    """As `_tile`, for five or six rows and two panels, which loads each input half as often."""
    _, inputs, width = panels.shape
    a = b = c = d = e = f = load(bias, panel * LANES)
    g = h = i = j = m = n = load(bias, (panel + 1) * LANES)
    at, weights_at = row * inputs, panel * inputs * width
    for k in range(inputs):
        pair = load(panels, weights_at + k * width), load(panels, weights_at + (inputs + k) * width)
        prefetch_line(panels, ahead[0] + k * ahead[1])
        a, g = _add_to_both(broadcast(x, at + k), pair, a, g)
        b, h = _add_to_both(broadcast(x, at + inputs + k), pair, b, h)
        c, i = _add_to_both(broadcast(x, at + 2 * inputs + k), pair, c, i)
        d, j = _add_to_both(broadcast(x, at + 3 * inputs + k), pair, d, j)
        e, m = _add_to_both(broadcast(x, at + 4 * inputs + k), pair, e, m)
        if rows > 5:
            f, n = _add_to_both(broadcast(x, at + 5 * inputs + k), pair, f, n)
    for index, each in enumerate((a, b, c, d, e, f, g, h, i, j, m, n)):
        store(sums, index * LANES, each)


@inlined
def _add_to_both(value: Any, weights: tuple[Any, Any], first: Any, second: Any) -> Any:
    return multiply_add(value, weights[0], first), multiply_add(value, weights[1], second)


@njit(_nrt=False, error_model="numpy")
def _finish(sums: Floats, rows: int, row: int, panel: int, ending: tuple[int, Floats], out: Floats) -> None:
    then, residual = ending
    column = (panel // 2 if then == SWIGLU else panel) * LANES
    for index in range(rows):
        value, at = load(sums, index * LANES), (row + index) * out.shape[1] + column
        if then == RESIDUAL:
            value = add(value, load(residual, at))
        elif then == GELU:
            value = gelu(value)
        elif then == SWIGLU:
            value = multiply(value, load(out, at)) if panel % 2 else silu(value)
        store(out, at, value)


@njit(_nrt=False, error_model="numpy")
def _block(
    x: Floats,
    block: tuple[int, int],
    panels: Floats,
    own: tuple[int, int],
    following: int,
    bias: Floats,
    ending: tuple[int, Floats],
    sums: Floats,
    out: Floats,
) -> None:
    """A block of rows, by the `own[1]` panels from `own[0]`, in tiles of even height, since a low one wastes time.

    Each tile fetches a share of the panels from `following`. A tile alone fetches just ahead of itself.
    """
    (first, last), (panel, count), (_, inputs, width) = block, own, panels.shape
    tiles, size = -((first - last) // _TILE), inputs * width
    for tile in range(tiles):
        row = first + (last - first) * tile // tiles
        rows = first + (last - first) * (tile + 1) // tiles - row
        for index in range(rows if tiles > 1 else 0):
            for each in range(panel, panel + count):
                if ending[0] == RESIDUAL:
                    prefetch(ending[1], (row + index) * out.shape[1] + each * LANES)
                prefetch(out, (row + index) * out.shape[1] + (each // 2 if ending[0] == SWIGLU else each) * LANES)
        if _HAS_WIDE_TILES and count == 2 and tiles > 3 and rows >= 5:
            ahead = (following * size + 2 * size * tile // tiles, -(-2 * width // tiles))
            if rows == 6:
                _wide_tile(6, x, row, panels, panel, bias, ahead, sums)
            else:
                _wide_tile(5, x, row, panels, panel, bias, ahead, sums)
            _finish(sums, rows, row, panel, ending, out)
            _finish(sums[_TILE * LANES :], rows, row, panel + 1, ending, out)
            continue
        for each in range(panel, panel + count):
            ahead = ((following + each - panel) * size + size * tile // tiles, -(-width // tiles))
            if tiles == 1:
                ahead = (each * size + _NEAR * width, width)
            if rows == 6:
                _tile(6, x, row, panels, each, bias, ahead, sums)
            elif rows == 5:
                _tile(5, x, row, panels, each, bias, ahead, sums)
            elif rows == 4:
                _tile(4, x, row, panels, each, bias, ahead, sums)
            elif rows == 3:
                _tile(3, x, row, panels, each, bias, ahead, sums)
            elif rows == 2:
                _tile(2, x, row, panels, each, bias, ahead, sums)
            else:
                _tile(1, x, row, panels, each, bias, ahead, sums)
            _finish(sums, rows, row, each, ending, out)


@njit(error_model="numpy")
def _take_turns(
    x: Floats, panels: Floats, bias: Floats, ending: tuple[int, Floats], out: Floats, threads: int, counter: Integers
) -> None:
    """Threads take work as they get to it: with fixed shares, all would wait for a core that is slower or busy.

    A turn has two panels for wide tiles, or for a gate. The last ones have one, so that the threads end together.
    """
    sums = np.empty(2 * _TILE * LANES, np.float32)
    if 0 < len(x) <= _TILE:  # which waits only for memory, and that is quickest in stretches of several panels
        span = min(-(-len(panels) // (4 * threads)), _LONGEST_TURN)
        span += span % 2 if ending[0] == SWIGLU else 0
        first = take_turn(counter) * span
        while first < len(panels):
            own = (first, min(span, len(panels) - first))
            _block(x, (np.int64(0), len(x)), panels, own, first, bias, ending, sums, out)
            first = take_turn(counter) * span
        return
    rows, blocks = len(x), -(-len(x) // max(_BLOCK_FLOATS // x.shape[1], 8 * _TILE))
    pairs = len(panels) // 2
    if ending[0] != SWIGLU:
        pairs = max(pairs - (blocks == 1), 0) if rows > 3 * _TILE else 0
    turns, turn = len(panels) - pairs, take_turn(counter)
    while turn < blocks * turns:
        following, (block, step) = take_turn(counter), divmod(turn, turns)
        own, after = (step + min(step, pairs), 1 + (step < pairs)), following % turns + min(following % turns, pairs)
        _block(x, (rows * block // blocks, rows * (block + 1) // blocks), panels, own, after, bias, ending, sums, out)
        turn = following


@njit
def _normed(x: Floats, weight: Floats, epsilon: float) -> Any:
    return rms_norm(x, weight, epsilon) if len(weight) else x


@kernel(parallel=True)
def _matmul(
    x: Floats,
    norm: Floats,
    epsilon: float,
    panels: Floats,
    bias: Floats,
    then: int,
    residual: Floats,
    out: Floats,
    threads: int,
) -> None:
    counter, rows = new_counter(), _normed(x, norm, epsilon)
    for _ in prange(threads):
        _take_turns(rows, panels, bias, (then, residual), out, threads, counter)
