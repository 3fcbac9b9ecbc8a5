"""The states of a hybrid model's recurrent and convolutional layers: one slot for each running sequence.

Such a layer, a mixer, runs its own code on a cache of transformers' own kind, which is filled from the slots for each
call. The sequences that decode share calls, and each chunk of a prompt has its own. The calls run in the
chunks' order, so a chunk can go on from a state that an earlier one saves in the same step.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig

from padwise.errors import ModelError
from padwise.runtime.paged.kv_cache import lazy_zeros
from padwise.runtime.paged.sequence import SavedState
from padwise.runtime.paged.step import Step
from padwise.runtime.unpad.mixer_cache import MixerArguments, States, states_of, with_layer, with_states

# Of states in one call. A mixer copies them several times, and a larger copy gets fresh pages from the system.
_CPU_CALL_BYTES = 8 * 2**20


class _Call(NamedTuple):
    tokens: Tensor  # [sequences, tokens of each], in the step's row
    slots: Tensor
    is_first: bool  # the sequence has no state yet
    resumed: list[tuple[int, SavedState]]  # the slots that first get a saved state
    saves: SavedState | None


class _Layer(NamedTuple):
    started: Any  # transformers' object, as it is once it has a state
    states: States  # each [slots, ...]


class StateSlots:
    def __init__(self, config: PreTrainedConfig, mixers: Sequence[nn.Module], device: torch.device) -> None:
        """Take over the mixers' `forward`."""
        self.decodes_together = True
        self._untested: set[type] = set()  # kinds of mixer
        self._blank, self._started = DynamicCache(config=config), DynamicCache(config=config)
        self._device, self._num_slots = device, 0
        self._layers: dict[nn.Module, _Layer] = {}
        self._calls: list[_Call] = []
        self._tokens = 0
        self._kinds = set(map(type, mixers))
        for mixer in mixers:
            mixer.forward = partial(self._forward, mixer, mixer.forward, MixerArguments(mixer))

    def allocate(self, slots: int) -> None:
        self._num_slots = slots
        for layer in self._layers.values():
            layer.states.update({name: self._zeros(each) for name, each in layer.states.items()})

    @contextmanager
    def testing_reading(self) -> Iterator[None]:
        """In here, a step raises `ModelError` if a mixer that takes several tokens does not go on from its states."""
        self._untested = set(self._kinds)
        try:
            yield
        finally:
            self._untested = set()

    def begin(self, step: Step) -> None:
        is_decoding = (step.sizes == 1) & (step.starts > 0) & self.decodes_together
        # The shared calls run last, so no other chunk may go on from one of theirs.
        latest = {chunk.sequence: chunk for chunk in step.chunks}
        is_decoding &= [chunk.saves is None and latest[chunk.sequence] is chunk for chunk in step.chunks]
        decoding = np.flatnonzero(is_decoding)
        groups = [
            *np.flatnonzero(~is_decoding)[:, None],
            *np.array_split(decoding, self._decoding_calls(len(decoding))),
        ]
        slots = np.array([chunk.sequence.slot for chunk in step.chunks])
        self._tokens = len(step.positions)
        self._calls = [
            _Call(
                torch.from_numpy(step.offsets[chunks, None] + np.arange(step.sizes[chunks[0]])).to(self._device),
                torch.from_numpy(slots[chunks]).to(self._device),
                step.starts[chunks[0]] == 0,
                [(slots[each], saved) for each in chunks.tolist() if (saved := step.chunks[each].resumes)],
                step.chunks[chunks[0]].saves,
            )
            for chunks in groups
            if len(chunks)
        ]

    def _decoding_calls(self, sequences: int) -> int:
        if self._device.type != "cpu":
            return 1
        size = max(
            (sum(each[0].nbytes for each in layer.states.values()) for layer in self._layers.values()), default=0
        )
        return max(math.ceil(sequences * size / _CPU_CALL_BYTES), 1)

    def _forward(
        self, mixer: Any, own: Callable[..., Any], arguments: MixerArguments, /, *args: Any, **kwargs: Any
    ) -> Any:
        inputs, output = arguments.by_name(args, kwargs), None
        for call in self._calls:
            given = {name: self._part(value, call) for name, value in inputs.items()}
            if type(mixer) in self._untested and not call.is_first and call.tokens.shape[1] > 1:
                self._untested.remove(type(mixer))
                self._require_reading(mixer, call, partial(own, **given), arguments.cache_name)
            result = own(**given | {arguments.cache_name: (cache := self._load(mixer, call))})
            self._save(mixer, call, cache.layers[mixer.layer_idx])
            states = result[0] if isinstance(result, tuple) else result
            if output is None:
                output = states.new_empty(1, self._tokens, *states.shape[2:])
            output[0, call.tokens] = states
        return (output, *[None] * (len(result) - 1)) if isinstance(result, tuple) else output

    def _require_reading(self, mixer: Any, call: _Call, run: Callable[..., Any], cache_name: str) -> None:
        """Raise unless a NaN in any one state reaches the result. A lost state can otherwise pass for rounding."""
        for name in [
            name for name, each in self._layers[mixer].states.items() if each.is_floating_point() and each.numel()
        ]:
            cache = self._load(mixer, call)
            states_of(cache.layers[mixer.layer_idx])[name].fill_(torch.nan)
            result = run(**{cache_name: cache})
            if not (result[0] if isinstance(result, tuple) else result).isnan().any():
                raise ModelError("a layer forgets its state when it takes several tokens")

    def _part(self, value: Any, call: _Call) -> Any:
        """Cut an argument down to a batch of this call's sequences."""
        if isinstance(value, tuple):
            return tuple(self._part(each, call) for each in value)
        return value[0, call.tokens] if isinstance(value, Tensor) and value.shape[:2] == (1, self._tokens) else value

    def _load(self, mixer: Any, call: _Call) -> DynamicCache:
        index = mixer.layer_idx
        if call.is_first:
            return with_layer(self._blank, index, with_states(self._blank.layers[index], {}))
        started, states = self._layers[mixer]
        for slot, saved in call.resumed:
            for name, slots in states.items():
                slots[slot] = saved.of_layer[mixer][name][0]
        own = {name: each.index_select(0, call.slots) for name, each in states.items()}
        return with_layer(self._started, index, with_states(started, own))

    def _save(self, mixer: Any, call: _Call, layer: Any) -> None:
        states = states_of(layer)
        if mixer not in self._layers:
            self._layers[mixer] = _Layer(layer, {name: self._zeros(each) for name, each in states.items()})
            self._started.layers[mixer.layer_idx] = layer
        for name, slots in self._layers[mixer].states.items():
            if states[name].shape[1:] != slots.shape[1:]:
                raise ModelError("a layer outside attention keeps a state that grows")
            slots.index_copy_(0, call.slots, states[name].to(slots.dtype))
        if call.saves:
            call.saves.of_layer[mixer] = {name: each.clone() for name, each in states.items()}

    def _zeros(self, like: Tensor) -> Tensor:
        return lazy_zeros((self._num_slots, *like.shape[1:]), like.dtype, self._device)
