"""Give a recurrent or convolutional module a cache of transformers' own kind, with states of our choosing."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from transformers import DynamicCache

from padwise.batch_keys import CACHE_ARGUMENTS
from padwise.errors import ModelError

# Each is [sequences, ...]. Its name is an attribute of a cache's layer, and a key if that is a dict.
States = dict[tuple[str, Any], Tensor]


class MixerArguments:
    """How a mixer is called with a cache, and which of the cache's layers is its own."""

    def __init__(self, mixer: nn.Module) -> None:
        if not isinstance(index := getattr(mixer, "layer_idx", None), int):
            raise ModelError("it keeps a state outside transformers' cache")
        self.layer_index, self._names = index, list(inspect.signature(type(mixer).forward).parameters)[1:]
        self.cache_name = next(name for name in self._names if name in CACHE_ARGUMENTS)

    def by_name(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self._names, args, strict=False), **kwargs)


def states_of(layer: Any) -> States:
    return {
        (name, key): each
        for name, value in vars(layer).items()
        for key, each in (value if isinstance(value, dict) else {None: value}).items()
        if isinstance(each, Tensor) and each.ndim > 1
    }


def with_states(layer: Any, states: States) -> Any:
    """Copy a cache's layer with these states, so that a mixer may change it."""
    twin = copy.copy(layer)
    attributes = vars(twin)
    for name, value in attributes.items():
        if isinstance(value, dict):
            attributes[name] = {key: states.get((name, key), each) for key, each in value.items()}
        elif isinstance(value, Tensor):
            attributes[name] = states[name, None] if (name, None) in states else value.clone()
    return twin


def with_layer(cache: DynamicCache, index: int, layer: Any) -> DynamicCache:
    twin = copy.copy(cache)
    twin.layers = [*cache.layers[:index], layer, *cache.layers[index + 1 :]]
    return twin
