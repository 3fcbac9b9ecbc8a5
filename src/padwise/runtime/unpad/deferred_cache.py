"""The cache of a padded batch that ran without its pads."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from padwise.batching.alone import Gap
from padwise.errors import PadwiseError

_ASKED_OF_ANY_OUTPUT = ("dtype", "to")  # by code that looks for tensors


class DeferredCache(Cache):  # type: ignore[misc]
    """A cache that runs the padded batch when it is first read. Most models return one unasked, and few are read."""

    def __init__(self, compute: Callable[[], Cache]) -> None:
        self._compute = compute

    def __getattribute__(self, name: str) -> Any:
        is_use = name in ("__reduce_ex__", "__deepcopy__") or not (name.startswith("_") or name in _ASKED_OF_ANY_OUTPUT)
        if not is_use:
            return super().__getattribute__(name)
        cache = self._compute()
        self.__dict__, self.__class__ = vars(cache), type(cache)
        return getattr(self, name)


class Rerun:
    """Runs a batch again on the model's own path, as it was run then, and gives its cache."""

    def __init__(self, forward: Callable[..., Any], inputs: Mapping[str, Any], states: Tensor, name: str) -> None:
        self._forward, self._states, self._name = forward, states.detach(), name
        self._inputs = {key: each.clone() if torch.is_tensor(each) else each for key, each in inputs.items()}
        device = states.device.type
        self._autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        self._has_gradients = torch.is_grad_enabled()

    def __call__(self) -> Cache:
        with torch.set_grad_enabled(self._has_gradients), torch.autocast(*self._autocast):
            output = self._forward(**self._inputs | {"use_cache": True, "return_dict": True})
        mask, (_, dtype, is_autocast) = self._inputs.get("attention_mask"), self._autocast
        real = ... if mask is None else mask.to(self._states.device) != 0
        precision = dtype if is_autocast else self._states.dtype
        if not Gap.between(output[0][real], self._states[real], precision).is_rounding:
            raise PadwiseError(
                "This cache would not match the results that came with it: the model has changed since, or the rows "
                "were packed. Pass use_cache=True, and a row for each sequence, to a call whose cache you will use."
            )
        return output[self._name]
