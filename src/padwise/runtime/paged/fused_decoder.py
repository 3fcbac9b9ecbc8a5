"""A decoder whose layers are all fused, with none of the model's own code between them.

For one sequence, that code takes a fifth of a step.
"""

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from padwise.runtime.kernels.invariance import batch_invariant
from padwise.runtime.kernels.layers import Kernel, has_hooks, rows_of
from padwise.runtime.kernels.threads import share_threads
from padwise.runtime.kernels.vectors import Floats, Integers
from padwise.runtime.paged.fused import FusedLayer


class _RotaryTable:
    """RoPE's cosines and sines, from the model's own module. It grows, but not past the context, where they change."""

    def __init__(self, module: nn.Module, context: int) -> None:
        self._module, self._context = module, context
        self._cos = self._sin = np.zeros((0, 0), np.float32)

    def at(self, positions: Integers, x: Floats) -> tuple[Floats, Floats]:
        if (needed := int(positions.max()) + 1) > len(self._cos):
            every = torch.arange(max(needed, min(2 * needed, self._context)))[None]
            with batch_invariant():
                self._cos, self._sin = map(rows_of, self._module(torch.from_numpy(x[None]), every))
        return self._cos[positions], self._sin[positions]


class FusedDecoder:
    """A decoder made of fused layers. The model must have run once, to give each layer its window."""

    def __init__(
        self, embeddings: Floats, rotary: _RotaryTable, layers: list[FusedLayer], ending: list[Kernel]
    ) -> None:
        self._embeddings, self._rotary, self._layers = embeddings, rotary, layers
        self._ending = [each.function for each in ending]

    def logits(self, ids: list[int], positions: Integers, kept: list[int]) -> Tensor:
        share_threads()
        x = self._embeddings[ids]
        rotation = self._rotary.at(positions, x)
        for layer in self._layers[:-1]:
            x = layer.compute(x, rotation)
        x = self._layers[-1].compute(x, rotation, kept)
        for function in self._ending:
            x = function(x)
        return torch.from_numpy(x)


def fuse_decoder(model: PreTrainedModel, context: int) -> FusedDecoder | None:
    """Fuse a model whose parts are tuned, if it can be. The caller must compare its bits with the model's."""
    match [*model.children()], [*model.base_model.children()]:
        case [_, Kernel() as head], [nn.Embedding() as embedding, nn.ModuleList() as layers, Kernel() as norm, rotary]:
            fused = [each for each in layers if isinstance(each, FusedLayer)]
            if len(fused) == len(layers) and not has_hooks(model):
                embeddings = rows_of(embedding.weight.detach())
                return FusedDecoder(embeddings, _RotaryTable(rotary, context), fused, [norm, head])
    return None
