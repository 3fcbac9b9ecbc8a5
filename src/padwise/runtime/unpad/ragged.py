"""Attention over sequences that share a row: each goes through the model's own attention, with its own mask.

transformers calls a mask function once for each kind of layer, and an attention function in each layer. For a packed
batch ours gives a `RaggedMask`, which carries the boundaries to the layers, under gradient checkpointing too. Any other
batch passes straight through.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from padwise.batching.flat import UNPADDED
from padwise.errors import ModelError
from padwise.runtime.unpad import varlen

# Our name for each attention that we build on. transformers reads a meaning into names with "sdpa" or "flash" in them.
NAMES = {"sdpa": UNPADDED, "eager": f"{UNPADDED}_eager"}


def underlying_attention(name: str) -> str:
    """The attention that one of ours builds on. Any other name stands for itself."""
    return next((own for own, ours in NAMES.items() if ours == name), name)


@dataclass
class Boundaries:
    lengths: list[int]
    real: Tensor | None = None  # the indexes of the real tokens in the flattened batch, if it has pads
    layers_run: int = 0

    @cached_property
    def runs(self) -> list[tuple[int, int]]:
        """(length, count) of neighbours with equal lengths, which can share a call."""
        return [(length, len(list(group))) for length, group in groupby(self.lengths)]

    @cached_property
    def cu_seqlens(self) -> Tensor:
        return torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32)


@dataclass
class RaggedMask:
    """Stands in for a mask of the whole row, which would grow with the square of its width."""

    boundaries: Boundaries
    build: Callable[..., Tensor | None]
    arguments: dict[str, Any]
    _built: dict[tuple[int, torch.device], Tensor | None] = field(default_factory=dict)

    def alone(self, length: int, device: torch.device) -> Tensor | None:
        """The mask that the model builds for one sequence: causal, windowed or chunked, or None if SDPA needs none."""
        if (length, device) not in self._built:
            sizes = {"batch_size": 1, "q_length": length, "kv_length": length, "attention_mask": None}
            mask = self.build(**self.arguments | sizes)
            self._built[length, device] = None if mask is None else mask.to(device)
        return self._built[length, device]


_call = threading.local()


@contextmanager
def separated(boundaries: Boundaries) -> Iterator[None]:
    """Masks that are built in here keep these sequences apart."""
    _call.boundaries = boundaries
    try:
        yield
    finally:
        _call.boundaries = None


def current_boundaries() -> Boundaries | None:
    return getattr(_call, "boundaries", None)


def _mask(own: str, **arguments: Any) -> Any:
    build, boundaries = AttentionMaskInterface()[own], current_boundaries()
    return build(**arguments) if boundaries is None else RaggedMask(boundaries, build, arguments)


def _attention(
    own: str, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **options: Any
) -> Any:
    attend = _ATTENTIONS[own] if own != "eager" else sys.modules[module.forward.__module__].eager_attention_forward
    if not isinstance(attention_mask, RaggedMask):
        return attend(module, query, key, value, attention_mask, *args, **options)
    if options.get("position_bias") is not None or key.shape[2] != query.shape[2]:
        raise ModelError("its attention has a bias over the whole row, or reads keys from outside it")

    boundaries = attention_mask.boundaries
    boundaries.layers_run += 1
    rows, _, width, _ = query.shape
    tensors = [each.transpose(1, 2).flatten(0, 1) for each in (query, key, value)]  # [tokens, heads, head size]
    if boundaries.real is not None:
        tensors = [each[boundaries.real.to(query.device)] for each in tensors]

    longest = max(boundaries.lengths)
    window = None if args else varlen.window_of(attention_mask.arguments, options, longest)
    if window and varlen.can_run(*tensors):
        output = varlen.attend(tensors, boundaries.cu_seqlens, longest, window, options.get("scaling"))
    elif window == (-1, -1) and key.shape[1] == query.shape[1] and (kernel := options.get("padwise_kernel")):
        output = kernel(*tensors, boundaries.cu_seqlens, options.get("scaling"))
    else:
        # One split, since the gradient of each separate slice would be as large as the whole row.
        parts = zip(
            *(each.split([length * count for length, count in boundaries.runs]) for each in tensors), strict=True
        )
        outputs = []
        for (length, count), part in zip(boundaries.runs, parts, strict=True):
            batch = [each.unflatten(0, (count, length)).transpose(1, 2) for each in part]
            mask = attention_mask.alone(length, query.device)
            outputs.append(attend(module, *batch, mask, *args, **options)[0].flatten(0, 1))
        output = torch.cat(outputs)

    if boundaries.real is not None:
        output = output.new_zeros(rows * width, *output.shape[1:]).index_copy(
            0, boundaries.real.to(query.device), output
        )
    return output.unflatten(0, (rows, width)), None


_ATTENTIONS = AttentionInterface()
for _own, _name in NAMES.items():
    AttentionInterface.register(_name, partial(_attention, _own))
    AttentionMaskInterface.register(_name, partial(_mask, _own))
