"""The paged cache of keys and values, and attention that reads each sequence's own blocks only."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from padwise.batching.lengths import steps_within
from padwise.errors import ModelError
from padwise.runtime.generation.scheduler import Chunk
from padwise.runtime.kernels.matmul import aligned_zeros
from padwise.runtime.kernels.paged_attention import attend_paged
from padwise.runtime.kernels.vectors import LANES

NAME = "padwise_paged"
BLOCK_SIZE = LANES  # so that the kernel scores a block with one vector


class KVCache:
    """Each layer's keys, [blocks, heads, head size, block size], and values, [blocks, heads, block size, head size].

    A layer's memory is made when it first attends, which is how its shape is learned. On a CPU, it is only taken from
    the system as blocks are written.
    """

    def __init__(self, blocks: int, *, use_kernel: bool) -> None:
        self.num_blocks, self.use_kernel = blocks, use_kernel
        self._layers: dict[Any, tuple[Tensor, Tensor]] = {}

    @property
    def bytes_per_block(self) -> int:
        return sum(each.nbytes for layer in self._layers.values() for each in layer) // self.num_blocks

    def of_layer(self, module: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if module not in self._layers:
            heads, width = key.shape[1], value.shape[-1] + (-value.shape[-1] % LANES if self.use_kernel else 0)
            keys = _zeros((self.num_blocks, heads, key.shape[-1], BLOCK_SIZE), key)
            self._layers[module] = keys, _zeros((self.num_blocks, heads, BLOCK_SIZE, width), key)
        return self._layers[module]


def _zeros(shape: tuple[int, ...], like: Tensor) -> Tensor:
    if like.device.type != "cpu":
        return like.new_zeros(shape)
    return torch.from_numpy(aligned_zeros((*shape[:-1], shape[-1] * like.element_size()), np.uint8)).view(like.dtype)


@dataclass
class StepMetadata:
    """Where a step's tokens stand in their sequences and in the cache. Built once, for all layers."""

    cache: KVCache
    sizes: NDArray[np.int64]  # each chunk's tokens
    block_tables: NDArray[np.int64]  # each chunk's blocks
    chunk_of: NDArray[np.int64]  # for each token
    positions: NDArray[np.int64]
    device: torch.device
    applies_softcap: bool  # as the model's own attention does

    @staticmethod
    def of(chunks: Sequence[Chunk], cache: KVCache, device: torch.device, applies_softcap: bool) -> "StepMetadata":
        starts, ends = np.array([(chunk.start, chunk.end) for chunk in chunks], np.int64).T
        block_tables = np.zeros((len(chunks), max(len(chunk.sequence.blocks) for chunk in chunks)), np.int64)
        for block_table, chunk in zip(block_tables, chunks, strict=True):
            block_table[: len(chunk.sequence.blocks)] = chunk.sequence.blocks
        chunk_of = np.repeat(np.arange(len(chunks)), ends - starts)
        positions = starts[chunk_of] + steps_within(ends - starts)
        return StepMetadata(cache, ends - starts, block_tables, chunk_of, positions, device, applies_softcap)

    @cached_property
    def slots(self) -> tuple[Tensor, Tensor]:
        """Each token's block, and its place in it."""
        index, place = np.divmod(self.positions, BLOCK_SIZE)
        return self._tensor(self.block_tables[self.chunk_of, index]), self._tensor(place)

    @cached_property
    def groups(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """The tokens, positions and blocks of chunks that have as many of each, and so can share a call."""
        ends, alike = self.sizes.cumsum(), defaultdict(list)
        for chunk, end in enumerate(ends):
            alike[self.sizes[chunk], self.positions[end - 1] // BLOCK_SIZE + 1].append(chunk)
        groups = []
        for (size, blocks), chunks in alike.items():
            tokens = ends[chunks, None] + np.arange(-size, 0)
            groups.append(
                (
                    self._tensor(tokens),
                    self._tensor(self.positions[tokens]),
                    self._tensor(self.block_tables[chunks, :blocks]),
                )
            )
        return groups

    def _tensor(self, array: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(array).to(self.device)


@dataclass(frozen=True)
class _Window:
    """Stands in for a causal mask."""

    size: int  # how many tokens a query sees, itself included; 0 for all


def _mask(mask_function: Any, local_size: int | None = None, allow_is_causal_skip: bool = False, **_: Any) -> Any:
    if not allow_is_causal_skip:
        raise ModelError("its attention is not simply causal")
    if local_size:
        zero, keys = torch.tensor(0), torch.tensor([0, 1, local_size])
        if mask_function(zero, zero, keys[-1], keys).tolist() != [False, True, True]:
            return None  # which is an error only if some layer uses it
    return _Window(local_size or 0)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    padwise_step: StepMetadata,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _Window) or options.get("position_bias") is not None:
        raise ModelError("its attention is neither causal nor a sliding window")
    step, window, scale = padwise_step, attention_mask.size, scaling or query.shape[-1] ** -0.5
    softcap = softcap if step.applies_softcap else None
    layer = step.cache.of_layer(module, key, value)
    if step.cache.use_kernel:
        where = (step.block_tables, step.chunk_of, step.positions)
        return attend_paged(query, key, value, layer, where, window, scale, softcap or 0.0, s_aux), None

    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))  # [tokens, heads, head size]
    (keys, values), (blocks, places) = layer, step.slots
    keys[blocks, :, :, places], values[blocks, :, places] = key, value.to(values.dtype)
    output = query.new_empty(*query.shape[:2], value.shape[-1])
    for tokens, positions, block_tables in step.groups:
        own_keys = keys[block_tables].permute(0, 2, 1, 4, 3).flatten(2, 3)  # [chunks, heads, keys, head size]
        own_values = values[block_tables].transpose(1, 2).flatten(2, 3)
        distance = positions[:, None, :, None] - torch.arange(own_keys.shape[2], device=query.device)
        visible = (distance >= 0) & (distance < window) if window else distance >= 0
        # The end of a last block holds what an earlier sequence left there, and 0 times NaN is NaN.
        stale = distance[:, :, -1, :, None] < 0
        own = (own_keys.masked_fill_(stale, 0), own_values.masked_fill_(stale, 0))
        output[tokens] = _dense(query[tokens].transpose(1, 2), *own, visible, scale, softcap, s_aux).transpose(1, 2)
    return output[None], None


def _dense(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    if softcap is None and sinks is None:
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(query, key, value, visible, scale=scale, enable_gqa=True)
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
    scores = (query @ key.mT).float() * scale
    scores = (torch.tanh(scores / softcap) * softcap if softcap else scores).masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    return (scores - (total if sinks is None else total.logaddexp(sinks.float()[:, None, None]))).exp().to(
        value.dtype
    ) @ value


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
