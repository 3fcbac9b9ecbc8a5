"""A stack's `forward`, wrapped so that its layers compute no pad.

A stack works out its positions from the columns, each in its own way. So it gets a row for each sequence, and its first
layer takes the flat row from those.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from padwise.batch_keys import TOKEN_TYPES
from padwise.checkpoint.checkpoint import UNPADDED
from padwise.errors import PadwiseError
from padwise.runtime.unpad.boundaries import BOUNDARY_INPUTS, has, is_padding_mask, on_host, read_boundaries, tokens_in
from padwise.runtime.unpad.current import as_asked, carry_into_checkpoints, current, running, tell_head
from padwise.runtime.unpad.flat_row import FlatRow, Selection
from padwise.runtime.unpad.neftune import noise_as_in_the_batch
from padwise.runtime.unpad.outputs import restore
from padwise.runtime.unpad.ragged import RaggedMask
from padwise.runtime.unpad.savings import Savings
from padwise.runtime.unpad.sequence_rows import SequenceRows
from padwise.runtime.unpad.stack import MEMORY, MEMORY_MASK, Stack
from padwise.runtime.unpad.stacks.labels import require_unpacked
from padwise.runtime.unpad.unpadding import Unpadding
from padwise.transformers_compat import is_sharded, relative_bias

_BIAS, _MEMORY_BIAS = "position_bias", "encoder_decoder_position_bias"


@partial(torch.compiler.disable, recursive=False)
def forward_stack(
    unpadding: Unpadding, module: PreTrainedModel, own: Callable[..., Any], inputs: dict[str, Any]
) -> Any:
    current.reached_wrapper = True
    if vars(module).get(UNPADDED) is not unpadding:  # This wrapper was taken off, but another's `forward` holds it.
        return own(**inputs)
    stack = unpadding.stacks[module]
    on_own_path = partial(_on_own_path, stack, own)
    if (plan := _plan(unpadding, stack, inputs)) is None:
        _require_rows_apart(unpadding, stack, inputs)
        return on_own_path(**inputs)
    row, rows, in_rows = plan
    with noise_as_in_the_batch(unpadding.planner.model, rows.shape[1], row.batch_shape[1]):
        if stack.is_flat:
            with running(row, rows):
                output = own(**in_rows)
            output = type(output)(**{name: _flat(each, row.in_rows) for name, each in output.items()})
        else:
            output = _one_by_one(own, in_rows, row, rows)
    row.was_separated |= module.training or not stack.is_flat  # LayerDrop may have skipped every layer.
    return restore(output, row, module, on_own_path, inputs, makes_cache=stack.is_decoder)


@torch.compiler.disable
def _plan(
    unpadding: Unpadding, stack: Stack, inputs: dict[str, Any]
) -> tuple[FlatRow, SequenceRows, dict[str, Any]] | None:
    """Return the call's flat row, its rows, and its inputs in those. Returns None for the model's own path."""
    planner, tokens, memory = unpadding.planner, tokens_in(inputs), inputs.get(MEMORY)
    tell_head(None)
    if tokens is None or not unpadding.is_intact or (stack.is_decoder and stack.is_flat and tokens.shape[1] == 1):
        return None
    require_unpacked(boundaries := read_boundaries(inputs))
    asked = inputs | {"use_cache": as_asked(inputs).get("use_cache")}
    if boundaries is None or not planner.can_drop_pads(asked, boundaries):
        return None
    real, memory_mask = boundaries.real, inputs.get(MEMORY_MASK)
    others = stack.arguments - {MEMORY, MEMORY_MASK, *BOUNDARY_INPUTS}
    arrays = (inputs[name] for name in others if torch.is_tensor(inputs.get(name)) and inputs[name].ndim)
    if any(each.shape[:2] != real.shape for each in arrays) or not (
        memory_mask is None or is_padding_mask(memory_mask)
    ):
        return None
    remembered = np.ones((len(real), 1) if memory is None else memory.shape[:2], bool)
    remembered = remembered if memory_mask is None else on_host(memory_mask) != 0
    lengths = real.sum(1)
    has_work = not (real.all() and remembered.all()) or (not stack.is_flat and len(real) > 1)
    if not has_work or len(remembered) != len(real) or not (lengths.all() and remembered.any(1).all()):
        planner.count(Savings(real.size, int(lengths.sum()), real.size))
        return None

    if not stack.is_flat and is_sharded(planner.model):  # Ranks with more rows would wait for the others for ever.
        raise PadwiseError(f"{type(stack.module).__name__} runs one row at a time, so it cannot be sharded. Use DDP.")
    row, rows = FlatRow(real, lengths.tolist(), None, tokens.device), SequenceRows(real, lengths, tokens.device)
    row.in_rows = row.tokens_among(rows.real)
    planner.count(Savings(real.size, row.size, row.size))
    given = {name: value for name, value in inputs.items() if name in stack.arguments or name not in BOUNDARY_INPUTS}
    in_rows = rows.inputs(given, {*stack.arguments, *TOKEN_TYPES} - {MEMORY, MEMORY_MASK}, planner.pad_id)
    if memory is not None:
        row.memory = row.reading(remembered.sum(1).tolist())
        flat = memory.flatten(0, 1)
        flat = flat if remembered.all() else flat[torch.from_numpy(np.flatnonzero(remembered)).to(flat.device)]
        in_rows[MEMORY] = flat[None]
        in_rows.pop(MEMORY_MASK, None)
    if stack.is_decoder:
        in_rows["use_cache"] = False
        tell_head(row)
    if stack.mixers and torch.is_grad_enabled():
        carry_into_checkpoints(stack.module)
    return row, rows, in_rows | {"return_dict": True}


@torch.compiler.disable
def _require_rows_apart(unpadding: Unpadding, stack: Stack, inputs: Mapping[str, Any]) -> None:
    if stack.has_capacity and unpadding.is_intact and (tokens := tokens_in(inputs)) is not None and len(tokens) > 1:
        raise PadwiseError(
            "This model's experts have a capacity, so the rows of a call with a cache or attention maps may take "
            "each other's places. Give it one row at a time."
        )


@partial(torch.compiler.disable, recursive=False)
def _on_own_path(stack: Stack, own: Callable[..., Any], /, **inputs: Any) -> Any:
    _require_harmless_pads(stack, inputs)
    with running(None):
        return own(**inputs)


@torch.compiler.disable
def _require_harmless_pads(stack: Stack, inputs: Mapping[str, Any]) -> None:
    mask = inputs.get("attention_mask")
    has_positions = "position_ids" in stack.arguments and has(inputs, "position_ids")
    if stack.limits.is_unlimited or mask is None or not is_padding_mask(mask) or has_positions:
        return
    if problem := stack.limits.problem(on_host(mask) != 0):
        raise PadwiseError(
            f"A row of this batch would not get the result that it gets alone: {problem}. A call with a cache or "
            "attention maps has to keep its pads. Give it rows of equal length."
        )


@torch.compiler.disable
def take_flat_row(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """Before a layer, flatten its inputs. Its mask names the row, also when a checkpoint recomputes the layer."""
    mask = next((each for each in (*args, *kwargs.values()) if isinstance(each, RaggedMask)), None)
    if mask is None or (row := mask.row).in_rows is None:
        return None
    names = list(inspect.signature(type(layer).forward).parameters)[1 : len(args) + 1]
    inputs = dict(zip(names, args, strict=True)) | kwargs
    inputs |= {name: _flat(inputs[name], row.in_rows) for name in inputs.keys() - {MEMORY, _BIAS, _MEMORY_BIAS}}
    # Left to itself, T5 would make a bias for each pair of the whole row's tokens.
    states = inputs[names[0] if names else "hidden_states"]
    if inputs.get(_BIAS, False) is None:
        inputs[_BIAS] = relative_bias(layer, row.longest[0], states.device)
    if inputs.get(_MEMORY_BIAS, False) is None and row.memory:
        inputs[_MEMORY_BIAS] = states.new_zeros(())
    if row.memory:
        inputs[MEMORY_MASK] = RaggedMask.over_memory(row.memory)
    return tuple(inputs.pop(name) for name in names), inputs


def _flat(value: Any, tokens: Selection | None) -> Any:
    """Take the flat row's part of a value for each slot of the rows, or for each column."""
    if type(value) in (tuple, list):
        return type(value)(_flat(each, tokens) for each in value)
    if tokens is None or not torch.is_tensor(value):
        return value
    rows, width = tokens.sources.shape
    is_in_rows = value.shape[:2] in ((rows, width), (1, width))
    return tokens.take(value.expand(rows, *value.shape[1:])) if is_in_rows else value


@torch.compiler.disable
def _one_by_one(own: Callable[..., Any], inputs: dict[str, Any], row: FlatRow, rows: SequenceRows) -> Any:
    """Run each sequence alone, and join the outputs as those of the flat row."""
    memories = inputs[MEMORY].split(row.memory.lengths, 1) if row.memory else None
    outputs = []
    for index, length in enumerate(row.lengths):
        is_in_rows = (name for name, each in inputs.items() if torch.is_tensor(each) and each.shape[:2] == rows.shape)
        alone = inputs | {name: inputs[name][index : index + 1, :length] for name in is_in_rows}
        with running(None):
            outputs.append(own(**alone | ({MEMORY: memories[index]} if memories else {})))
    return type(outputs[0])(**{name: _joined([each[name] for each in outputs], row.lengths) for name in outputs[0]})


def _joined(values: Sequence[Any], lengths: Sequence[int]) -> Any:
    if type(values[0]) in (tuple, list):  # LayerDrop may leave some shorter
        return type(values[0])(_joined(each, lengths) for each in zip(*values, strict=False))
    for dim in (1, 0):
        if all(_counts(each, dim, length) for each, length in zip(values, lengths, strict=True)):
            return torch.cat(list(values), dim)
    return None


def _counts(value: object, dim: int, length: int) -> bool:
    return isinstance(value, Tensor) and value.ndim > dim and math.prod(value.shape[: dim + 1]) == length
