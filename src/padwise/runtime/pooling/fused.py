"""A BERT-like layer as seven kernel calls. It is fused only if it gives what the model's own code gives on a sample."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from padwise.runtime.kernels.flat_attention import attend_stacked
from padwise.runtime.kernels.layers import computes_the_same, is_plain, packed, rows_of
from padwise.runtime.kernels.matmul import GELU
from padwise.runtime.kernels.pointwise import layer_norm_in_place
from padwise.runtime.unpad import varlen
from padwise.runtime.unpad.ragged import RaggedMask

_SIZES = (0.01, 0.5, 1, 1, 2)  # with huge values, a softmax would magnify the rounding


class _Forward:
    """Attention and then a GELU MLP, each added to its input and followed by a layer norm."""

    def __init__(self, layers: list[nn.Linear], norms: list[nn.LayerNorm], heads: int) -> None:
        self._inputs, (self._output, self._up, self._down) = packed(*layers[:3]), map(packed, layers[3:])
        self._norms = [(each.weight.detach().numpy(), each.bias.detach().numpy(), each.eps) for each in norms]
        self._heads = heads

    def __call__(self, hidden_states: Tensor, attention_mask: Any = None, *_: Any, **__: Any) -> Tensor:
        x = rows_of(hidden_states)
        if attention_mask is None:
            cu_seqlens = np.arange(0, len(x) + 1, hidden_states.shape[1], dtype=np.int32)
        elif isinstance(attention_mask, RaggedMask) and attention_mask.window == varlen.EVERYTHING:
            cu_seqlens, attention_mask.row.was_separated = attention_mask.row.cu_seqlens[0].numpy(), True
        else:
            raise ValueError("a token does not see its whole sequence")
        attended = attend_stacked(self._inputs.times(x).reshape(len(x), 3, self._heads, -1), cu_seqlens)
        x = self._output.times(attended.reshape(len(x), -1), residual=x)
        layer_norm_in_place(x, *self._norms[0])
        x = self._down.times(self._up.times(x, GELU), residual=x)
        layer_norm_in_place(x, *self._norms[1])
        return torch.from_numpy(x).view(hidden_states.shape)


def fuse_layer(module: nn.Module, heads: int) -> nn.Module | None:
    """Fuse a layer in place, since transformers finds hidden states by its class. Returns None if it cannot."""
    parts: list[Any] = [each for each in module.modules() if any(True for _ in each.parameters(recurse=False))]
    layers = [each for each in parts if is_plain(each, nn.Linear)]
    norms = [each for each in parts if is_plain(each, nn.LayerNorm) and each.bias is not None]
    if (len(parts), len(layers), len(norms)) != (8, 6, 2) or len({each.weight.shape for each in layers[:3]}) > 1:
        return None
    forward = _Forward(layers, norms, heads)
    if not computes_the_same(forward, module, layers[0].in_features, _SIZES):
        return None
    for name, _ in list(module.named_children()):
        delattr(module, name)
    module.forward = forward
    return module
