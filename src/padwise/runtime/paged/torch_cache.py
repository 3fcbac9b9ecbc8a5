"""The cache for any device and precision. However many sequences decode, a layer makes one attention call for them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from padwise.runtime.paged.kv_cache import AttentionOptions, KVCache, LayerShape, shape_of
from padwise.runtime.paged.step import Step
from padwise.runtime.unpad import varlen


class _Group(NamedTuple):
    """Chunks of one size."""

    tokens: Tensor  # [chunks * size], in the step's row
    places: Tensor  # [chunks, keys], in the cache
    visible: Tensor  # [chunks, 1, size, keys]


class _FlatKeys(NamedTuple):
    """The keys that each chunk sees, end to end."""

    places: Tensor  # in the cache
    boundaries: tuple[Tensor, Tensor, int, int]  # as `varlen_attn` takes them
    window: varlen.Window


class TorchCache(KVCache[tuple[Tensor, Tensor]]):
    """Keys and values are [blocks * block size, heads, head size].

    Each chunk's are gathered: end to end for `varlen_attn` where that can run, and otherwise in rows for SDPA.
    """

    block_size = 32

    def begin(self, step: Step) -> None:
        super().begin(step)
        self._places, self._copies = self._tensor(step.places), self._tensor(step.copies).unbind()
        self._groups: dict[int, list[_Group]] = {}  # by window
        self._flat_keys: dict[int, _FlatKeys] = {}  # by window

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        keys, values = self.next_layer(shape_of(key, value))
        for memory, new in ((keys, key), (values, value.to(key.dtype))):
            memory.index_copy_(0, self._places, new)
            if self.step.copies.size:
                memory.index_copy_(0, self._copies[1], memory[self._copies[0]])
        return self._read(query, keys, values, options)

    def _read(self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        if not suits_kernel(query, keys, values, options):
            return self._read_in_groups(query, keys, values, options)
        if options.window not in self._flat_keys:
            self._flat_keys[options.window] = self._flatten(options.window)
        places, boundaries, window = self._flat_keys[options.window]
        return varlen.in_one_call(query, keys[places], values[places], boundaries, window, options.scale)

    def _flatten(self, window: int) -> _FlatKeys:
        step = self.step
        firsts = np.maximum(step.starts + 1 - window, 0) if window else np.zeros_like(step.ends)
        counts, most_queries = step.ends - firsts, int(step.sizes.max())
        cu_queries, cu_keys = self._tensor(np.array([step.offsets, [0, *counts.cumsum()]], np.int32))
        # On the device, since there is a place for every key of every sequence.
        blocks, (first, end) = self._tensor(step.block_tables), self._tensor(np.stack([firsts, step.ends]))[..., None]
        places = (blocks[..., None] * self.block_size + torch.arange(self.block_size, device=self.device)).flatten(1)
        columns = torch.arange(places.shape[1], device=self.device)
        # A single query sees all of its keys. Told so, the kernel takes grouped heads together, and splits long keys.
        seen = varlen.EVERYTHING if most_queries == 1 else (window - 1, 0)
        boundaries = (cu_queries, cu_keys, most_queries, int(counts.max()))
        return _FlatKeys(places[(first <= columns) & (columns < end)], boundaries, seen)

    def _read_in_groups(self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        if options.window not in self._groups:
            self._groups[options.window] = [self._group(size, options.window) for size in np.unique(self.step.sizes)]
        groups = self._groups[options.window]
        if len(groups) == 1:
            return _attend_group(query, keys, values, groups[0], options)
        output = query.new_empty(*query.shape[:2], values.shape[2])
        for group in groups:
            output[group.tokens] = _attend_group(query[group.tokens], keys, values, group, options)
        return output

    def _group(self, size: int, window: int) -> _Group:
        step = self.step
        chunks = np.flatnonzero(step.sizes == size)[:, None]
        tokens, ends = step.offsets[chunks] + np.arange(size), step.ends[chunks]
        firsts = np.maximum(step.starts[chunks] + 1 - window, 0) if window else np.zeros_like(ends)
        seen = firsts + np.arange((ends - firsts).max())
        # A short sequence repeats its last key. What lies past that is another's, and 0 times NaN is NaN.
        places = step.places_of(chunks, np.minimum(seen, ends - 1))
        positions, columns = self._tensor(step.positions[tokens])[:, None, :, None], self._tensor(seen)[:, None, None]
        visible = (columns <= positions) & (columns > positions - window) if window else columns <= positions
        return _Group(self._tensor(tokens.ravel()), self._tensor(places), visible)

    def _new_layer(self, shape: LayerShape) -> tuple[Tensor, Tensor]:
        keys, values = (
            self._zeros((self.block_size, shape.heads, size), shape.dtype).flatten(0, 1)
            for size in (shape.key_size, shape.value_size)
        )
        return keys, values

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)


def suits_kernel(query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> bool:
    return not options.softcap and options.sinks is None and varlen.can_run(query, keys, values)


def _attend_group(query: Tensor, keys: Tensor, values: Tensor, group: _Group, options: AttentionOptions) -> Tensor:
    """Attend with heads that share keys folded into the queries, since CUDA has no fast masked kernel for them."""
    (chunks, _, size, _), heads = group.visible.shape, keys.shape[1]
    members = query.shape[1] // heads
    key, value = keys[group.places].transpose(1, 2), values[group.places].transpose(1, 2)
    if size == 1:
        folded, visible = query.view(chunks, heads, members, -1), group.visible
    else:
        folded = query.view(chunks, size, heads, members, -1).permute(0, 2, 3, 1, 4).flatten(2, 3)
        visible = group.visible.repeat(1, 1, members, 1)
    if options.softcap or options.sinks is not None:
        output = _attend_eagerly(folded, key, value, visible, options, size)
    else:
        output = scaled_dot_product_attention(folded, key, value, visible, scale=options.scale)
    if size > 1:
        output = output.unflatten(2, (members, size)).permute(0, 3, 1, 2, 4)
    return output.reshape(len(query), query.shape[1], -1)


def _attend_eagerly(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, options: AttentionOptions, size: int
) -> Tensor:
    scores = (query @ key.mT).float() * options.scale
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores.where(visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if options.sinks is not None:
        total = total.logaddexp(options.sinks.float().repeat_interleave(size).view(query.shape[1], -1, 1))
    return (scores - total).exp().to(value.dtype) @ value
