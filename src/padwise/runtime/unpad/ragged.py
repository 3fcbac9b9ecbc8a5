"""Attention over the sequences of a flat row, in which each sees only itself.

transformers calls a mask function once for each kind of layer, and an attention function in each layer. For a flat row
ours gives a `RaggedMask`, which carries the row to the layers. Any other batch passes straight through.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from padwise.checkpoint.checkpoint import UNPADDED
from padwise.errors import ModelError
from padwise.runtime.unpad import varlen
from padwise.runtime.unpad.current import current
from padwise.runtime.unpad.flat_row import FlatRow

# Our name for each attention that we build on. transformers reads a meaning into names with "sdpa" or "flash" in them.
NAMES = {"sdpa": UNPADDED, "eager": f"{UNPADDED}_eager"}


def underlying_attention(name: str) -> str:
    """Name the attention that one of ours builds on. Any other name stands for itself."""
    return next((own for own, ours in NAMES.items() if ours == name), name)


class RaggedMask:
    """A stand-in for a mask of the whole row, which would grow with the square of its width."""

    def __init__(self, row: FlatRow, build: Callable[..., Tensor | None], arguments: dict[str, Any]) -> None:
        self.row, self.window = row, varlen.window_of(arguments)
        self._build, self._arguments = build, arguments
        self._built: dict[tuple[int, int], Tensor | None] = {}

    def alone(self, queries: int, length: int, device: torch.device) -> Tensor | None:
        """Build the model's own mask for the last `queries` tokens of one sequence, or None if SDPA needs none."""
        if (queries, length) not in self._built:
            sizes = {"batch_size": 1, "q_length": queries, "kv_length": length, "q_offset": length - queries}
            self._built[queries, length] = self._build(**self._arguments | sizes | {"attention_mask": None})
        mask = self._built[queries, length]
        return None if mask is None else mask.to(device)

    def __getitem__(self, index: Any) -> "RaggedMask":
        """Allow a slice that keeps all queries, since some models cut their mask to those that they still need."""
        if any(each not in (slice(None), slice(0, None), ...) for each in index):
            raise ModelError("it cuts its attention mask outside attention")
        return self


def _mask(own: str, **arguments: Any) -> Any:
    build, row = _MASKS[own], current.row
    if row is None or (arguments["batch_size"], arguments["q_length"]) != (1, row.size):  # an image's, say
        return build(**arguments)
    if torch.compiler.is_compiling():  # which allows no side effect inside a checkpoint, where attention may run
        row.was_separated = True
    return RaggedMask(row, build, arguments)


def _attention(
    own: str, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **options: Any
) -> Any:
    attend = (
        _ATTENTIONS[own] if own != "eager" else sys.modules[type(module).forward.__module__].eager_attention_forward
    )
    if not isinstance(attention_mask, RaggedMask):
        return attend(module, query, key, value, attention_mask, *args, **options)
    if options.get("position_bias") is not None or key.shape[2] != query.shape[2]:
        raise ModelError("its attention has a bias over the whole row, or reads keys from outside it")

    row, window = attention_mask.row, attention_mask.window
    if not torch.compiler.is_compiling():
        row.was_separated = True
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))  # [tokens, heads, head size]
    key, value = row.whole_sequences(key), row.whole_sequences(value)
    is_plain = not args and not options.get("dropout") and all(options.get(name) is None for name in _EXTRAS)
    if (
        window == varlen.EVERYTHING
        and is_plain
        and key.shape == query.shape == value.shape
        and "padwise_kernel" in options
    ):
        output = options["padwise_kernel"](query, key, value, row.cu_seqlens[0], options.get("scaling"))
    elif window and is_plain and own == "sdpa":
        output = varlen.attend(query, key, value, row, window, options.get("scaling"))
    else:
        output = _attend_each(partial(attend, module), query, key, value, attention_mask, args, options)
    return output[None], None


@torch.compiler.disable  # or each batch's lengths would make a graph of their own
def _attend_each(
    attend: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: RaggedMask,
    args: tuple[Any, ...],
    options: dict[str, Any],
) -> Tensor:
    """Put each sequence through the model's own attention, with its own mask."""
    outputs = []
    for queries, keys, values in varlen.batches(query, key, value, mask.row.own_lengths, mask.row.lengths):
        own_mask = mask.alone(queries.shape[2], keys.shape[2], query.device)
        outputs.append(attend(queries, keys, values, own_mask, *args, **options)[0].flatten(0, 1))
    return torch.cat(outputs)


_EXTRAS = ("softcap", "s_aux")  # a soft cap and attention sinks, which only the model's own attention has
_ATTENTIONS, _MASKS = AttentionInterface(), AttentionMaskInterface()
for _own, _name in NAMES.items():
    AttentionInterface.register(_name, partial(_attention, _own))
    AttentionMaskInterface.register(_name, partial(_mask, _own))
