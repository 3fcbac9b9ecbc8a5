"""Run a user's model on a sample, and leave no trace on it. This uses the private tables of torch's modules."""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from padwise.checkpoint.checkpoint import UNPADDED
from padwise.checkpoint.loading import quiet_transformers


def stand_in(module: Any) -> Any:
    """Return the same weights in modules of their own, since a model may change itself when it sees a short input."""
    twin = copy.copy(module)
    twin._modules = {name: child if child is None else stand_in(child) for name, child in module._modules.items()}
    twin._buffers = dict(module._buffers)
    twin._parameters = {
        name: nn.Parameter(weight.data, requires_grad=False) if type(weight) is nn.Parameter else weight
        for name, weight in module._parameters.items()
    }
    if not hasattr(module, "_hf_hook"):  # by which accelerate moves weights and inputs between devices
        for name in ("forward", UNPADDED):  # a wrapper and its state, which would run the original
            vars(twin).pop(name, None)
    return twin


def stand_in_without_hooks(module: Any) -> Any:
    twin = stand_in(module)
    for each in twin.modules():
        each._forward_hooks, each._forward_pre_hooks = OrderedDict(), OrderedDict()
    return twin


@contextmanager
def without_dropout(model: PreTrainedModel) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    try:
        model.eval()
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def keeping_layers(model: PreTrainedModel) -> Iterator[None]:
    """Put back any layers that a call replaces, or leaves a state in.

    On a short input, BigBird gives up its sparse attention for good. RecurrentGemma's next call would read its state.
    """
    before = {module: vars(module) | {"_modules": dict(module._modules)} for module in model.modules()}
    try:
        with quiet_transformers():  # which would say so for each input
            yield
    finally:
        is_replaced = list(model.modules()) != list(before)
        for module, attributes in before.items():
            now = vars(module)
            if is_replaced or any(
                old is None and isinstance(now.get(name), Tensor) for name, old in attributes.items()
            ):
                now.update(attributes)


class CopyingBeforeWrites(TorchFunctionMode):
    """In here, a parameter gets memory of its own before a model writes to it, as RWKV does for inference."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name.endswith("_") and not name.endswith("__") and args and isinstance(args[0], nn.Parameter):
            args[0].data = args[0].data.clone()
        return func(*args, **kwargs or {})
