"""What a model is called with, and how it runs. transformers keeps the name of its attention private."""

from __future__ import annotations

import gc
import inspect
import sys
from collections.abc import Mapping
from typing import Any

from ...batch_keys import MEDIA_FEATURES, OTHER_ARRAYS, PER_TOKEN, TOKEN_TARGETS
from .masks import is_pairwise, pairwise_flags

_ARRAYS = (*PER_TOKEN, *OTHER_ARRAYS, "cu_seq_lens_q")


def core_of(model: Any) -> Any:
    """Return the transformers model inside any wrappers."""
    return next(module for module in model.modules() if hasattr(type(module), "can_generate"))


def is_causal(core: Any) -> bool:
    return bool(core.can_generate() and not core.config.is_encoder_decoder)


def language_model_around(called: Any) -> Any:
    """Find the causal model whose backbone this is, for a script that applies the head itself; or return `called`."""
    if not hasattr(type(called), "can_generate") or called.base_model is not called or called.can_generate():
        return called
    kind = sys.modules["transformers.modeling_utils"].PreTrainedModel
    models = (each for each in gc.get_objects() if issubclass(type(each), kind))
    return next((each for each in models if each.base_model is called and is_causal(each)), called)


def is_adapter(model: Any) -> bool:
    return any(getattr(module, "peft_config", None) for module in model.modules())


def is_training_call(model: Any) -> bool:
    """Say whether this call trains the model. A call to a reference model does not, nor one for evaluation."""
    import torch

    return torch.is_grad_enabled() and any(weight.requires_grad for weight in model.parameters())


def named_inputs(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    names = list(inspect.signature(type(core_of(model)).forward).parameters)[1:] if len(args) > 1 else ["input_ids"]
    return {**dict(zip(names, args)), **kwargs}  # noqa: B905 (Python 3.9)


def has_labels(batch: Mapping[str, Any]) -> bool:
    return any(batch.get(key) is not None for key in TOKEN_TARGETS)


def plain_batch(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a batch's arrays into lists. Of images, it records only that they are there."""
    batch: dict[str, Any] = {key: True for key in MEDIA_FEATURES if inputs.get(key) is not None}
    for key in _ARRAYS:
        value = inputs.get(key)
        if key == "attention_mask" and is_pairwise(value, inputs.get("input_ids")):
            batch[key] = pairwise_flags(value)
        elif value is not None and hasattr(value, "tolist"):
            batch[key] = value.tolist()
    if inputs.get("use_cache") is not None:
        batch["use_cache"] = bool(inputs["use_cache"])
    return batch


def execution_of(model: Any) -> dict[str, Any]:
    core, flat = core_of(model), sys.modules.get("padwise.batching.flat")
    masking = sys.modules.get("transformers.masking_utils")
    is_checkpointing = any(getattr(module, "gradient_checkpointing", False) for module in core.modules())
    return {
        "is_unpadded": bool(flat and flat.is_unpadded(model)),
        "attention": str(getattr(core.config, "_attn_implementation", "")),
        "is_checkpointing": bool(core.training and is_checkpointing),
        "reads_packed_positions": hasattr(masking, "find_packed_sequence_indices"),
    }
