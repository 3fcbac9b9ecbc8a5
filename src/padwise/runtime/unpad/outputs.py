"""Give a backbone's outputs for a flat row the shape that they would have had for the batch."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from padwise.batch_keys import CACHE_ARGUMENTS
from padwise.errors import ModelError
from padwise.runtime.unpad.current import as_asked
from padwise.runtime.unpad.deferred_cache import DeferredCache, Rerun
from padwise.runtime.unpad.flat_row import FlatRow

_NOT_PER_TOKEN = ("image", "rope_deltas")  # Their length may happen to be the flat row's.


@torch.compiler.disable
def restore(
    output: ModelOutput,
    row: FlatRow,
    backbone: PreTrainedModel,
    own: Callable[..., Any],
    inputs: dict[str, Any],
    *,
    makes_cache: bool,
) -> Any:
    """Return the output in the batch's shape. `own` runs the call's `inputs` on the model's own path, for a cache."""
    if not row.was_separated:
        raise ModelError("its layers do not go through transformers' attention interface")
    restored: dict[int, Tensor] = {}  # the last hidden state is also among all of them
    values = {
        name: value if name.startswith(_NOT_PER_TOKEN) else _in_batch_shape(value, row, restored)
        for name, value in output.items()
        if name != "pooler_output"
    }
    states = next(iter(values.values()))
    if "pooler_output" in output:
        values["pooler_output"] = pooled(backbone, states)
    wants_cache = as_asked(inputs).get("use_cache")
    if wants_cache is None:
        wants_cache = getattr(backbone.config.get_text_config(), "use_cache", False) and not backbone.training
    if makes_cache and wants_cache:
        for name in {each.name for each in fields(output)}.intersection(CACHE_ARGUMENTS):
            values[name] = DeferredCache(Rerun(own, inputs, states, name))
    return as_dict_or_tuple(type(output)(**values), backbone, inputs)


def as_dict_or_tuple(output: ModelOutput, backbone: PreTrainedModel, inputs: Mapping[str, Any]) -> Any:
    wants_dict = backbone.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]
    return output if wants_dict else output.to_tuple()


def pooled(backbone: PreTrainedModel, states: Tensor) -> Tensor:
    activation = getattr(backbone, "pooler_activation", None)  # beside a pooler that is a bare layer
    vectors: Tensor = activation(backbone.pooler(states[:, 0])) if activation else backbone.pooler(states)
    return vectors


def _in_batch_shape(value: Any, row: FlatRow, restored: dict[int, Tensor]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_in_batch_shape(each, row, restored) for each in value)
    if not torch.is_tensor(value) or (dim := row.token_dim(value)) is None:
        return value
    if id(value) not in restored:
        batch = row.tokens.put_back(value, dim)
        restored[id(value)] = batch.squeeze(dim - 1) if dim else batch.flatten(0, 1)
    return restored[id(value)]
