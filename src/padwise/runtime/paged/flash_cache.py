"""The cache that torch's `varlen_attn` reads on CUDA, and the self-test of that kernel.

Left to itself, the kernel of torch 2.13 and 2.14 splits the keys of a small batch among the GPU's processors, and then
writes every sequence's result onto the first rows. `num_splits=1` prevents that. torch 2.12
refuses the argument, and does not split.
"""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padwise.errors import ModelError, raise_if_out_of_memory
from padwise.runtime.paged.kv_cache import AttentionOptions, LayerShape, shape_of
from padwise.runtime.paged.sequence import Chunk, Sequence
from padwise.runtime.paged.step import Step
from padwise.runtime.paged.torch_cache import TorchCache, suits_kernel
from padwise.runtime.unpad import varlen

# The self-test's steps, as the queries and the keys of each chunk. The kernel takes 64 queries and up to 256 keys at a
# time, has its own path for single queries, and is likeliest to split where there are two chunks.
_STEPS = (
    ((1, 1100), (1, 600)),
    ((1, 300), (1, 1), (1, 256), (1, 257)),
    ((1, 700),),
    ((5, 600), (1, 520)),
    ((130, 530), (70, 70), (1, 300)),
    ((9, 9), (3, 8)),
)
_WINDOWS = (4, 300)  # inside one block of keys, and across two
_TOLERANCE = 0.05  # of the length of one token's result


class FlashCache(TorchCache):
    """On CUDA in half precision, `varlen_attn` reads the blocks where they lie, in one call for all chunks."""

    block_size = 256  # FlashAttention 2 takes no smaller page

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._proven: dict[tuple[int, LayerShape, bool], dict[str, int]] = {}  # the splitting, for each kind of layer

    @staticmethod
    def fits(device: torch.device, dtype: torch.dtype) -> bool:
        heads = torch.empty(0, 8, dtype=dtype, device=device)
        return varlen.can_run(heads, heads, heads) and "block_table" in inspect.signature(varlen.kernel).parameters

    def begin(self, step: Step) -> None:
        super().begin(step)
        arrays = (step.offsets, np.concatenate([[0], step.ends.cumsum()]), step.ends, step.block_tables)
        cu_queries, cu_keys, lengths, block_tables = (self._tensor(each.astype(np.int32)) for each in arrays)
        self._boundaries = (cu_queries, cu_keys, int(step.sizes.max()), int(step.ends.max()))
        self._paging: dict[str, Any] = {"seqused_k": lengths, "block_table": block_tables}

    def _read(self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        if not suits_kernel(query, keys, values, options):
            return self._read_in_groups(query, keys, values, options)
        kind = (query.shape[1], shape_of(keys, values), bool(options.window))
        if kind not in self._proven:  # which is during the model's self-test, where every layer attends
            self._proven[kind] = self._proven_splitting(*kind)
        return self._read_pages(query, keys, values, options, self._proven[kind])

    def _read_pages(
        self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions, splitting: dict[str, int]
    ) -> Tensor:
        output: Tensor = varlen.kernel(
            query.contiguous(),
            *(each.unflatten(0, (-1, self.block_size)) for each in (keys, values)),
            *self._boundaries,
            scale=options.scale,
            window_size=(options.window - 1, 0),
            enable_gqa=keys.shape[1] != query.shape[1],
            **self._paging,
            **splitting,
        )
        return output

    def _proven_splitting(self, query_heads: int, shape: LayerShape, has_window: bool) -> dict[str, int]:
        """Give the arguments on splitting with which the kernel equals SDPA, for such a layer. Raises if none do."""
        trial, windows, splitting = FlashCache(self.device), _WINDOWS if has_window else (0,), {"num_splits": 1}
        try:
            trial._require_right(query_heads, shape, windows, splitting)
        except (TypeError, RuntimeError) as error:  # it refuses the argument
            raise_if_out_of_memory(error)
            trial._require_right(query_heads, shape, windows, splitting := {})
        return splitting

    def _require_right(
        self, query_heads: int, shape: LayerShape, windows: tuple[int, ...], splitting: dict[str, int]
    ) -> None:
        random = torch.Generator().manual_seed(0)

        def sample(tokens: int, heads: int) -> Tensor:
            return torch.randn(tokens, heads, shape.key_size, generator=random).to(self.device, shape.dtype)

        steps = [_step_of(sizes) for sizes in _STEPS]
        places = (max(int(step.block_tables.max()) for step in steps) + 1) * self.block_size
        keys, values = sample(places, shape.heads), sample(places, shape.heads)
        for step in steps:
            self.begin(step)
            query = sample(len(step.positions), query_heads)
            for window in windows:
                options = AttentionOptions(window, shape.key_size**-0.5)
                found = self._read_pages(query, keys, values, options, splitting).flatten(1).float()
                expected = self._read_in_groups(query, keys, values, options).flatten(1).float()
                if not ((found - expected).norm(dim=1) <= _TOLERANCE * expected.norm(dim=1)).all():
                    raise ModelError(f"it is wrong for sequences of {step.ends.tolist()} tokens")


def _step_of(sizes: tuple[tuple[int, int], ...]) -> Step:
    """Make a step of chunks with these numbers of queries and keys, whose blocks lie out of order."""
    counts = [-(-keys // FlashCache.block_size) for _, keys in sizes]
    blocks, chunks = np.random.default_rng(0).permutation(sum(counts)).tolist(), []
    for (queries, keys), count in zip(sizes, counts, strict=True):
        sequence = Sequence([0] * keys)
        sequence.blocks = [blocks.pop() for _ in range(count)]
        chunks.append(Chunk(sequence, keys - queries, keys))
    return Step(chunks, FlashCache.block_size)
