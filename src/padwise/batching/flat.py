"""Batches in which several sequences share a row: their arrays, and whether a model can take them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from padwise.batching.lengths import steps_within
from padwise.checkpoint.checkpoint import UNPADDED

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def is_unpadded(model: "PreTrainedModel | None") -> bool:
    modules = () if model is None else model.modules()
    return any(UNPADDED in vars(module) and vars(module)[UNPADDED].is_intact for module in modules)


def boundary_inputs(lengths: Sequence[int], shape: tuple[int, ...], position_offset: int) -> dict[str, Any]:
    """Build the positions and boundaries of sequences that fill `shape` end to end, under transformers' names."""
    sizes = np.asarray(lengths, np.int64)
    cu_seqlens, longest = np.concatenate([[0], sizes.cumsum()]).astype(np.int32), int(sizes.max())
    return {
        "position_ids": (steps_within(sizes) + position_offset).reshape(shape),
        "cu_seq_lens_q": cu_seqlens,
        "cu_seq_lens_k": cu_seqlens,
        "max_length_q": longest,
        "max_length_k": longest,
    }
