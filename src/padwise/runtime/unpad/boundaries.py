"""Read from a model's inputs which slots are pads, and where its sequences start."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padwise.batch_keys import BATCH_LAYOUT, CACHE_ARGUMENTS
from padwise.records.unpacking import lengths_between, sequence_starts

BOUNDARY_INPUTS = ("position_ids", "seq_idx", *BATCH_LAYOUT)


@dataclass(frozen=True)
class Boundaries:
    """Each array is [rows, width]."""

    real: NDArray[np.bool_]
    starts: NDArray[np.bool_]
    positions: NDArray[np.int64] | None  # as the caller gave them

    @property
    def is_packed(self) -> bool:
        return bool(self.starts.sum(1).max(initial=0) > 1)

    @property
    def lengths(self) -> NDArray[np.int64]:
        return lengths_between(self.starts[self.real])


def read_boundaries(inputs: Mapping[str, Any]) -> Boundaries | None:
    """Return the new tokens' boundaries, or None without rows of tokens or under a mask for each pair of tokens."""
    tokens, mask = tokens_in(inputs), inputs.get("attention_mask")
    if tokens is None:
        return None
    if mask is not None:
        if not is_padding_mask(mask):
            return None
        mask = mask[:, -tokens.shape[1] :] if has_cache(inputs) else mask
        if mask.shape != tokens.shape[:2]:
            return None
    numbers, positions = on_host(mask), on_host(_text_positions(inputs.get("position_ids")))
    if positions is not None and positions.shape[-1] != tokens.shape[1]:  # they also count tokens that the model adds
        positions = None
    real = np.ones(tokens.shape[:2], bool) if numbers is None else numbers != 0
    cu_seqlens, seq_idx = on_host(inputs.get("cu_seq_lens_q")), on_host(inputs.get("seq_idx"))
    return Boundaries(real, sequence_starts(real, positions, cu_seqlens, [numbers, seq_idx]), positions)


def tokens_in(inputs: Mapping[str, Any]) -> Tensor | None:
    """Return the ids or the embeddings, if they are rows of tokens."""
    tokens = inputs.get("input_ids") if has(inputs, "input_ids") else inputs.get("inputs_embeds")
    return tokens if isinstance(tokens, Tensor) and tokens.ndim == 2 + tokens.is_floating_point() else None


def is_padding_mask(mask: object) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == 2


def has(inputs: Mapping[str, Any], name: str) -> bool:
    return inputs.get(name) is not None


def has_cache(inputs: Mapping[str, Any]) -> bool:
    return any(has(inputs, name) for name in CACHE_ARGUMENTS)


@overload
def on_host(tensor: Tensor) -> NDArray[np.int64]: ...
@overload
def on_host(tensor: None) -> None: ...
def on_host(tensor: Tensor | None) -> NDArray[np.int64] | None:
    return None if tensor is None else tensor.long().cpu().numpy()


def _text_positions(positions: Tensor | None) -> Tensor | None:
    """Reduce multimodal RoPE's time, height and width, which the text's own positions may precede, to one row."""
    if positions is None or positions.ndim != 3:
        return positions
    if len(positions) == 4:
        return positions[0]
    # These fall within an image too, but are all 0 only where a sequence starts.
    return torch.arange(1, positions.shape[-1] + 1, device=positions.device) * (positions != 0).any(0)
