"""The states of a hybrid model's recurrent and convolutional layers: one slot for each running sequence.

Such a layer, a mixer, runs its own code on a cache of transformers' own kind, which is filled from the slots for each
call. The sequences that decode share one call, and each chunk of a prompt has its own.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig

from padwise.batch_keys import CACHE_ARGUMENTS
from padwise.errors import ModelError
from padwise.runtime.paged.kv_cache import lazy_zeros
from padwise.runtime.paged.step import Step

_Name = tuple[str, Any]  # an attribute of a cache's layer, and a key if that is a dict


class _Call(NamedTuple):
    tokens: Tensor  # [sequences, tokens of each], in the step's row
    slots: Tensor
    is_first: bool  # the sequence has no state yet


class _Layer(NamedTuple):
    started: Any  # transformers' object, as it is once it has a state
    states: dict[_Name, Tensor]  # each [slots, ...]


class StateSlots:
    def __init__(self, config: PreTrainedConfig, mixers: Sequence[nn.Module], device: torch.device) -> None:
        """Take over the mixers' `forward`."""
        self.decodes_together = True
        self._blank, self._started = DynamicCache(config=config), DynamicCache(config=config)
        self._device, self._num_slots = device, 0
        self._layers: dict[nn.Module, _Layer] = {}
        self._calls: list[_Call] = []
        self._tokens = 0
        for mixer in mixers:
            if not isinstance(getattr(mixer, "layer_idx", None), int):
                raise ModelError("it keeps a state outside transformers' cache")
            names = list(inspect.signature(mixer.forward).parameters)
            cache_name = next(name for name in names if name in CACHE_ARGUMENTS)
            mixer.forward = partial(self._forward, mixer, mixer.forward, names, cache_name)

    def allocate(self, slots: int) -> None:
        self._num_slots = slots
        for layer in self._layers.values():
            layer.states.update({name: self._zeros(each) for name, each in layer.states.items()})

    def begin(self, step: Step) -> None:
        is_decoding = (step.sizes == 1) & (step.starts > 0) & self.decodes_together
        groups = [*np.flatnonzero(~is_decoding)[:, None], np.flatnonzero(is_decoding)]
        slots = np.array([chunk.sequence.slot for chunk in step.chunks])
        self._tokens = len(step.positions)
        self._calls = [
            _Call(
                torch.from_numpy(step.offsets[chunks, None] + np.arange(step.sizes[chunks[0]])).to(self._device),
                torch.from_numpy(slots[chunks]).to(self._device),
                step.starts[chunks[0]] == 0,
            )
            for chunks in groups
            if len(chunks)
        ]

    def _forward(
        self, mixer: Any, own: Callable[..., Any], names: list[str], cache_name: str, /, *args: Any, **kwargs: Any
    ) -> Any:
        inputs, output = dict(zip(names, args, strict=False), **kwargs), None
        for call in self._calls:
            cache = self._load(mixer, call)
            result = own(**{name: self._part(value, call) for name, value in inputs.items()} | {cache_name: cache})
            self._save(mixer, call, cache.layers[mixer.layer_idx])
            states = result[0] if isinstance(result, tuple) else result
            if output is None:
                output = states.new_empty(1, self._tokens, *states.shape[2:])
            output[0, call.tokens] = states
        return (output, *[None] * (len(result) - 1)) if isinstance(result, tuple) else output

    def _part(self, value: Any, call: _Call) -> Any:
        """Cut an argument down to a batch of this call's sequences."""
        if isinstance(value, tuple):
            return tuple(self._part(each, call) for each in value)
        return value[0, call.tokens] if isinstance(value, Tensor) and value.shape[:2] == (1, self._tokens) else value

    def _load(self, mixer: Any, call: _Call) -> DynamicCache:
        cache = copy.copy(self._blank if call.is_first else self._started)
        cache.layers = list(cache.layers)
        if call.is_first:
            cache.layers[mixer.layer_idx] = _with_states(cache.layers[mixer.layer_idx], {})
        else:
            started, states = self._layers[mixer]
            own = {name: each.index_select(0, call.slots) for name, each in states.items()}
            cache.layers[mixer.layer_idx] = _with_states(started, own)
        return cache

    def _save(self, mixer: Any, call: _Call, layer: Any) -> None:
        states = _states_of(layer)
        if mixer not in self._layers:
            self._layers[mixer] = _Layer(layer, {name: self._zeros(each) for name, each in states.items()})
            self._started.layers[mixer.layer_idx] = layer
        for name, slots in self._layers[mixer].states.items():
            if states[name].shape[1:] != slots.shape[1:]:
                raise ModelError("a layer outside attention keeps a state that grows")
            slots.index_copy_(0, call.slots, states[name].to(slots.dtype))

    def _zeros(self, like: Tensor) -> Tensor:
        return lazy_zeros((self._num_slots, *like.shape[1:]), like.dtype, self._device)


def _states_of(layer: Any) -> dict[_Name, Tensor]:
    return {
        (name, key): each
        for name, value in vars(layer).items()
        for key, each in (value if isinstance(value, dict) else {None: value}).items()
        if isinstance(each, Tensor) and each.ndim > 1
    }


def _with_states(layer: Any, states: dict[_Name, Tensor]) -> Any:
    """Copy a cache's layer with these states, so that a mixer may change it."""
    twin = copy.copy(layer)
    attributes = vars(twin)
    for name, value in attributes.items():
        if isinstance(value, dict):
            attributes[name] = {key: states.get((name, key), each) for key, each in value.items()}
        elif isinstance(value, Tensor):
            attributes[name] = states[name, None] if (name, None) in states else value.clone()
    return twin
