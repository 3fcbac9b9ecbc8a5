"""A decoder's attention, and its whole layer, as a few kernel calls in place of dozens of torch's.

Either is fused only if it gives what the model's own code gives on a sample. Any other runs that code, on tuned parts.
"""

import inspect
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from padwise.batch_keys import CACHE_ARGUMENTS
from padwise.errors import raise_if_out_of_memory
from padwise.runtime.kernels.layers import SIZES, GatedMlp, Kernel, computes_the_same, is_plain, norm, packed, rows_of
from padwise.runtime.kernels.matmul import SWIGLU
from padwise.runtime.kernels.pointwise import RmsNorm, rms_norm_heads, rotate_heads
from padwise.runtime.kernels.vectors import Floats
from padwise.runtime.paged.attention import Window, attending_in, current_cache
from padwise.runtime.paged.kv_cache import AttentionOptions, LayerShape, shape_of
from padwise.runtime.unpad.mixers import is_attention

Rotation = tuple[Floats, Floats] | None  # RoPE's cosines and sines, with a row for each token

_POSITIONS = ("position_embeddings", "position_ids", "cache_position")
# A module with any other argument may do more than a sample shows, such as keep its keys for a later layer.
_KNOWN_ARGUMENTS = {"hidden_states", "attention_mask", "use_cache", "kwargs", *_POSITIONS, *CACHE_ARGUMENTS}


class _Fused(nn.Module):
    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self._names = list(inspect.signature(original.forward).parameters)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        given = dict(zip(self._names, args, strict=False), **kwargs)
        self.use_window(given["attention_mask"])
        x, rotation = rows_of(given["hidden_states"]), _rotation(given.get("position_embeddings"))
        return torch.from_numpy(self.compute(x, rotation)[None])

    def use_window(self, window: Window) -> None:
        raise NotImplementedError

    def compute(self, x: Floats, rotation: Rotation) -> Floats:
        raise NotImplementedError


class FusedAttention(_Fused):
    """Projections, any norms of the query and key heads, RoPE if it has that, attention, and a last projection."""

    def __init__(self, original: nn.Module, layers: list[nn.Linear], norms: list[Any], probe: "_Probe") -> None:
        super().__init__(original)
        *inputs, output = layers
        self.inputs, self.output, self._norms = packed(*inputs), packed(output), norms
        self.shape, self._options = probe.shape, probe.options
        self._query_heads = output.in_features // self.shape.value_size
        self.rotates = True

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        return self._run(args, kwargs), None

    def use_window(self, window: Window) -> None:
        self._options = replace(self._options, window=window.size)

    def compute(self, x: Floats, rotation: Rotation) -> Floats:
        return self.output.times(self.attend(self.inputs.times(x), rotation))

    def attend(self, rows: Floats, rotation: Rotation) -> Floats:
        heads, size, _, _ = self.shape
        if self._norms:
            rms_norm_heads(rows, 0, self._query_heads, self._norms[0].weight, self._norms[0].epsilon)
            rms_norm_heads(rows, self._query_heads, heads, self._norms[1].weight, self._norms[1].epsilon)
        if self.rotates and rotation is not None:
            cos, sin = rotation
            if cos.shape != sin.shape or len(cos) != len(rows) or cos.shape[1] > size:
                raise ValueError("its rotary embedding has an unknown shape")
            rotate_heads(rows, self._query_heads + heads, size, cos, sin)
        cache: Any = current_cache.get()
        attended: Floats = cache.attend_rows(rows, self.shape, self._options)
        return attended


class FusedLayer(_Fused):
    """Attention and then a gated MLP, each after a norm and added to its input."""

    def __init__(self, original: nn.Module, attention: FusedAttention, norms: list[RmsNorm], mlp: GatedMlp) -> None:
        super().__init__(original)
        self._attend, self._use_window, self._norms = attention.attend, attention.use_window, norms
        self._weights = (attention.inputs, attention.output, mlp.gate_and_up, mlp.down)
        vars(self).update({name: value for name, value in vars(original).items() if isinstance(value, str | int)})

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._run(args, kwargs)

    def use_window(self, window: Window) -> None:
        self._use_window(window)

    def compute(self, x: Floats, rotation: Rotation, kept: list[int] | None = None) -> Floats:
        """Run the layer. Past attention, it computes only the `kept` rows."""
        (inputs, output, gate_and_up, down), (first_norm, second_norm) = self._weights, self._norms
        attended = self._attend(inputs.times(x, norm=first_norm), rotation)
        if kept is not None:
            attended, x = attended[kept], x[kept]
        x = output.times(attended, residual=x)
        return down.times(gate_and_up.times(x, SWIGLU, norm=second_norm), residual=x)


class _Probe:
    """A stand-in for the cache. In place of attention it gives a mixture in which any fault of an input shows."""

    shape: LayerShape
    options: AttentionOptions

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        self.shape, self.options = shape_of(key, value), options
        return (query + (0.7 * key + 0.4 * value).repeat_interleave(query.shape[1] // key.shape[1], 1)) * options.window

    def attend_rows(self, rows: Floats, shape: LayerShape, options: AttentionOptions) -> Floats:
        heads = torch.from_numpy(rows).unflatten(1, (-1, shape.key_size))
        query, key, value = heads.tensor_split([-2 * shape.heads, -shape.heads], 1)
        return np.ascontiguousarray(self.attend(query, key, value, options).flatten(1).numpy())


def fuse_attention(module: Any) -> FusedAttention | None:
    if not is_attention(type(module)) or not _has_known_arguments(module):
        return None
    parts = [child for child in module.children() if any(True for _ in child.parameters())]
    layers = [each for each in parts if is_plain(each, nn.Linear)]
    norms = [kernel.function for each in parts if (kernel := norm(each))]
    if len(layers) not in (2, 4) or len(norms) not in (0, 2) or len(layers) + len(norms) != len(parts):
        return None
    # With one layer for queries, keys and values, that is the wider of two.
    layers = sorted(layers, key=lambda each: -each.out_features) if len(layers) == 2 else layers
    width = layers[0].in_features
    with attending_in(probe := _Probe()):
        try:
            arguments = _sample_arguments(module.head_dim)
            module(torch.zeros(1, len(SIZES), width, dtype=torch.float32), **arguments)
            _, size, value_size, _ = probe.shape
        except Exception as error:  # it is some other attention
            raise_if_out_of_memory(error)
            return None
        is_regular = size == value_size and all(len(vars(each)["weight"]) == size for each in norms)
        if not is_regular or any(each.in_features != width for each in layers[:-1]):
            return None
        fused = FusedAttention(module, layers, norms, probe)
        for fused.rotates in (True, False):
            if computes_the_same(fused, module, width, **arguments):
                return fused
    return None


def fuse_layer(module: nn.Module) -> FusedLayer | None:
    """Fuse a layer whose parts are tuned. Returns None if the result would differ."""
    parts = [child for child in module.children() if not isinstance(child, nn.Dropout)]
    functions = [each.function for each in parts if isinstance(each, Kernel)]
    attentions = [each for each in parts if isinstance(each, FusedAttention)]
    norms = [each for each in functions if isinstance(each, RmsNorm)]
    mlps = [each for each in functions if isinstance(each, GatedMlp)]
    if (len(parts), len(attentions), len(norms), len(mlps)) != (4, 1, 2, 1) or not _has_known_arguments(module):
        return None
    fused = FusedLayer(module, attentions[0], norms, mlps[0])
    arguments = _sample_arguments(attentions[0].shape.key_size)
    with attending_in(_Probe()):
        return fused if computes_the_same(fused, module, len(norms[0].weight), **arguments) else None


def _rotation(embeddings: tuple[Tensor, Tensor] | None) -> Rotation:
    return None if embeddings is None else (rows_of(embeddings[0]), rows_of(embeddings[1]))


def _has_known_arguments(module: nn.Module) -> bool:
    return inspect.signature(module.forward).parameters.keys() <= _KNOWN_ARGUMENTS


def _sample_arguments(head_size: int) -> dict[str, Any]:
    """Make a layer's arguments. The positions are far out, since some models scale their queries only there."""
    cos, sin = torch.rand(2, 1, len(SIZES), head_size, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    positions = 10**7 + torch.arange(len(SIZES))[None]
    return {"position_embeddings": (cos, sin), "attention_mask": Window(3), "position_ids": positions}
