"""What a model is called with, and how it runs. transformers keeps the name of its attention private."""

from __future__ import annotations

import gc
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ...batch_keys import CACHE_ARGUMENTS, MEDIA_FEATURES, OTHER_ARRAYS, PER_TOKEN, TOKEN_TARGETS, TOKEN_TYPES
from .masks import is_pairwise, pairwise_flags
from .media import count_images, is_speech, sound_in

_ARRAYS = (*PER_TOKEN, *OTHER_ARRAYS, "cu_seq_lens_q")
_DEEPEST = 3  # containers within containers


def is_transformers_model(module: Any) -> bool:
    return hasattr(type(module), "can_generate")


def core_of(model: Any) -> Any:
    """Return the transformers model inside any wrappers, or None for a model that is plain torch."""
    return next(filter(is_transformers_model, model.modules()), None)


def has_known_class(model: Any) -> bool:
    """Say whether the model is of one of transformers' own families, whose inputs mean what its docs say."""
    core = core_of(model)
    return core is not None and any(
        kind.__module__.startswith("transformers.models.") for kind in type(core.config).__mro__
    )


def is_causal(core: Any) -> bool:
    return bool(core.can_generate() and not core.config.is_encoder_decoder)


def instances_of(*kinds: type) -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)] if kinds else []


def loaded_models() -> list[Any]:
    module = sys.modules.get("transformers.modeling_utils")
    return instances_of(module.PreTrainedModel) if module else []


def model_around(called: Any) -> Any:
    """Find the model with a head whose backbone this is, for a script that applies the head itself.

    Any other model is returned as it is.
    """
    if not is_transformers_model(called) or called.base_model is not called or called.can_generate():
        return called
    return next((each for each in loaded_models() if each.base_model is called and is_causal(each)), called)


def is_adapter(model: Any) -> bool:
    return any(getattr(module, "peft_config", None) for module in model.modules())


def is_training_call(model: Any) -> bool:
    """Say whether this call can train the model. A call to a reference model cannot, nor one for evaluation."""
    import torch

    return torch.is_grad_enabled() and any(weight.requires_grad for weight in model.parameters())


def named_inputs(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    core = core_of(model)
    names = list(inspect.signature(type(model if core is None else core).forward).parameters)[1:]
    if core is not None and len(args) == 1 and is_integers(args[0]):
        names = ["input_ids"]
    return {**dict(zip(names, args)), **kwargs}  # noqa: B905 (Python 3.9)


def cache_in(inputs: Mapping[str, Any]) -> Any:
    return next((inputs[name] for name in CACHE_ARGUMENTS if inputs.get(name) is not None), None)


def is_integers(tensor: Any) -> bool:
    return "int" in str(getattr(tensor, "dtype", "")) and getattr(tensor, "ndim", 0) > 0


def tensors_in(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each tensor in nested mappings, sequences and data classes, with the keys that lead to it."""
    if isinstance(value, sys.modules["torch"].Tensor):
        yield path, value
    elif len(path) < _DEEPEST:
        value = vars(value) if hasattr(value, "__dataclass_fields__") and hasattr(value, "__dict__") else value
        is_sequence = isinstance(value, (list, tuple))
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value if is_sequence else ()):
            yield from tensors_in(each, (*path, key))


def has_labels(batch: Mapping[str, Any]) -> bool:
    return any(batch.get(key) is not None for key in TOKEN_TARGETS)


def plain_batch(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a batch's arrays into lists. Of images and sound, it records only their sizes."""
    batch: dict[str, Any] = {key: True for key in MEDIA_FEATURES if inputs.get(key) is not None}
    if is_speech(inputs):
        batch["sound"] = sound_in(inputs)
        inputs = {key: inputs.get(key) for key in ("labels", "decoder_input_ids")}
    elif batch:
        batch["image_count"] = count_images(inputs)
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
    if not has_known_class(model):
        return {"has_known_class": False}
    core, flat = core_of(model), sys.modules.get("padwise.batching.flat")
    masking = sys.modules.get("transformers.masking_utils")
    is_checkpointing = any(getattr(module, "gradient_checkpointing", False) for module in core.modules())
    named = [inspect.signature(type(each).forward).parameters for each in (core, core.base_model)]
    return {
        "is_unpadded": bool(flat and flat.is_unpadded(model)),
        "attention": str(getattr(core.config, "_attn_implementation", "")),
        "is_checkpointing": bool(core.training and is_checkpointing),
        "token_types": [name for name in TOKEN_TYPES if any(name in each for each in named)],
        "reads_packed_positions": hasattr(masking, "find_packed_sequence_indices"),
    }
