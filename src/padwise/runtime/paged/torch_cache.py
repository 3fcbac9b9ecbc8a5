"""The cache for any device and precision. However many sequences decode, a layer makes one attention call for them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from padwise.runtime.paged.kv_cache import AttentionOptions, KVCache, LayerShape, shape_of
from padwise.runtime.paged.step import Step


class _Group(NamedTuple):
    """Chunks of one size."""

    tokens: Tensor  # [chunks * size], in the step's row
    places: Tensor  # [chunks, keys], in the cache
    visible: Tensor  # [chunks, 1, size, keys]


class TorchCache(KVCache[tuple[Tensor, Tensor]]):
    """Keys and values are [blocks * block size, heads, head size]. Each chunk's are gathered for SDPA."""

    block_size = 32

    def begin(self, step: Step) -> None:
        super().begin(step)
        self._places, self._copies = self._tensor(step.places), self._tensor(step.copies).unbind()
        self._groups: dict[int, list[_Group]] = {}  # by window

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        keys, values = self.next_layer(shape_of(key, value))
        for memory, new in ((keys, key), (values, value.to(key.dtype))):
            memory.index_copy_(0, self._places, new)
            if self.step.copies.size:
                memory.index_copy_(0, self._copies[1], memory[self._copies[0]])
        return self._read(query, keys, values, options)

    def _read(self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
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
