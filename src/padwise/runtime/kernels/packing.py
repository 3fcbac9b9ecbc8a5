"""Lay weights out in the order in which `PackedWeight` reads them, in about the time that copying them takes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padwise.runtime.kernels.matmul import PackedWeight
from padwise.runtime.kernels.panel_pool import empty_panels
from padwise.runtime.kernels.vectors import LANES, WIDENS_FLOAT16, Floats

_PIECE_FLOATS = 2**17  # at a time, so that what is made of them on the way stays in the second-level cache


def pack(weights: Sequence[Floats], bias: Floats | None = None, *, interleaved: bool = False) -> PackedWeight:
    """Pack matrices of [outputs, inputs] as one layer, with their outputs side by side.

    `interleaved` takes a panel from each half of the outputs in turn. A half must be a whole number of panels.
    """
    outputs, inputs = sum(map(len, weights)), weights[0].shape[1]
    count = -(-outputs // LANES)
    # For each panel's worth of outputs, where it goes.
    places = np.arange(count).reshape(-1, 2).T.ravel() if interleaved else np.arange(count)
    pieces = list(_pieces(weights, count // 2 if interleaved else count))
    dtype = _narrowest(pieces)
    panels = empty_panels((count, inputs, LANES // 2 if dtype is np.uint32 else LANES), dtype)
    done = 0
    for piece in pieces:
        panels[places[done] :: 1 + interleaved][: len(piece)] = _narrowed(piece, dtype).transpose(0, 2, 1)
        done += len(piece)
    biases = np.zeros((count, LANES), np.float32)
    if bias is not None:
        biases[places] = np.pad(bias, (0, -outputs % LANES)).reshape(count, LANES)
    return PackedWeight(panels, biases.ravel(), outputs)


def _pieces(weights: Sequence[Floats], cut: int) -> Iterator[Floats]:
    """Yield the rows as [panels, LANES, inputs], with zeros after the last. A piece ends after `cut` panels."""
    if any(len(each) % LANES for each in weights[:-1]):
        weights = [np.concatenate(weights)]
    inputs, done = weights[0].shape[1], 0
    most = max(_PIECE_FLOATS // (LANES * inputs or 1), 1)
    for weight in weights:
        rows = weight
        while count := min(len(rows) // LANES, most, cut - done if done < cut else most):
            yield rows[: count * LANES].reshape(count, LANES, inputs)
            rows, done = rows[count * LANES :], done + count
        if len(rows):
            yield np.pad(rows, ((0, LANES - len(rows)), (0, 0)))[None]


def _narrowest(pieces: Sequence[Floats]) -> Any:
    """Choose the fewest bits that hold all the values exactly, as the type by which `load` knows them."""
    used = 0
    for piece in pieces:
        used |= int(np.bitwise_or.reduce(piece.view(np.uint32), axis=None))
        if used & 0x1FFF:
            return np.float32
    if not used & 0xFFFF:
        return np.uint32
    with np.errstate(over="ignore"):
        is_exact = WIDENS_FLOAT16 and all(np.array_equal(each.astype(np.float16), each) for each in pieces)
    return np.uint16 if is_exact else np.float32


def _narrowed(piece: Floats, dtype: Any) -> NDArray[Any]:
    if dtype is np.uint32:  # pairs of bfloat16
        bits = piece.view(np.uint32)
        return bits[:, : LANES // 2] >> 16 | bits[:, LANES // 2 :]
    return piece.astype(np.float16).view(np.uint16) if dtype is np.uint16 else piece
