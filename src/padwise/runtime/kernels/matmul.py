"""`x @ weight.T + bias` in float32, on weights that are laid out once in the order in which they are read.

BLAS rearranges the weights on every call, which at a decoding step's few rows takes as long as the arithmetic. Weights
that 16 bits hold exactly, as in most checkpoints, are kept so: the results are the same, from half the memory. Each
output is one chain of additions in the order of the inputs, so its bits depend on no other row and no thread.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import njit, prange
from numpy.typing import NDArray

from padwise.runtime.kernels.activations import gelu, silu
from padwise.runtime.kernels.threads import MOST_THREADS
from padwise.runtime.kernels.vectors import (
    LANES,
    WIDENS_FLOAT16,
    Floats,
    Integers,
    add,
    broadcast,
    inlined,
    kernel,
    load,
    multiply,
    multiply_add,
    new_counter,
    prefetch,
    store,
    take_turn,
)

# What becomes of a sum while it is still at hand. Under SWIGLU, each gate's panel is followed by the one that it gates.
PLAIN, RESIDUAL, GELU, SWIGLU = range(4)

_TILE = 6  # rows whose sums stay in registers
_BLOCK_FLOATS = 2**16  # of x at a time, which stay in the second-level cache
_NOTHING = np.zeros((0, 0), np.float32)


@dataclass(frozen=True)
class PackedWeight:
    panels: NDArray[Any]  # [outputs / LANES, inputs, LANES], or pairs of bfloat16 in the last axis
    bias: Floats
    outputs: int

    @staticmethod
    def of(weight: Floats, bias: Floats | None) -> "PackedWeight":
        outputs, inputs = weight.shape
        spare = -outputs % LANES
        rows = _narrowest((np.pad(weight, ((0, spare), (0, 0))) if spare else weight).reshape(-1, LANES, inputs))
        panels = aligned_zeros((len(rows), inputs, rows.shape[1]), rows.dtype)
        panels[:] = rows.transpose(0, 2, 1)
        return PackedWeight(
            panels, np.pad(np.zeros(outputs, np.float32) if bias is None else bias, (0, spare)), outputs
        )

    def times(self, x: Floats, then: int = PLAIN, residual: Floats | None = None) -> Floats:
        """`x` is [rows, inputs], and contiguous, as is a `residual` to add."""
        if x.shape[1] != self.panels.shape[1]:
            raise ValueError(f"This layer takes {self.panels.shape[1]} inputs, not {x.shape[1]}.")
        is_whole = self.outputs == len(self.bias)
        if residual is not None and (not is_whole or residual.shape != (len(x), self.outputs)):
            return self.times(x) + residual
        out = np.empty((len(x), len(self.bias) // 2 if then == SWIGLU else len(self.bias)), np.float32)
        ending = (then, _NOTHING) if residual is None else (RESIDUAL, residual)
        _matmul(x, self.panels, self.bias, *ending, out, MOST_THREADS)
        return out if is_whole else np.ascontiguousarray(out[:, : self.outputs])


def _narrowest(rows: Floats) -> NDArray[Any]:
    """[panels, LANES, inputs] in the fewest bits that hold them exactly, in a type by which `load` knows those."""
    bits = rows.view(np.uint32)
    used = np.bitwise_or.reduce(bits, axis=None)
    if not used & 0xFFFF:
        return bits[:, : LANES // 2] >> 16 | bits[:, LANES // 2 :]
    if WIDENS_FLOAT16 and not used & 0x1FFF:
        with np.errstate(over="ignore"):
            halves = rows.astype(np.float16)
        if np.array_equal(halves, rows):
            return halves.view(np.uint16)
    return rows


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
    for index, each in enumerate((a, b, c, d, e, f)):
        if index < rows:
            store(sums, index * LANES, each)


@inlined
def _finish(sums: Floats, rows: int, row: int, panel: int, then: int, residual: Floats, out: Floats) -> None:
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
def _panel(
    x: Floats,
    block: tuple[int, int],
    panels: Floats,
    panel: int,
    following: int,
    bias: Floats,
    ending: tuple[int, Floats],
    sums: Floats,
    out: Floats,
) -> None:
    """A block of rows, in tiles of even height, since a low one wastes time. Each fetches a share of `following`."""
    (first, last), (_, inputs, width) = block, panels.shape
    tiles = -((first - last) // _TILE)
    stride = -(-width // tiles)
    for tile in range(tiles):
        row = first + (last - first) * tile // tiles
        rows = first + (last - first) * (tile + 1) // tiles - row
        ahead = (following * inputs * width + tile * inputs * width // tiles, stride)
        if rows == 6:
            _tile(6, x, row, panels, panel, bias, ahead, sums)
        elif rows == 5:
            _tile(5, x, row, panels, panel, bias, ahead, sums)
        elif rows == 4:
            _tile(4, x, row, panels, panel, bias, ahead, sums)
        elif rows == 3:
            _tile(3, x, row, panels, panel, bias, ahead, sums)
        elif rows == 2:
            _tile(2, x, row, panels, panel, bias, ahead, sums)
        else:
            _tile(1, x, row, panels, panel, bias, ahead, sums)
        _finish(sums, rows, row, panel, ending[0], ending[1], out)


@njit(error_model="numpy")
def _take_turns(
    x: Floats, panels: Floats, bias: Floats, ending: tuple[int, Floats], out: Floats, counter: Integers
) -> None:
    """Threads take work as they get to it: with fixed shares, all would wait for a core that is slower or busy."""
    rows, span = len(x), 2 if ending[0] == SWIGLU else 1
    blocks, turns = -(-rows // max(_BLOCK_FLOATS // x.shape[1], 8 * _TILE)), len(panels) // span
    sums, turn = np.empty(_TILE * LANES, np.float32), take_turn(counter)
    while turn < blocks * turns:
        block, first, following = turn // turns, turn % turns * span, take_turn(counter)
        own = (rows * block // blocks, rows * (block + 1) // blocks)
        for panel in range(first, first + span):
            after = panel + 1 if panel + 1 < first + span else following % turns * span
            _panel(x, own, panels, panel, after, bias, ending, sums, out)
        turn = following


@kernel(parallel=True)
def _matmul(x: Floats, panels: Floats, bias: Floats, then: int, residual: Floats, out: Floats, threads: int) -> None:
    counter = new_counter()
    for _ in prange(threads):
        _take_turns(x, panels, bias, (then, residual), out, counter)
