"""Swap a model's layers for quicker ones. A layer is known by what it computes on a sample, never by its model."""

import dis
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from padwise.runtime.kernels.matmul import PackedWeight
from padwise.runtime.kernels.pointwise import gelu, rms_norm, swiglu
from padwise.runtime.kernels.threads import share_threads
from padwise.runtime.kernels.vectors import LANES
from padwise.transformers_compat import set_plain_experts

Rows = NDArray[np.float32]


class Kernel(nn.Module):
    """A layer that is a function of each token's vector."""

    def __init__(self, function: Callable[[Rows], Rows]) -> None:
        super().__init__()
        self._function = function
        self.weight = torch.empty(0, dtype=torch.float32)  # models read a layer's dtype and device from this

    def forward(self, x: Tensor) -> Tensor:
        rows = np.ascontiguousarray(x.numpy()).reshape(-1, x.shape[-1])
        out = self._function(rows)
        return torch.from_numpy(out.reshape(*x.shape[:-1], out.shape[-1]))


def can_tune(model: PreTrainedModel) -> bool:
    return all(each.device.type == "cpu" and each.dtype == torch.float32 for each in model.parameters())


@torch.inference_mode()
def tune(model: PreTrainedModel) -> None:
    """In place, for inference only."""
    share_threads()
    set_plain_experts(model)
    _tune_children(model)


def _tune_children(module: nn.Module) -> None:
    kind: type = type(module)
    for name, child in module.named_children():
        if _is_plain(child, nn.Linear) and name in _read_directly(kind):
            continue
        if quicker := _linear(child) or _gated_mlp(child) or _norm(child) or _gelu(child):
            setattr(module, name, quicker)
        else:
            _tune_children(child)


@cache
def _read_directly(kind: type) -> set[str]:
    """The layers whose weights a module's own code computes with, as in `self.dt_proj.weight @ x`."""
    members = (each for base in kind.__mro__ for name, each in vars(base).items() if name != "__init__")
    methods = [inspect.unwrap(each) for each in members if inspect.isfunction(each)]
    names = [step.argval for method in methods for step in dis.get_instructions(method)]
    return {
        layer
        for layer, attribute, use in zip(names, names[1:], names[2:], strict=False)
        if attribute == "weight" and isinstance(layer, str) and use not in ("dtype", "device")
    }


def _is_plain(module: Any, *kinds: type) -> bool:
    return type(module) in kinds and not module._forward_hooks and not module._forward_pre_hooks


def _packed(*layers: Any) -> PackedWeight:
    """The layers' outputs, side by side."""
    weights = [(each.weight.T if isinstance(each, Conv1D) else each.weight).detach().numpy() for each in layers]
    biases = [
        np.zeros(len(w), np.float32) if e.bias is None else e.bias.detach().numpy()
        for e, w in zip(layers, weights, strict=True)
    ]
    return PackedWeight.of(np.concatenate(weights), np.concatenate(biases))


def _linear(module: Any) -> Kernel | None:
    return Kernel(_packed(module).times) if _is_plain(module, nn.Linear, Conv1D) else None


def _gated_mlp(module: Any) -> Kernel | None:
    layers = [child for child in module.children() if any(True for _ in child.parameters())]
    if len(layers) not in (2, 3) or not all(_is_plain(layer, nn.Linear) for layer in layers):
        return None
    *firsts, last = layers
    is_gated = sum(layer.out_features for layer in firsts) == 2 * last.in_features
    if not is_gated or last.in_features % LANES or len({layer.in_features for layer in firsts}) > 1:
        return None
    both, down = _packed(*firsts), _packed(last)
    return _if_equal(Kernel(lambda x: down.times(swiglu(both.times(x)))), module, firsts[0].in_features)


def _norm(module: Any) -> Kernel | None:
    weights, epsilon = list(module.parameters()), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if len(weights) != 1 or weights[0].ndim != 1 or not isinstance(epsilon, float):
        return None
    for weight in (weights[0].detach().numpy(), 1 + weights[0].detach().numpy()):  # Gemma stores it less one
        kernel = Kernel(lambda x, weight=weight: rms_norm(x, weight, epsilon))  # type: ignore[misc]
        if _if_equal(kernel, module, len(weight)):
            return kernel
    return None


def _gelu(module: Any) -> Kernel | None:
    def for_any_width(x: Rows) -> Rows:
        out: Rows = torch.nn.functional.gelu(torch.from_numpy(x)).numpy() if x.shape[1] % LANES else gelu(x)
        return out

    is_candidate = "gelu" in type(module).__name__.lower() and not list(module.parameters())
    return _if_equal(Kernel(for_any_width), module, 8 * LANES) if is_candidate else None


def _if_equal(kernel: Kernel, module: Any, width: int) -> Kernel | None:
    """The kernel, if it gives what the layer gives on tiny, ordinary and huge values, and the layer takes no more."""
    sizes = torch.tensor([1e-3, 1, 10, 1e3])[:, None]
    sample = (sizes * (0.5 + torch.randn(4, width, generator=torch.Generator().manual_seed(0))))[None]
    with suppress(Exception):  # it is some other layer
        found, expected = kernel(sample), module(sample)
        is_close = (found - expected).norm(dim=-1) <= 1e-5 * expected.norm(dim=-1)
        if found.shape == expected.shape and is_close.all() and len(inspect.signature(module.forward).parameters) == 1:
            return kernel
    return None
