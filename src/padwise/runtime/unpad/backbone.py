"""A backbone's `forward`, wrapped so that it runs a batch as a flat row and gives its outputs in the batch's shape."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from padwise.batch_keys import TOKEN_TYPES
from padwise.checkpoint.checkpoint import UNPADDED
from padwise.errors import PadwiseError
from padwise.runtime.unpad.boundaries import BOUNDARY_INPUTS, has, has_cache, read_boundaries
from padwise.runtime.unpad.current import as_asked, carry_into_checkpoints, current, running, tell_head
from padwise.runtime.unpad.flat_row import FlatRow
from padwise.runtime.unpad.images.call import ImageCall
from padwise.runtime.unpad.neftune import noise_as_in_the_batch
from padwise.runtime.unpad.outputs import as_dict_or_tuple, pooled, restore
from padwise.runtime.unpad.own_path import inputs_as_alone, padding_of, states_as_alone
from padwise.runtime.unpad.planner import Planner, RowPlan
from padwise.runtime.unpad.unpadding import Unpadding


@partial(torch.compiler.disable, recursive=False)
def forward_flat(
    unpadding: Unpadding, backbone: PreTrainedModel, own: Callable[..., Any], inputs: dict[str, Any]
) -> Any:
    current.reached_wrapper = True
    if current.image_call:
        return current.image_call.run_text_model(own, inputs)
    if current.in_backbone:  # a text model, inside the multimodal one that has already decided
        return own(**inputs)
    if vars(backbone).get(UNPADDED) is not unpadding:  # This wrapper was taken off, but another's `forward` holds it.
        return own(**inputs)
    planner = unpadding.planner
    inputs = _from_first_position(inputs, planner.position_offset)
    plan = _plan(unpadding, backbone, own, as_asked(inputs))
    on_own_path = partial(_on_own_path, planner, backbone, own)
    if plan is None:
        return _for_fused_head(on_own_path(**inputs))
    if isinstance(plan, ImageCall):
        output, row = plan.run(own)
    else:
        row, flat_inputs = plan.row, _flat_inputs(plan, as_asked(inputs), planner.arguments)
        with running(row), noise_as_in_the_batch(backbone, row.size, row.batch_shape[1]):
            output = own(**flat_inputs, **unpadding.attention_options)
    _report(planner, row)
    return _for_fused_head(restore(output, row, backbone, on_own_path, inputs, makes_cache=planner.is_decoder))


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
            output.pooler_output = pooled(backbone, states)
    return as_dict_or_tuple(output, backbone, inputs)


@torch.compiler.disable
def _plan(
    unpadding: Unpadding, backbone: PreTrainedModel, own: Callable[..., Any], inputs: dict[str, Any]
) -> RowPlan | ImageCall | None:
    if unpadding.mixers and torch.is_grad_enabled():
        carry_into_checkpoints(backbone)
    tell_head(None)
    images = unpadding.images
    may_flatten_images = images and images.backbone is backbone and unpadding.is_intact and images.takes(inputs)
    if images and may_flatten_images and (call := images.plan(own, inputs)):
        return call
    plan = unpadding.planner.plan(inputs, keeps_pads=not unpadding.is_intact)
    if plan and not unpadding.is_intact:
        raise PadwiseError("The model's attention was changed, and packed sequences could leak. Call unpad again.")
    return plan


@torch.compiler.disable
def _report(planner: Planner, row: FlatRow) -> None:
    tell_head(row)
    planner.count_row(row)


@torch.compiler.disable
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


@torch.compiler.disable
def _for_fused_head(output: Any) -> Any:
    if current.head_call and (trained := current.head_call.trained) is not None:
        output.last_hidden_state = output.last_hidden_state[:, : trained.shape[1]][trained][None]
    return output
