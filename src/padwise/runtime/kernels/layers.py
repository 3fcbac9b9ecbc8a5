"""Swap a model's layers for quicker ones. A layer is known by what it computes on a sample, never by its model."""

import dis
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from padwise.errors import raise_if_out_of_memory
from padwise.runtime.hooks import users_hooks
from padwise.runtime.kernels.matmul import SWIGLU, PackedWeight
from padwise.runtime.kernels.packing import pack
from padwise.runtime.kernels.pointwise import RmsNorm, gelu
from padwise.runtime.kernels.threads import share_threads
from padwise.runtime.kernels.vectors import LANES, Floats
from padwise.transformers_compat import set_plain_experts

SIZES = (1e-3, 1, 10, 1e3)  # of a sample's values: tiny, ordinary and huge
Replace = Callable[[nn.Module], nn.Module | None]  # gives a quicker module that computes the same, if it knows one


class Kernel(nn.Module):
    """A layer that is a function of each token's vector."""

    def __init__(self, function: Callable[[Floats], Floats]) -> None:
        super().__init__()
        self.function = function
        self.weight = torch.empty(0, dtype=torch.float32)  # models read a layer's dtype and device from this

    def forward(self, x: Tensor) -> Tensor:
        out = self.function(rows_of(x))
        return torch.from_numpy(out.reshape(*x.shape[:-1], out.shape[-1]))


@dataclass(frozen=True)
class GatedMlp:
    gate_and_up: PackedWeight
    down: PackedWeight

    def __call__(self, x: Floats) -> Floats:
        return self.down.times(self.gate_and_up.times(x, SWIGLU))


def rows_of(x: Tensor) -> Floats:
    array: Floats = np.ascontiguousarray(x.numpy())
    return array.reshape(-1, array.shape[-1])


def can_tune(model: PreTrainedModel) -> bool:
    return all(each.device.type == "cpu" and each.dtype == torch.float32 for each in model.parameters())


@torch.inference_mode()
def tune(model: PreTrainedModel, *, whole: Replace | None = None, of_parts: Replace | None = None) -> None:
    """In place, for inference only. `whole` is tried on a module before its parts are swapped, and `of_parts` after."""

    def swap_children(module: nn.Module) -> None:
        kind: type = type(module)
        for name, child in module.named_children():
            if is_plain(child, nn.Linear) and name in _read_directly(kind):
                continue
            quicker = (whole and whole(child)) or _linear(child) or _gated_mlp(child) or norm(child) or _gelu(child)
            if quicker is None:
                swap_children(child)
            setattr(module, name, quicker or (of_parts and of_parts(child)) or child)

    share_threads()
    set_plain_experts(model)
    swap_children(model)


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


def is_plain(module: Any, *kinds: type) -> bool:
    return type(module) in kinds and not has_hooks(module)


def has_hooks(module: nn.Module) -> bool:
    """Of the user's, on it or inside it."""
    return any(map(users_hooks, module.modules()))


def packed(*layers: Any, interleaved: bool = False) -> PackedWeight:
    """The layers' outputs, side by side. `interleaved` takes a vector's worth from each half of them in turn."""
    weights = [(each.weight.T if isinstance(each, Conv1D) else each.weight).detach().numpy() for each in layers]
    biases = [
        np.zeros(len(weight), np.float32) if layer.bias is None else layer.bias.detach().numpy()
        for layer, weight in zip(layers, weights, strict=True)
    ]
    return pack(weights, np.concatenate(biases), interleaved=interleaved)


def _linear(module: Any) -> Kernel | None:
    return Kernel(packed(module).times) if is_plain(module, nn.Linear, Conv1D) else None


def _gated_mlp(module: Any) -> Kernel | None:
    layers = [child for child in module.children() if any(True for _ in child.parameters())]
    if len(layers) not in (2, 3) or not all(is_plain(layer, nn.Linear) for layer in layers):
        return None
    *firsts, last = layers
    is_gated = sum(layer.out_features for layer in firsts) == 2 * last.in_features
    if not is_gated or last.in_features % LANES or len({layer.in_features for layer in firsts}) > 1:
        return None
    return _if_equal(Kernel(GatedMlp(packed(*firsts, interleaved=True), packed(last))), module, firsts[0].in_features)


def norm(module: Any) -> Kernel | None:
    weights, epsilon = list(module.parameters()), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if len(weights) != 1 or weights[0].ndim != 1 or not isinstance(epsilon, float):
        return None
    for weight in (weights[0].detach().numpy(), 1 + weights[0].detach().numpy()):  # Gemma stores it less one
        if kernel := _if_equal(Kernel(RmsNorm(weight, epsilon)), module, len(weight)):
            return kernel
    return None


def _gelu(module: Any) -> Kernel | None:
    def for_any_width(x: Floats) -> Floats:
        out: Floats = torch.nn.functional.gelu(torch.from_numpy(x)).numpy() if x.shape[1] % LANES else gelu(x)
        return out

    is_candidate = "gelu" in type(module).__name__.lower() and not list(module.parameters())
    return _if_equal(Kernel(for_any_width), module, 8 * LANES) if is_candidate else None


def _if_equal(kernel: Kernel, module: Any, width: int) -> Kernel | None:
    takes_no_more = len(inspect.signature(module.forward).parameters) == 1
    return kernel if takes_no_more and computes_the_same(kernel, module, width) else None


def computes_the_same(
    candidate: Callable[..., Any], module: nn.Module, width: int, sizes: Sequence[float] = SIZES, **arguments: Any
) -> bool:
    """On tokens whose values have these sizes. A module that the user has hooked is never the same."""
    random = torch.randn(len(sizes), width, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    sample = (random.new_tensor(sizes)[:, None] * (0.5 + random))[None]
    if has_hooks(module):
        return False
    try:
        found, expected = candidate(sample, **arguments), module(sample, **arguments)
        if isinstance(found, tuple) and isinstance(expected, tuple) and len(found) == len(expected):
            found, expected = found[0], expected[0]
        is_close = (found - expected).norm(dim=-1) <= 1e-5 * expected.norm(dim=-1)
        return found.shape == expected.shape and bool(is_close.all())
    except Exception as error:  # it is some other layer
        raise_if_out_of_memory(error)
        return False
