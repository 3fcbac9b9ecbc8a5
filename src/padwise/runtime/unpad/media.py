"""Find a call's images, sound and other inputs that do not follow its tokens, and so have no place in a flat row."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from padwise.batch_keys import CACHE_ARGUMENTS, TOKEN_TYPES
from padwise.runtime.unpad.boundaries import BOUNDARY_INPUTS, has

_TEXT_INPUTS = {
    *("input_ids", "inputs_embeds", "per_layer_inputs", "attention_mask", "cache_position"),
    *("labels", "logits_to_keep", *BOUNDARY_INPUTS, *TOKEN_TYPES, *CACHE_ARGUMENTS),
}


def is_multimodal(model: PreTrainedModel) -> bool:
    return any(name.startswith(("text", "vision", "audio")) for name in model.config.sub_configs)


def other_arguments(model: PreTrainedModel, backbone_arguments: frozenset[str]) -> frozenset[str]:
    """Return the names of the model's inputs beyond text. A multimodal head may take the images itself."""
    classes = [each for each in type(model).__mro__ if each.__module__.startswith("transformers.models.")]
    is_read = is_multimodal(model) and classes
    of_head = inspect.signature(classes[0].forward).parameters if is_read else ()  # type: ignore[attr-defined]
    return backbone_arguments.union(of_head) - _TEXT_INPUTS


def media_in(model: PreTrainedModel, inputs: Mapping[str, Any], names: frozenset[str], shape: Any) -> list[str]:
    """Return those of `names` that hold more than a setting, or an integer for each token of a batch of `shape`."""
    found = [name for name in sorted(names & inputs.keys()) if _is_media(inputs[name], shape)]
    if found or "text_config" not in model.config.sub_configs:
        return found
    # Features that the caller has already put into the embeddings show only in the token types.
    return [name for name in TOKEN_TYPES if has(inputs, name) and inputs[name].any()]


def _is_media(value: object, shape: Any) -> bool:
    if isinstance(value, Tensor):
        is_per_token = not value.is_floating_point() and value.ndim <= 3 and value.shape[:2] == shape
        return value.numel() > 0 and not is_per_token
    if isinstance(value, Mapping):
        return any(_is_media(each, shape) for each in value.values())
    if isinstance(value, list | tuple):
        return len(value) > 0
    return not isinstance(value, bool | int | float | str | None)
