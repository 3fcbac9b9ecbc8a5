"""Make a padded batch that cannot run as a flat row give each row the result that it gets alone, or raise."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from padwise.batching.pad_limits import pad_places
from padwise.errors import PadwiseError
from padwise.runtime.unpad.boundaries import has, has_cache, is_padding_mask, tokens_in
from padwise.runtime.unpad.flat_row import nearest_token
from padwise.runtime.unpad.planner import Planner
from padwise.transformers_compat import counts_image_positions


@torch.compiler.disable
def padding_of(planner: Planner, inputs: Mapping[str, Any]) -> NDArray[np.bool_] | None:
    """Return which slots are real, a cache's included. None if the batch has no pads that need attending to."""
    tokens, mask = tokens_in(inputs), inputs.get("attention_mask")
    if tokens is None or mask is None or not is_padding_mask(mask) or mask.shape[1] < tokens.shape[1]:
        return None
    if tokens.shape[1] == 1 and has(inputs, "position_ids") and planner.limits.is_unlimited:
        return None  # a step of `generate`, which should not wait for the device
    real: NDArray[np.bool_] = (mask != 0).cpu().numpy()
    return None if real.all() or not real.any() else real


@torch.compiler.disable
def inputs_as_alone(
    planner: Planner, backbone: PreTrainedModel, inputs: dict[str, Any], real: NDArray[np.bool_]
) -> dict[str, Any]:
    """Add the positions that each row has alone. Raises `PadwiseError` if the pads would still change a result."""
    if problem := planner.limits.problem(real):
        raise PadwiseError(
            f"A row of this batch would not get the result that it gets alone: {problem}. A call with a cache, "
            "images, attention maps or an adapter for each row has to keep its pads. Give it rows of equal length."
        )
    if has(inputs, "position_ids") or "position_ids" not in planner.arguments:
        return inputs
    if pad_places(real) == ["right"] and not planner.limits.rope_limit:  # then the columns are the positions
        return inputs
    if counts_image_positions(backbone, has_media=bool(planner.media_in(inputs)), has_cache=has_cache(inputs)):
        return inputs
    tokens = inputs["input_ids"] if has(inputs, "input_ids") else inputs["inputs_embeds"]
    positions = planner.positions_alone(inputs, real, real.sum(1)[real.any(1)])[:, -tokens.shape[1] :]
    return inputs | {"position_ids": torch.from_numpy(positions).to(tokens.device)}


@torch.compiler.disable
def states_as_alone(planner: Planner, states: Tensor, real: NDArray[np.bool_]) -> Tensor:
    """Give each pad its nearest token's state, as a flat row does, since a head may read the first or last column."""
    real = real[:, -states.shape[1] :]
    is_read = not planner.model.can_generate() or "between" in pad_places(real)
    if not is_read or states.shape[:2] != real.shape:
        return states
    slots = np.flatnonzero(real)[nearest_token(real)] if real.any() else np.arange(real.size)
    return states.flatten(0, 1)[torch.from_numpy(slots).to(states.device)].view_as(states)
