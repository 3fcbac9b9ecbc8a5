"""The cache that padwise's CPU kernel reads."""

import numpy as np
import torch
from torch import Tensor

from padwise.runtime.kernels.paged_attention import attend_paged
from padwise.runtime.kernels.vectors import LANES, Floats
from padwise.runtime.paged.kv_cache import AttentionOptions, KVCache, LayerShape

_NO_SINKS = np.zeros(0, np.float32)


class KernelCache(KVCache[tuple[Floats, Floats]]):
    """Keys are [blocks, heads, head size, block size], and values [blocks, heads, block size, head size]."""

    block_size = LANES  # so that the kernel scores a block with one vector

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        rows = np.concatenate([each.numpy().reshape(len(each), -1) for each in (query, key, value)], axis=1)
        shape = LayerShape(key.shape[1], key.shape[2], value.shape[2], torch.float32)
        return torch.from_numpy(self.attend_rows(rows, shape, options).reshape(len(rows), query.shape[1], -1))

    def attend_rows(self, rows: Floats, shape: LayerShape, options: AttentionOptions) -> Floats:
        """Attend over rows that each hold a token's queries, keys and values, side by side."""
        step, sinks = self.step, _NO_SINKS if options.sinks is None else options.sinks.detach().numpy()
        keys, values = self.next_layer(shape)
        where = (step.places, step.copies, step.block_tables, step.offsets, step.starts)
        settings = (options.window, options.scale, options.softcap, sinks)
        return attend_paged(rows, keys, values, shape.value_size, where, settings)

    def _new_layer(self, shape: LayerShape) -> tuple[Floats, Floats]:
        keys = self._zeros((shape.heads, shape.key_size, LANES), torch.float32)
        values = self._zeros((shape.heads, LANES, shape.value_size + -shape.value_size % LANES), torch.float32)
        return keys.numpy(), values.numpy()
