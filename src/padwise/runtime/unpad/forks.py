"""Run a mixer over a shared prefix once, and over each ending from a copy of the state that the prefix left.

The state passes through transformers' cache, with its gradient. Whether that works depends on the mixer's code and on
the kernels that it chooses, so each mixer is tested on the device and in the mode in which it is first asked to.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig

from padwise.batching.alone import Gap
from padwise.batching.prefixes import prefix_tree
from padwise.batching.segments import LEAST_LEAF, LEAST_STEM, Segment, plan_calls
from padwise.errors import ModelError, suppress_unless_out_of_memory
from padwise.runtime.devices import call_tokens
from padwise.runtime.unpad.flat_row import FlatRow
from padwise.runtime.unpad.mixer_cache import MixerArguments, states_of, with_layer, with_states
from padwise.runtime.unpad.ragged import RaggedMask
from padwise.torch_compat import without_dispatch_modes, write_count

Inputs = dict[str, Any]
EachSequence = Callable[[Inputs, FlatRow], Any]  # runs the mixer on each whole sequence of a row

_STEM, _LEAF = [0] * LEAST_STEM, [1] * LEAST_LEAF
# The test's sequences: a stem that goes on from another, leaves of two stems in one call, and leaves of no stem.
_SAMPLES = (_STEM * 2 + _LEAF, _STEM * 2 + [2] * 5, _STEM + [3] * 4, [4] * 6, [5])
_NEGLIGIBLE = 1e-12  # of the largest gradient. One that has decayed further may round to zero


class Calls:
    """The calls that compute a row, and where their tokens stand in it. Made once, for all layers."""

    def __init__(self, row: FlatRow, call_tokens: int, *, pads: bool) -> None:
        shared = [length - own for length, own in zip(row.lengths, row.own_lengths, strict=True)]
        self.segments = plan_calls(row.lengths, shared, call_tokens, pads=pads)
        self.shapes = [(len(each), each[0].end - each[0].start) for each in self.segments]
        self.stems = {each.stem for call in self.segments for each in call} - {None}
        paths, inputs, outputs, offset = row.paths(), [], np.empty(row.size, np.int64), 0
        for call, (_, width) in zip(self.segments, self.shapes, strict=True):
            for sequence, start, end, _ in call:
                nodes = paths[sequence][start:end]
                inputs += [nodes, nodes[-1:].repeat(width - len(nodes))]
                outputs[nodes], offset = offset + np.arange(len(nodes)), offset + width
        self.tokens = offset
        self.inputs, self.outputs = (row.to_device(each) for each in (np.concatenate(inputs), outputs))

    def split(self, value: Any, row: FlatRow) -> Sequence[Any]:
        """Split an argument into a batch for each call."""
        if type(value) is dict and value:
            return [dict(zip(value, each, strict=True)) for each in self.split(tuple(value.values()), row)]
        if type(value) in (tuple, list) and value:
            return list(map(type(value), zip(*(self.split(each, row) for each in value), strict=True)))
        if not isinstance(value, Tensor) or not (dim := row.token_dim(value)):
            return [value] * len(self.shapes)
        gathered = value.index_select(dim, self.inputs.to(value.device))
        parts = torch.split(gathered.squeeze(dim - 1), [rows * width for rows, width in self.shapes], dim - 1)
        return [torch.unflatten(part, dim - 1, shape) for part, shape in zip(parts, self.shapes, strict=True)]


class Forks:
    def __init__(self, mixer: nn.Module, config: PreTrainedConfig) -> None:
        self._mixer, self._own, self._config = mixer, mixer.forward, config
        self._arguments = MixerArguments(mixer)
        self._blank: DynamicCache | None = None
        self._verdicts: dict[tuple[str, bool], bool] = {}  # for each type of device, in training and not

    def run(self, args: tuple[Any, ...], kwargs: Inputs, row: FlatRow, each_sequence: EachSequence) -> Any:
        """Return the mixer's result, or None if it is better or only right to run each sequence whole."""
        is_cpu, inputs = row.device.type == "cpu", self._arguments.by_name(args, kwargs)
        if is_cpu and row.size == sum(row.lengths):
            return None
        if row.mixer_calls is None:
            row.mixer_calls = Calls(row, call_tokens(row.device), pads=not is_cpu)
        calls = row.mixer_calls
        if not calls.stems and (is_cpu or len(calls.shapes) == len(row.lengths)):
            return None
        if not _is_by_token(inputs, row):
            return None
        if (mode := (row.device.type, self._mixer.training)) not in self._verdicts:
            self._verdicts[mode] = self._is_right(inputs, row, each_sequence)
        if not self._verdicts[mode]:
            return None
        row.mixer_tokens[self._mixer] = calls.tokens
        return self._in_calls(inputs, row, calls)

    def _in_calls(self, inputs: Inputs, row: FlatRow, calls: Calls) -> Any:
        stems: list[Any] = []  # They come first, so a stem's number is that of its call.
        outputs = []
        for number, (segments, given) in enumerate(zip(calls.segments, calls.split(inputs, row), strict=True)):
            if number in calls.stems or segments[0].stem is not None:
                given[self._arguments.cache_name] = cache = self._cache_for(segments, stems)
            result = self._own(**given)
            output, *others = result if isinstance(result, tuple) else (result,)
            if any(each is not None for each in others):
                raise ModelError("it gives more than its states")
            outputs.append(output.flatten(0, 1))
            if number in calls.stems:
                stems.append(cache.layers[self._arguments.layer_index])
        joined = torch.cat(outputs).index_select(0, calls.outputs.to(output.device))[None]
        return (joined, *others) if isinstance(result, tuple) else joined

    def _cache_for(self, segments: Sequence[Segment], stems: Sequence[Any]) -> DynamicCache:
        if self._blank is None:
            self._blank = DynamicCache(config=self._config)
        index, layers = self._arguments.layer_index, [stems[each.stem] for each in segments if each.stem is not None]
        found = list(map(states_of, layers))
        states = {name: torch.cat([each[name] for each in found]) for name in found[0]} if found else {}
        cache = with_layer(self._blank, index, with_states(layers[0] if layers else self._blank.layers[index], states))
        vars(cache)["update_recurrent_state"] = partial(_update_a_copy, cache.layers[index])
        return cache

    def _is_right(self, inputs: Inputs, row: FlatRow, each_sequence: EachSequence) -> bool:
        """Compare the results and their gradients with those of whole sequences, on a small row of random states."""
        with suppress_unless_out_of_memory(), _apart_from_training(self._mixer, row.device.type):
            tokens, lengths = np.concatenate(_SAMPLES)[:, None], list(map(len, _SAMPLES))
            sample = FlatRow(
                np.ones((1, len(tokens)), bool), lengths, prefix_tree(tokens, np.array(lengths)), row.device
            )
            (name, states), *_ = (given := _cut_to(sample.size, inputs, row)).items()
            random, calls = torch.Generator().manual_seed(0), Calls(sample, LEAST_STEM, pads=True)
            given[name] = states = torch.randn(states.shape, generator=random).to(states).requires_grad_()
            # The stems count for nothing, so that they get a gradient only through the states that they leave.
            weights = torch.randn(states.shape, generator=random).to(states.device)
            weights[:, sample.paths()[0][: 2 * LEAST_STEM].tolist()] = 0
            results = (self._in_calls(given, sample, calls), each_sequence(given, sample))
            found, expected = (each[0] if isinstance(each, tuple) else each for each in results)
            ours, theirs = (torch.autograd.grad((each * weights).sum(), states)[0] for each in (found, expected))
            sizes = theirs.float().abs().amax(-1)
            reaches_as_far = ours.any(-1)[sizes > _NEGLIGIBLE * sizes.max()].all() and sizes.max() > 0
            device = states.device.type
            precision = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else expected.dtype
            gaps = (Gap.between(found, expected, precision), Gap.between(ours, theirs, precision))
            return bool(reaches_as_far) and all(each.is_rounding for each in gaps)
        return False


def _update_a_copy(layer: Any, states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
    """Stand in for the cache's method. It writes over the last state, which the backward pass still needs."""
    vars(layer).update(vars(with_states(layer, {name: each.clone() for name, each in states_of(layer).items()})))
    return layer.update_recurrent_state(states, *args, **kwargs)


def _is_by_token(value: Any, row: FlatRow) -> bool:
    """Say whether an argument is a batch of the row's tokens, or else has nothing to do with them."""
    if type(value) in (dict, tuple, list):
        return all(_is_by_token(each, row) for each in (value.values() if type(value) is dict else value))
    if isinstance(value, Tensor):
        is_for_pairs = value.ndim == 4 and value.shape[2:] == (row.size, row.size)
        return not is_for_pairs and row.token_dim(value) != 0 and value.shape != (1, row.size + 1)
    return not isinstance(value, RaggedMask)


def _cut_to(size: int, value: Any, row: FlatRow) -> Any:
    """Give an argument so many tokens in place of the row's."""
    if type(value) is dict:
        return {name: _cut_to(size, each, row) for name, each in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_cut_to(size, each, row) for each in value)
    if isinstance(value, Tensor) and (dim := row.token_dim(value)):
        return value.detach().index_select(dim, torch.arange(size, device=value.device) % row.size)
    return value


@contextmanager
def _apart_from_training(mixer: nn.Module, device: str) -> Iterator[None]:
    """Allow gradients in the middle of a forward pass, and leave no trace in its checkpoints or its random numbers."""
    parts = [each for each in mixer.modules() if each.training and each is not mixer]  # such as an adapter's dropout

    def unchanged(saved: tuple[Tensor, int]) -> Tensor:
        if write_count(saved[0]) != saved[1]:
            raise ModelError("it writes over a tensor that its gradient needs")
        return saved[0]

    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        without_dispatch_modes(),
        torch.autograd.graph.saved_tensors_hooks(lambda each: (each.detach(), write_count(each)), unchanged),
        torch.autocast(
            device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device), cache_enabled=False
        ),
    ):
        for each in parts:
            each.training = False
        try:
            yield
        finally:
            for each in parts:
                each.training = True
