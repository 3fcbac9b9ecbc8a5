"""The private parts of torch's modules and tensors that several packages need. It does not import torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn

Hooks = dict[int, Callable[..., Any]]


def forward_hooks(module: "nn.Module") -> tuple[Hooks, Hooks]:
    """Return the module's own tables of the hooks that run before its `forward`, and after."""
    return module._forward_pre_hooks, module._forward_hooks


def write_count(tensor: "Tensor") -> int:
    """Return how often a tensor was changed in place, other than through its `.data`."""
    return tensor._version


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """Hide operations from whatever records them, as selective checkpointing does to replay them in order."""
    from torch.utils._python_dispatch import _disable_current_modes

    disable: Callable[[], AbstractContextManager[Any]] = _disable_current_modes
    return disable()


def is_replica(module: "nn.Module") -> bool:
    """Say whether DataParallel made this module as a copy for one device."""
    return bool(getattr(module, "_is_replica", False))


def remove_mixed_precision(model: "nn.Module") -> None:
    """Give a model back the `forward` that it had before accelerate wrapped it in autocast."""
    if own := vars(model).pop("_original_forward", None):
        model.forward = own
