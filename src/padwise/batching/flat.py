"""Batches in which several sequences share a row: their arrays, and how their boundaries are read back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padwise.batching.lengths import steps_within
from padwise.errors import PadwiseError
from padwise.transformers_compat import attention_name

# What `padwise.unpad` leaves on a model: this attribute on its backbone, and an attention whose name starts so.
UNPADDED = "padwise_ragged"


def is_unpadded(model: Any) -> bool:
    if model is None or not attention_name(model.config).startswith(UNPADDED):
        return False
    return any(UNPADDED in vars(module) for module in model.modules())


def boundary_inputs(lengths: Sequence[int], shape: tuple[int, ...], position_offset: int) -> dict[str, Any]:
    """Positions and boundaries, under transformers' names, for sequences that fill a batch of `shape` end to end."""
    sizes = np.asarray(lengths, np.int64)
    cu_seqlens, longest = np.concatenate([[0], sizes.cumsum()]).astype(np.int32), int(sizes.max())
    return {
        "position_ids": (steps_within(sizes) + position_offset).reshape(shape),
        "cu_seq_lens_q": cu_seqlens,
        "cu_seq_lens_k": cu_seqlens,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def sequence_starts(
    real: NDArray[np.bool_], positions: NDArray[Any] | None = None, cu_seqlens: NDArray[Any] | None = None
) -> NDArray[np.bool_]:
    """Which of the `real` tokens, [rows, width], start a sequence.

    One starts with each row, wherever the position does not rise, and at each of `cu_seqlens` (`cu_seq_lens_q`).
    """
    places = np.flatnonzero(real)
    is_start = np.diff(places // real.shape[1], prepend=-1) > 0
    if positions is not None:
        is_start[1:] |= np.diff(np.broadcast_to(positions, real.shape)[real].astype(np.int64)) < 1
    if cu_seqlens is not None:
        if cu_seqlens.max(initial=0) not in (real.size, places.size):
            raise PadwiseError(
                f"cu_seq_lens_q ends at {cu_seqlens.max(initial=0):,}, and the batch has {real.size:,} tokens. "
                "Give the boundaries of this batch, or leave them out."
            )
        counted = places if cu_seqlens.max(initial=0) == real.size else np.arange(places.size)  # with pads, or without
        is_start |= np.diff(np.searchsorted(np.sort(cu_seqlens.ravel()), counted, side="right"), prepend=-1) > 0
    starts = np.zeros(real.shape, bool)
    starts[real] = is_start
    return starts


def lengths_between(is_start: NDArray[np.bool_]) -> NDArray[np.int64]:
    return np.diff(np.flatnonzero(is_start), append=is_start.size)
