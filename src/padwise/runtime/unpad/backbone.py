"""A backbone's `forward`, wrapped so that it runs a batch as a flat row and gives its outputs in the batch's shape."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from padwise.batch_keys import CACHE_ARGUMENTS, TOKEN_TYPES
from padwise.checkpoint.checkpoint import UNPADDED
from padwise.errors import ModelError, PadwiseError
from padwise.runtime.unpad.boundaries import BOUNDARY_INPUTS, has, has_cache, read_boundaries
from padwise.runtime.unpad.current import carry_into_checkpoints, current, running
from padwise.runtime.unpad.deferred_cache import DeferredCache, Rerun
from padwise.runtime.unpad.flat_row import FlatRow
from padwise.runtime.unpad.own_path import inputs_as_alone, padding_of, states_as_alone
from padwise.runtime.unpad.planner import Planner, RowPlan
from padwise.runtime.unpad.unpadding import Unpadding


@partial(torch.compiler.disable, recursive=False)
def forward_flat(
    unpadding: Unpadding, backbone: PreTrainedModel, own: Callable[..., Any], inputs: dict[str, Any]
) -> Any:
    current.reached_wrapper = True
    if current.in_backbone:  # a text model, inside the multimodal one that has already decided
        return own(**inputs)
    if vars(backbone).get(UNPADDED) is not unpadding:  # This wrapper was taken off, but another's `forward` holds it.
        return own(**inputs)
    inputs = _from_first_position(inputs, unpadding.planner.position_offset)
    row, flat_inputs = _flatten(unpadding, backbone, inputs)
    on_own_path = partial(_on_own_path, unpadding.planner, backbone, own)
    if row is None:
        return _for_fused_head(on_own_path(**inputs))
    with running(row), _noise_as_in_the_batch(backbone, row):
        output = own(**flat_inputs)
    makes_cache = unpadding.planner.is_decoder
    return _for_fused_head(_restore(output, row, backbone, on_own_path, inputs, makes_cache=makes_cache))


@torch.compiler.disable
def _from_first_position(inputs: dict[str, Any], offset: int) -> dict[str, Any]:
    """Move positions that count from 0, in a model whose own start past the pad's, as RoBERTa's do."""
    if offset < 2 or not has(inputs, "position_ids") or has_cache(inputs):
        return inputs
    boundaries = read_boundaries(inputs)
    if boundaries is None or boundaries.positions is None:
        return inputs
    if inputs.get("use_cache") and not boundaries.is_packed:  # The caller's next positions will go on from these.
        return inputs
    firsts = np.broadcast_to(boundaries.positions, boundaries.real.shape)[boundaries.starts]
    return inputs if firsts[:1].any() else inputs | {"position_ids": inputs["position_ids"] + offset}


@partial(torch.compiler.disable, recursive=False)
def _on_own_path(planner: Planner, backbone: PreTrainedModel, own: Callable[..., Any], /, **inputs: Any) -> Any:
    real = padding_of(planner, inputs)
    with running(None):
        if real is None:
            return own(**inputs)
        output = own(**inputs_as_alone(planner, backbone, inputs, real) | {"return_dict": True})
    states = states_as_alone(planner, output.last_hidden_state, real)
    if states is not output.last_hidden_state:
        output.last_hidden_state = states
        if "pooler_output" in output:
            output.pooler_output = _pooled(backbone, states)
    return _as_dict_or_tuple(output, backbone, inputs)


@torch.compiler.disable
def _flatten(
    unpadding: Unpadding, backbone: PreTrainedModel, inputs: dict[str, Any]
) -> tuple[FlatRow | None, dict[str, Any]]:
    if unpadding.mixers and torch.is_grad_enabled():
        carry_into_checkpoints(backbone)
    if call := current.head_call:
        call.tokens = None
    inputs = _as_asked(inputs)
    planner = unpadding.planner
    plan = planner.plan(inputs, keeps_pads=not unpadding.is_intact)
    if plan is None:
        return None, inputs
    if not unpadding.is_intact:
        raise PadwiseError("The model's attention was changed, and packed sequences could leak. Call unpad again.")
    if call and call.has_own_forward and plan.row.size < math.prod(plan.row.batch_shape):
        columns = call.inputs.get("logits_to_keep")
        if isinstance(columns, int | None):  # a tensor could pick any columns
            call.tokens = plan.row.last_columns(columns) if columns else plan.row.tokens
    return plan.row, _flat_inputs(plan, inputs, planner.arguments) | unpadding.attention_options


def _as_asked(inputs: dict[str, Any]) -> dict[str, Any]:
    """Restore the caller's boundaries and `use_cache`, which a model with a head may drop or change."""
    if (call := current.head_call) is None:
        return inputs
    boundaries = {
        name: call.inputs[name] for name in BOUNDARY_INPUTS if inputs.get(name) is None and name in call.inputs
    }
    return inputs | boundaries | ({"use_cache": call.inputs.get("use_cache")} if inputs.get("use_cache") else {})


def _flat_inputs(plan: RowPlan, inputs: Mapping[str, Any], arguments: frozenset[str]) -> dict[str, Any]:
    row, device = plan.row, plan.row.device
    flat = {name: value for name, value in inputs.items() if name not in (*BOUNDARY_INPUTS, "logits_to_keep")}
    for name in {"input_ids", "inputs_embeds", *TOKEN_TYPES} | arguments:
        if torch.is_tensor(flat.get(name)) and flat[name].shape[:2] == row.batch_shape:
            flat[name] = row.tokens.take(flat[name])
    if "position_ids" in arguments:
        positions = inputs.get("position_ids")
        positions = torch.from_numpy(plan.positions).to(device) if positions is None else positions
        positions = positions.expand(*positions.shape[:-2], *row.batch_shape)
        flat["position_ids"] = row.tokens.take(positions, positions.ndim - 2)
    # With no mask, transformers would work the row's boundaries into each mask that it builds.
    flat["attention_mask"] = torch.ones(1, row.size, dtype=torch.long, device=device)
    return flat | {"use_cache": False, "return_dict": True}


@contextmanager
def _noise_as_in_the_batch(backbone: PreTrainedModel, row: FlatRow) -> Iterator[None]:
    """Keep NEFTune's noise as large as in the batch, since NEFTune divides it by the root of the row's width."""
    settings = vars(backbone.get_input_embeddings())
    if (alpha := settings.get("neftune_noise_alpha")) is None:
        yield
        return
    settings["neftune_noise_alpha"] = alpha * math.sqrt(row.size / row.batch_shape[1])
    try:
        yield
    finally:
        settings["neftune_noise_alpha"] = alpha


@torch.compiler.disable
def _restore(
    output: ModelOutput,
    row: FlatRow,
    backbone: PreTrainedModel,
    own: Callable[..., Any],
    inputs: dict[str, Any],
    *,
    makes_cache: bool,
) -> Any:
    if not row.was_separated:
        raise ModelError("its layers do not go through transformers' attention interface")
    restored: dict[int, Tensor] = {}  # the last hidden state is also among all of them
    values = {name: _in_batch_shape(value, row, restored) for name, value in output.items() if name != "pooler_output"}
    if "pooler_output" in output:
        values["pooler_output"] = _pooled(backbone, values["last_hidden_state"])
    wants_cache = _as_asked(inputs).get("use_cache")
    if wants_cache is None:
        wants_cache = getattr(backbone.config.get_text_config(), "use_cache", False) and not backbone.training
    if makes_cache and wants_cache:
        for name in {each.name for each in fields(output)}.intersection(CACHE_ARGUMENTS):
            values[name] = DeferredCache(Rerun(own, inputs, values["last_hidden_state"], name))
    return _as_dict_or_tuple(type(output)(**values), backbone, inputs)


def _as_dict_or_tuple(output: ModelOutput, backbone: PreTrainedModel, inputs: Mapping[str, Any]) -> Any:
    wants_dict = backbone.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]
    return output if wants_dict else output.to_tuple()


def _in_batch_shape(value: Any, row: FlatRow, restored: dict[int, Tensor]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_in_batch_shape(each, row, restored) for each in value)
    if not torch.is_tensor(value) or (dim := row.token_dim(value)) is None:
        return value
    if id(value) not in restored:
        batch = row.tokens.put_back(value, dim)
        restored[id(value)] = batch.squeeze(dim - 1) if dim else batch.flatten(0, 1)
    return restored[id(value)]


@torch.compiler.disable
def _for_fused_head(output: Any) -> Any:
    if current.head_call and (trained := current.head_call.trained) is not None:
        output.last_hidden_state = output.last_hidden_state[:, : trained.shape[1]][trained][None]
    return output


def _pooled(backbone: PreTrainedModel, states: Tensor) -> Tensor:
    activation = getattr(backbone, "pooler_activation", None)  # beside a pooler that is a bare layer
    pooled: Tensor = activation(backbone.pooler(states[:, 0])) if activation else backbone.pooler(states)
    return pooled
