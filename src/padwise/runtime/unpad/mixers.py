"""Mixers: modules that see across tokens outside transformers' attention interface. Each runs once for each sequence.

They are recurrences, convolutions, indexers that choose an attention's keys, and attention that counts its columns.
Telling them the boundaries would not do, since most of their implementations ignore those. One that keeps a state in
the cache computes a shared prefix once: see `forks`, and where that fails its test, `projections`.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker
from transformers import GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel

from padwise.batch_keys import CACHE_ARGUMENTS
from padwise.checkpoint.architecture import rope_limit
from padwise.errors import ModelError, PadwiseError
from padwise.runtime.devices import without_cudnn_attention
from padwise.runtime.unpad.current import current, running
from padwise.runtime.unpad.flat_row import FlatRow
from padwise.runtime.unpad.forks import Forks
from padwise.runtime.unpad.projections import SharedProjections
from padwise.runtime.unpad.ragged import NO_INTERFACE, RaggedMask

_MEMORY_ARGUMENTS = ("key_value_states", "encoder_hidden_states")  # by which a cross-attention gets the encoder's
_COLUMN_OPERATIONS = {"arange", "cumsum", "topk"}


def find_mixers(text_model: nn.Module, *, generously: bool = False) -> list[nn.Module]:
    """Find the innermost modules that keep a state or convolve. One inside an attention makes that the mixer.

    `generously` adds every attention, and any whole layer that takes a cache for no part of it.
    """

    attentions = set(filter(is_attention, set(map(type, text_model.modules()))))

    def search(module: nn.Module) -> Iterator[nn.Module]:
        inner = [mixer for child in module.children() for mixer in search(child)]
        may_keep_state = _takes_cache(module) and (generously or not isinstance(module, GradientCheckpointingLayer))
        if type(module) in attentions:
            counts_columns = _COLUMN_OPERATIONS & _names_in(type(module).forward)
            is_mixer = bool(generously or inner or counts_columns or _convolves(module))
        elif any(type(each) in attentions for each in module.modules()):
            is_mixer = False
        else:
            is_mixer = _convolves(module) or _rescales_positions(module) or (may_keep_state and not inner)
        yield from [module] if is_mixer else inner

    return list(dict.fromkeys(mixer for child in text_model.children() for mixer in search(child)))


def find_stateful_mixers(text_model: nn.Module) -> list[nn.Module]:
    """Find the mixers that are no attention, and that keep all they need of earlier tokens in a cache."""
    return [each for each in find_mixers(text_model) if _is_stateful(each)]


def _is_stateful(mixer: nn.Module) -> bool:
    return _takes_cache(mixer) and not is_attention(type(mixer))


def shares_of_blocks(text_model: nn.Module, mixers: Sequence[nn.Module]) -> dict[nn.Module, float]:
    """Return the share of the layers' blocks, such as an attention or an MLP, that each mixer stands for."""
    layers = [each for each in text_model.modules() if isinstance(each, GradientCheckpointingLayer)]
    blocks = [each for layer in layers for each in layer.children() if any(w.ndim > 1 for w in each.parameters())]
    mixer_of = {each: mixer for mixer in mixers for each in mixer.modules()}
    shares = dict.fromkeys(mixers, 0.0)
    for block in blocks or [text_model]:
        for mixer in (inside := {mixer_of[each] for each in block.modules() if each in mixer_of}):
            shares[mixer] += 1 / len(inside) / (len(blocks) or 1)
    return shares


def bypasses_interface(text_model: nn.Module) -> bool:
    kinds = set(map(type, text_model.modules()))
    return any("Attention" in kind.__name__ for kind in kinds) and not any(map(is_attention, kinds))


def _names_in(function: Any) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None) if inspect.isfunction(function) else None
    return set(code.co_names) if code else set()


def is_attention(kind: type) -> bool:
    return _calls_interface(kind)


@cache  # This reads the code of every method, and is asked for every module.
def _calls_interface(kind: type) -> bool:
    methods = (method for each in kind.__mro__ for method in vars(each).values())
    return not issubclass(kind, PreTrainedModel) and any(
        "ALL_ATTENTION_FUNCTIONS" in _names_in(each) for each in methods
    )


def _convolves(module: nn.Module) -> bool:
    children = (getattr(child, "base_layer", child) for child in module.children())  # inside any adapter
    return any(isinstance(child, nn.Conv1d) and child.kernel_size != (1,) for child in children)


def _takes_cache(module: nn.Module) -> bool:
    return not inspect.signature(type(module).forward).parameters.keys().isdisjoint(CACHE_ARGUMENTS)


def _rescales_positions(module: nn.Module) -> bool:
    return hasattr(module, "rope_type") and rope_limit(getattr(module, "config", None)) is not None


class _Apart:
    """A mixer's result that has no one shape for all sequences, such as the keys that it chose for a later layer."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts


def each_sequence_forward(mixer: nn.Module, config: PreTrainedConfig) -> Callable[..., Any]:
    """Return a wrapper around the mixer's present `forward`."""
    own = partial(forward_afresh, mixer.forward) if _rescales_positions(mixer) else mixer.forward
    stateful, forks = mixer if _is_stateful(mixer) else None, None
    with suppress(ModelError):  # its state is not in the cache
        forks = Forks(mixer, config) if stateful else None
    return partial(_forward_flat, own, stateful, forks)


def forward_afresh(own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Reset dynamic RoPE and run it. It keeps the scale of the longest sequence so far, until it sees a short one."""

    def at_start(value: Any) -> Any:
        return value[..., :1] * 0 if isinstance(value, Tensor) and not value.is_floating_point() else value

    own(*map(at_start, args), **{name: at_start(value) for name, value in kwargs.items()})
    return own(*args, **kwargs)


@torch.compiler.disable
def _forward_flat(
    own: Callable[..., Any], stateful: nn.Module | None, forks: Forks | None, /, *args: Any, **kwargs: Any
) -> Any:
    if not current.in_backbone and ModuleTracker().is_bw:
        raise PadwiseError(
            "A layer is being recomputed by a kind of checkpointing that loses the boundaries of its sequences. "
            "Use transformers' gradient checkpointing, or torch's checkpoint_wrapper."
        )
    row, tensors = current.row, [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    if row is None or all(row.token_dim(each) is None for each in tensors):  # such as a convolution over audio
        return own(*args, **kwargs)
    row.was_separated = True
    for name in _MEMORY_ARGUMENTS:
        if row.memory and kwargs.get(name) is not None:
            kwargs[name] = _Apart(kwargs[name].split(row.memory.lengths, 1))
    with running(None), without_cudnn_attention():
        result = forks.run(args, kwargs, row, partial(_each_sequence, own, None, ())) if forks else None
        return _each_sequence(own, stateful, args, kwargs, row) if result is None else result


def _each_sequence(
    own: Callable[..., Any], stateful: nn.Module | None, args: tuple[Any, ...], kwargs: dict[str, Any], row: FlatRow
) -> Any:
    device = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)).device
    calls, projections, results = _split((args, kwargs), row, device), SharedProjections(), []
    with projections.hooked_into(stateful) if stateful and row.size < sum(row.lengths) else nullcontext():
        for (each_args, each_kwargs), length, own_length in zip(calls, row.lengths, row.own_lengths, strict=True):
            projections.begin(length, own_length)
            results.append(own(*each_args, **each_kwargs))
    return _join(results, row)


def _split(value: Any, row: FlatRow, device: torch.device) -> Sequence[Any]:
    """Split an argument as each sequence would get it alone."""
    if isinstance(value, _Apart):
        return value.parts
    if isinstance(value, RaggedMask):
        return [value.alone(index, length, device) for index, length in enumerate(row.lengths)]
    if type(value) is dict and value:
        return [dict(zip(value, values, strict=True)) for values in _split(tuple(value.values()), row, device)]
    if type(value) in (tuple, list) and value:
        return list(map(type(value), zip(*(_split(each, row, device) for each in value), strict=True)))
    if isinstance(value, Tensor):
        if value.shape == (1, row.size + 1) and not value.is_floating_point():  # the real tokens before each column
            return [value[:, : length + 1] for length in row.lengths]
        if value.ndim == 4 and value.shape[1:] == (1, row.size, row.size) and row.size > 1:
            raise ModelError(NO_INTERFACE)
        if (dim := row.token_dim(value)) is not None:
            return torch.split(row.whole_sequences(value, dim), row.lengths, dim)
    return [value] * len(row.lengths)


def _join(results: Sequence[Any], row: FlatRow) -> Any:
    first = results[0]
    if type(first) is tuple:
        return tuple(_join(each, row) for each in zip(*results, strict=True))
    if all(each is first for each in results) and not isinstance(first, Tensor):
        return first
    if all(
        isinstance(each, Tensor) and each.shape == (1, length, *first.shape[2:])
        for each, length in zip(results, row.lengths, strict=True)
    ):
        return row.join(results)
    return _Apart(results)
