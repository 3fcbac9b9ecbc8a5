"""Attention over the sequences of a flat row, in which each sees only itself.

transformers calls a mask function once for each kind of layer, and an attention function in each layer. For a flat row
ours gives a `RaggedMask`, which carries the row to the layers. Any other batch passes straight through.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from padwise.checkpoint.checkpoint import UNPADDED
from padwise.errors import ModelError
from padwise.runtime.devices import without_cudnn_attention
from padwise.runtime.unpad import varlen
from padwise.runtime.unpad.boundaries import on_host
from padwise.runtime.unpad.current import current
from padwise.runtime.unpad.flat_row import FlatRow
from padwise.transformers_compat import attention_name, plain_attention_name, set_attention

NO_INTERFACE = "its attention does not go through transformers' attention interface"

# Our name for each attention that we build on. transformers reads a meaning into names with "sdpa" or "flash" in them.
NAMES = {"sdpa": UNPADDED, "eager": f"{UNPADDED}_eager"}


_BuildMask = Callable[[int, int, int], Tensor | None]  # from a sequence's number, its queries and its length


def set_ragged_attention(model: PreTrainedModel) -> None:
    """Build our attention on SDPA or the eager one. Any other picks its kernel by the name that we replace."""
    own = underlying_attention(attention_name(model.config.get_text_config()))
    try:
        set_attention(model, NAMES[own if own in NAMES else plain_attention_name(model)])
    except ValueError as error:
        raise ModelError(NO_INTERFACE) from error


def underlying_attention(name: str) -> str:
    """Name the attention that one of ours builds on. Any other name stands for itself."""
    return next((own for own, ours in NAMES.items() if ours == name), name)


class RaggedMask:
    """A stand-in for a mask of the whole row, which would grow with the square of its width."""

    ndim = 4
    is_cross = False

    def __init__(self, row: FlatRow, window: varlen.Window | None, build: _BuildMask, *, by_size: bool = True) -> None:
        """`build` gives one sequence's mask. With `by_size`, that depends on nothing but the sequence's length."""
        self.row, self.window, self._build, self._by_size = row, window, build, by_size
        self._built: dict[tuple[int, int, int], Tensor | None] = {}

    @staticmethod
    def over_memory(row: FlatRow) -> "RaggedMask":
        """Return the mask of a cross-attention, in which each sequence sees all of its own memory."""
        mask = RaggedMask(row, varlen.EVERYTHING, lambda *_: None)
        mask.is_cross = True
        return mask

    @property
    def shape(self) -> tuple[int, ...]:
        return 1, 1, self.row.size, self.row.size

    @property
    def key_count(self) -> int:
        return sum(self.row.lengths) if self.is_cross else self.row.size

    def alone(self, index: int, queries: int, device: torch.device, count: int = 1) -> Tensor | None:
        """Build the model's own mask for the last `queries` tokens of a sequence, or None if SDPA needs none.

        With `count`, it is for that many sequences of equal sizes, from the row's `index` on.
        """
        masks = []
        for sequence in [0] if self._by_size else self.row.sequences[index : index + count]:
            if (key := (sequence, queries, self.row.lengths[index])) not in self._built:
                self._built[key] = self._build(*key)
            if (mask := self._built[key]) is None:
                return None
            masks.append(mask.to(device))
        return masks[0] if len(masks) == 1 else torch.cat(masks)

    def __getitem__(self, index: Any) -> "RaggedMask":
        """Allow a slice that keeps all queries, since some models cut their mask to those that they still need."""
        if any(each not in (slice(None), slice(0, None), ...) for each in index):
            raise ModelError("it cuts its attention mask outside attention")
        return self


class DeferredMask:
    """A mask that a model asked for, from which that of any one sequence can be built."""

    def __init__(self, build: Callable[..., Tensor | None], arguments: dict[str, Any]) -> None:
        self._build, self._arguments, self._window = build, arguments, varlen.window_of(arguments)

    @property
    def is_causal(self) -> bool:
        return self._window is not None and self._window[1] == 0

    def on(self, row: FlatRow) -> RaggedMask:
        by_size = self._window is not None or self._arguments["batch_size"] == 1
        return RaggedMask(row, self._window, self._of_sequence, by_size=by_size)

    def last_keys(self, sequence: int, length: int) -> NDArray[np.int64]:
        """For each token of a sequence, find the last that it attends to."""
        if (mask := self._of_sequence(sequence, length, length)) is None:
            return np.full(length, length - 1)
        attends = (mask if mask.dtype == torch.bool else mask == 0)[0, 0]
        return length - 1 - on_host(attends.flip(-1).byte().argmax(-1))

    def _of_sequence(self, sequence: int, queries: int, length: int) -> Tensor | None:
        sizes = {"batch_size": 1, "q_length": queries, "kv_length": length, "q_offset": length - queries}
        # What is laid over a mask, such as where its images are, is looked up by row.
        moved = {"mask_function": partial(_in_row, self._arguments["mask_function"], sequence)} if sequence else {}
        return self._build(**self._arguments | sizes | moved | {"attention_mask": None})


def _in_row(attends: Callable[..., Any], sequence: int, row: Any, *indexes: Any) -> Any:
    return attends(row + sequence, *indexes)


def _mask(own: str, **arguments: Any) -> Any:
    build, row, rows = _MASKS[own], current.row, current.rows
    if isinstance(arguments.get("attention_mask"), RaggedMask):  # from the backbone around this text model
        return arguments["attention_mask"]
    shape = arguments["batch_size"], arguments["q_length"]
    if shape != (rows.shape if rows else (1, row.size) if row else None):  # an image's, say
        return build(**arguments)
    if row is None:  # It will be known once the images are encoded.
        return DeferredMask(build, arguments)
    if torch.compiler.is_compiling():  # which allows no side effect inside a checkpoint, where attention may run
        row.was_separated = True
    return DeferredMask(build, arguments).on(row)


def _attention(
    own: str, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **options: Any
) -> Any:
    attend = (
        _ATTENTIONS[own] if own != "eager" else sys.modules[type(module).forward.__module__].eager_attention_forward
    )
    if not isinstance(attention_mask, RaggedMask):
        return attend(module, query, key, value, attention_mask, *args, **options)
    row, window, bias = attention_mask.row, attention_mask.window, options.get("position_bias")
    if bias is not None and not bias.ndim:  # A scalar keeps T5 from making a bias, and means that there is none.
        bias = options["position_bias"] = None
    is_bias_of_longest = bias is None or (row.in_rows is not None and bias.shape[-2:] == row.longest)
    if not is_bias_of_longest or key.shape[2] != attention_mask.key_count:
        raise ModelError("its attention has a bias over the whole row, or reads keys from outside it")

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
    outputs, index, bias = [], 0, options.get("position_bias")
    for queries, keys, values in varlen.batches(query, key, value, mask.row.own_lengths, mask.row.lengths):
        own_mask = mask.alone(index, queries.shape[2], query.device, len(queries))
        index += len(queries)
        if bias is not None:
            options = options | {"position_bias": bias[..., : queries.shape[2], : keys.shape[2]]}
        with without_cudnn_attention():
            outputs.append(attend(queries, keys, values, own_mask, *args, **options)[0].flatten(0, 1))
    return torch.cat(outputs)


_EXTRAS = ("softcap", "s_aux", "position_bias")  # a soft cap, sinks and a bias, which only the model's attention has
_ATTENTIONS, _MASKS = AttentionInterface(), AttentionMaskInterface()
for _own, _name in NAMES.items():
    AttentionInterface.register(_name, partial(_attention, _own))
    AttentionMaskInterface.register(_name, partial(_mask, _own))
