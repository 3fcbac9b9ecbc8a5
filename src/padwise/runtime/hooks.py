"""Tell the hooks that may change a model's results from those that cannot."""

from collections.abc import Callable
from typing import Any

from torch import nn

from padwise.torch_compat import forward_hooks


def users_hooks(module: nn.Module, others: tuple[str, ...] = ()) -> list[Callable[..., Any]]:
    """List a module's forward hooks, but not those of the `others`, which are packages.

    transformers' own only record outputs or ask for gradients, and are always left out.
    """
    packages = ("transformers", *others)
    hooks = (hook for table in forward_hooks(module) for hook in table.values())
    return [hook for hook in hooks if str(getattr(hook, "__module__", "")).partition(".")[0] not in packages]
