"""Tell whether a loaded model has changed, in far less time than it takes to run it.

torch counts the writes to a tensor, but not those through `.data`, which optimizers and PEFT's merge make too. So some
of the values themselves are compared. For speed, this reads the private tables of torch's modules.
"""

import copy
import math
import operator
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from padwise.runtime.hooks import users_hooks

_GLANCE = 4  # values of each tensor
_SMALL_MODEL = 2**24  # bytes, which take about a millisecond to read
_READING_SHARE = 0.02  # of the time, that may go to reading all of a larger model
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # as which NaN equals itself
_CONFIGS = ("config", "generation_config", "processor")  # sentence-transformers keeps its length in the last
_TORCHS_OWN = frozenset(vars(nn.Module()))  # `training` among them, which no engine heeds
# Settings that a trainer or transformers turns on and off, and that change no result.
_SWITCHES = {"use_cache", "gradient_checkpointing", "_require_grads_hooks", "_output_capturing_hooks_installed"}
_LARGEST_WEIGHT = 1e8  # Larger values come of a run that has diverged, or of memory that was never written.


class Snapshot:
    """A model's layers, hooks, configs, settings and weights at one time. It holds no copy of the weights."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        attributes = [(table, name) for table in map(vars, modules) for name in table if name not in _TORCHS_OWN]
        # Configs, and tensors that are neither parameters nor buffers, but not the results that a step left behind.
        held = [(table, name) for table, name in attributes if name in _CONFIGS or _is_leaf(table[name])]
        objects = {id(table[name]): table[name] for table, name in held}.values()
        configs = [vars(each) for each in objects if isinstance(each, PreTrainedConfig | GenerationConfig)]
        tables: list[Any] = [
            table
            for each in modules
            for table in (each._modules, each._parameters, each._buffers, each._forward_hooks, each._forward_pre_hooks)
        ]
        self._tables = [*tables, *configs]
        self._table_sizes = list(map(len, self._tables))
        parts = [(table, name) for table in tables for name in table]
        self._parts = _Entries([*parts, *held, *((vars(each), "forward") for each in modules)])
        self._held_parts = self._parts.read()
        # Such as which of PEFT's adapters are on, their scales, which are merged, and the stop ids.
        attributes += [(table, name) for table in configs for name in table]
        attributes += [
            (vars(each), "model_max_length") for each in objects if isinstance(each, PreTrainedTokenizerBase)
        ]
        settings = [(table, name) for table, name in attributes if _is_plain(table[name])]
        self._settings = _Entries(settings)
        self._held_settings = copy.deepcopy(self._settings.read())
        self._setting_types = list(map(type, self._held_settings))

        # What an update leaves alone. The objects are kept, so that no later one gets their ids.
        self._modules, self._weights = modules, list(model.parameters())
        self._others = [each for each in objects if not _is_leaf(each)]
        self._others += [vars(each).get("forward") for each in modules]
        # `unpad` adds hooks at a model's first call, and an engine's copy has none of them.
        self._others += [hook for each in modules for hook in users_hooks(each, others=("padwise",))]
        adapters = {id(vars(each)) for each in modules if type(each).__module__.startswith("peft.")}
        self._structure = (
            list(map(id, self._others)),
            [(id(each), list(each._modules), *map(id, each._modules.values())) for each in modules],
            _layout(modules),
            {
                (id(table), name): value
                for (table, name), value in zip(settings, self._held_settings, strict=True)
                if name not in _SWITCHES and id(table) not in adapters
            },
        )

        self._tensors = [*self._weights, *model.buffers(), *filter(_is_leaf, objects)]
        self._counted = [each for each in self._tensors if not each.is_inference()]
        self._readable = [each for each in self._tensors if _is_readable(each)]
        self._marks = self._read_marks()
        matrices = [_bits_of(each) for each in self._readable]
        self._is_small = sum(each.nbytes for each in matrices) <= _SMALL_MODEL
        self._glance = _Digest(matrices, _a_few_values)
        self._cover = _Digest(matrices, _one_of_each_row_and_column)
        self._whole = _Digest(matrices, lambda matrix: matrix, lambda matrix: matrix.sum(1, dtype=matrix.dtype))

    def is_current(self, *, thoroughly: bool) -> bool:
        """Say whether the model is as it was.

        Any check sees other layers, settings or tensors, a write that torch counts, and a write to all of a tensor.
        A thorough one also sees a write to a whole row or column. It reads all of a small model, and all of a larger
        one as often as that costs next to nothing.
        """
        if not self._has_same_parts() or self._read_marks() != self._marks:
            return False
        if not thoroughly:
            return self._glance.is_current()
        is_due = self._is_small or self._whole.seconds <= _READING_SHARE * (time.monotonic() - self._whole.last_read)
        return self._cover.is_current() and (not is_due or self._whole.is_current())

    def has_structure_of(self, earlier: "Snapshot") -> bool:
        """Say whether the model differs from its earlier self only as training makes it differ.

        That is in the values of its tensors, in a trainer's switches, and in how PEFT's adapters are set or merged.
        """
        return self._structure == earlier._structure

    def has_usable_weights(self) -> bool:
        """Say whether all the weights are numbers of a sane size. A self-test may fail on others for that alone."""
        weights = (each.data for each in self._weights if _is_readable(each) and each.is_floating_point())
        ranges = (each.aminmax() for each in weights if each.numel() and each.element_size() > 1)
        return all(-_LARGEST_WEIGHT < float(least) <= float(most) < _LARGEST_WEIGHT for least, most in ranges)

    def _has_same_parts(self) -> bool:
        settings = self._settings.read()
        return (
            list(map(len, self._tables)) == self._table_sizes
            and all(map(operator.is_, self._parts.read(), self._held_parts))
            and list(map(type, settings)) == self._setting_types  # first, since a tensor has no plain ==
            and settings == self._held_settings
        )

    def _read_marks(self) -> list[int]:
        """Read addresses and write counts. The digests keep the memory alive, so no later tensor gets an address."""
        return [*map(Tensor.data_ptr, self._readable), *(each._version for each in self._counted)]


class _Entries:
    """Places in dicts, which are read with no loop in Python."""

    def __init__(self, places: Sequence[tuple[dict[Any, Any], Any]]) -> None:
        self._dicts, self._keys = [table for table, _ in places], [key for _, key in places]

    def read(self) -> list[Any]:
        return list(map(dict.get, self._dicts, self._keys))


class _Digest:
    """A `view` of each matrix, as it was. `reduce` makes a vector of a view that is too large to keep."""

    def __init__(
        self,
        matrices: Sequence[Tensor],
        view: Callable[[Tensor], Tensor],
        reduce: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self._reduce, self._views = reduce, defaultdict[Any, list[Tensor]](list)
        for matrix in matrices:
            self._views[matrix.device, matrix.dtype].append(view(matrix))
        self._held = self._read()

    def is_current(self) -> bool:
        return all(map(torch.equal, self._read(), self._held))

    def _read(self) -> list[Tensor]:
        start, reduce = time.monotonic(), self._reduce
        values = [torch.cat(list(map(reduce, views)) if reduce else views).cpu() for views in self._views.values()]
        self.last_read = time.monotonic()
        self.seconds = self.last_read - start
        return values


def _layout(modules: Sequence[nn.Module]) -> list[tuple[Any, ...]]:
    """Describe each parameter without its values. Those that are tied get the same number."""
    numbers: dict[int, int] = {}
    return [
        (name, type(weight), weight.shape, weight.dtype, weight.device, numbers.setdefault(id(weight), len(numbers)))
        for module in modules
        for name, weight in module._parameters.items()
        if weight is not None
    ]


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | set):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str | None)


def _is_leaf(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_leaf


def _is_readable(tensor: Tensor) -> bool:
    """Say whether a tensor's values lie in memory as they are, unlike a sharded, a sparse or an offloaded one's."""
    is_dense = type(tensor.data) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized
    return is_dense and not tensor.is_meta and tensor.element_size() in _BITS and tensor.untyped_storage().nbytes() > 0


def _bits_of(tensor: Tensor) -> Tensor:
    """View a tensor's memory as a matrix of integers."""
    bits = tensor.data.view(_BITS[tensor.element_size()])
    bits = bits[tuple(slice(None if stride else 1) for stride in bits.stride())]  # of an expanded axis, one is enough
    in_memory = bits.permute(sorted(range(bits.ndim), key=bits.stride().__getitem__, reverse=True))
    if not in_memory.is_contiguous():  # a slice of a larger tensor, which is read from its first value to its last
        span = 1 + sum((size - 1) * stride for size, stride in zip(bits.shape, bits.stride(), strict=True))
        return bits.as_strided((1, span), (span, 1))
    return in_memory.flatten(0, -2) if in_memory.ndim > 1 else in_memory.view(1, -1)


def _a_few_values(matrix: Tensor) -> Tensor:
    return _spaced(matrix, matrix.numel() // _GLANCE)


def _one_of_each_row_and_column(matrix: Tensor) -> Tensor:
    return _spaced(matrix, min(matrix.shape))


def _spaced(matrix: Tensor, most: int) -> Tensor:
    """View values that lie at most so far apart, at a distance which brings them to each column in turn."""
    step = next((each for each in range(most, 1, -1) if math.gcd(each, matrix.shape[1]) == 1), 1)
    return matrix.view(-1)[::step]
