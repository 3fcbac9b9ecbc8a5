"""A model that takes padded batches, and computes only their real tokens. Its own head pools as it always does."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from padwise.batching.lengths import steps_within
from padwise.checkpoint.spec import TokenSpec
from padwise.runtime.kernels.flat_attention import attend_flat
from padwise.runtime.kernels.layers import tune
from padwise.runtime.loading import copy_sharing_weights
from padwise.runtime.unpad.switch import make_ragged


def unpadded_copy(model: PreTrainedModel, spec: TokenSpec, *, tuned: bool) -> PreTrainedModel:
    """Raises `ModelError` if the model cannot keep the sequences of a flat row apart."""
    twin = copy_sharing_weights(model)
    make_ragged(twin, spec)
    backbone = twin.base_model
    if tuned:
        tune(twin)
        backbone.forward = partial(backbone.forward, padwise_kernel=attend_flat)
    backbone.forward = partial(_through_flat_row, backbone, backbone.forward, spec.position_offset)
    return twin


def _through_flat_row(
    backbone: PreTrainedModel,
    forward: Callable[..., Any],
    offset: int,
    /,
    input_ids: Tensor,
    attention_mask: Tensor,
    **inputs: Any,
) -> Any:
    real = attention_mask.bool()
    positions = steps_within(np.array(real.sum(1).tolist())) + offset
    inputs["position_ids"] = torch.from_numpy(positions[None]).to(input_ids.device)
    if inputs.get("token_type_ids") is not None:
        inputs["token_type_ids"] = inputs["token_type_ids"][real][None]
    output = forward(input_ids=input_ids[real][None], **inputs)

    flat = output.last_hidden_state[0]
    output.last_hidden_state = flat.new_zeros(*real.shape, flat.shape[-1]).index_put_((real,), flat)
    if getattr(output, "pooler_output", None) is not None:
        states = output.last_hidden_state
        activation = getattr(backbone, "pooler_activation", None)  # beside a pooler that is a bare layer
        output.pooler_output = activation(backbone.pooler(states[:, 0])) if activation else backbone.pooler(states)
    return output
