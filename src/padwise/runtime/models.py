"""Load a model's weights, or borrow a loaded model, to run it in float32."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from padwise.batching.alone import Batch, on_device
from padwise.checkpoint.architecture import Architecture
from padwise.checkpoint.checkpoint import Checkpoint, inside_wrappers
from padwise.checkpoint.files import CONFIG
from padwise.checkpoint.heads import Head
from padwise.checkpoint.loaded.stand_in import without_dropout
from padwise.checkpoint.loading import quiet_transformers
from padwise.errors import ModelError, first_line
from padwise.runtime.adapters import attached, head_options, merged
from padwise.runtime.auto_class import auto_class
from padwise.transformers_compat import learns_prompt, plain_attention, plain_attention_options


@contextmanager
def float32_model(checkpoint: Checkpoint, architecture: Architecture) -> Iterator[PreTrainedModel]:
    """Yield the model in float32 without dropout. A loaded one is left as it was, and copied if it needs a cast."""
    model = checkpoint.model
    if model is None:
        model, _ = load_weights(checkpoint, architecture, _head_to_run(checkpoint, architecture), torch.float32)
    elif any(weight.is_floating_point() and weight.dtype != torch.float32 for weight in model.parameters()):
        try:
            model = copy.deepcopy(model).float()
        except (ValueError, RuntimeError) as error:
            raise ModelError(f"{checkpoint.name}: has no float32 form ({first_line(error)}). Give its path.") from error
    with without_dropout(model), plain_attention(inside_wrappers(model)), _without_tf32():
        yield model


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Turn off TF32, which takes a float32 product with the digits of float16 and so passes for a leak."""
    backends: Any = torch.backends
    if hasattr(backends, "fp32_precision"):  # from torch 2.9, where the older switches raise if these were set
        holders: tuple[Any, ...] = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)
        key = "fp32_precision"
    else:
        holders, key = (backends.cuda.matmul, backends.cudnn), "allow_tf32"
    before = [getattr(holder, key) for holder in holders]
    try:
        for holder in holders:
            setattr(holder, key, "ieee" if key == "fp32_precision" else False)
        yield
    finally:
        for holder, value in zip(holders, before, strict=True):
            setattr(holder, key, value)


def unmerged_model(checkpoint: Checkpoint, architecture: Architecture) -> PreTrainedModel:
    """Load an adapter's base in float32, in the class that the adapter was trained on."""
    head = _head_to_run(checkpoint, architecture)
    return _from_pretrained(checkpoint.with_weights(), architecture, head, torch.float32)[0].eval()


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """Return the dtype of a model's weights, on disk or in memory."""
    holder = checkpoint.config if checkpoint.model is None else transformers_model(checkpoint.model)
    dtype = getattr(holder, "dtype", None)
    return dtype if isinstance(dtype, torch.dtype) else torch.float32


def _head_to_run(checkpoint: Checkpoint, architecture: Architecture) -> Head:
    has_logits = architecture.is_causal_lm and auto_class(checkpoint, architecture, Head.LANGUAGE_MODEL)
    return Head.LANGUAGE_MODEL if has_logits else Head.UNSTATED


def per_token_outputs(model: PreTrainedModel, architecture: Architecture, batch: Batch) -> NDArray[np.float32]:
    """Return a language model's logits, or for any other model its encoder's last hidden states."""
    model = inside_wrappers(model)  # PEFT puts its adapters inside the model that it wraps
    if not architecture.is_causal_lm:
        is_two_part = architecture.kind != "decoder" and hasattr(model.base_model, "decoder")
        model = model.get_encoder() if is_two_part else model.base_model
    with torch.no_grad():
        outputs: NDArray[np.float32] = model(**on_device(batch, model.device))[0].cpu().numpy()
    return outputs


def transformers_model(model: object) -> PreTrainedModel:
    """Return the model inside any wrappers, such as PEFT's, DistributedDataParallel and torch.compile."""
    if (core := inside_wrappers(model)) is None:
        raise ModelError(f"This takes a loaded transformers model, not {type(model).__name__}. Load it first.")
    if learns_prompt(model):
        raise ModelError(
            "Prompt tuning puts its tokens before a row's first sequence only. Use LoRA, or padded batches."
        )
    return core


def load_weights(
    checkpoint: Checkpoint, architecture: Architecture, head: Head, dtype: torch.dtype | None
) -> tuple[PreTrainedModel, set[str]]:
    """Load the model with this head, and name the weights that its files lack. No `dtype` keeps the stored one."""
    checkpoint = checkpoint.with_weights() if checkpoint.adapter else checkpoint
    (model, missing), adapter = _from_pretrained(checkpoint, architecture, head, dtype), checkpoint.adapter
    # transformers itself loads an adapter that lies in its model's folder.
    if adapter is None or adapter.files.folder == checkpoint.files.folder:
        return model, missing
    saved = [table.name for table in adapter.tables]
    unsaved = {name for name in missing if not any(each.endswith(name) for each in saved)}
    return merged(attached(model, adapter), adapter), unsaved


def _from_pretrained(
    checkpoint: Checkpoint, architecture: Architecture, head: Head, dtype: torch.dtype | None
) -> tuple[PreTrainedModel, set[str]]:
    files, adapter = checkpoint.files, checkpoint.adapter
    if (loader := auto_class(checkpoint, architecture, head)) is None:
        raise ModelError(f"{checkpoint.name}: transformers cannot load it as {head.value}. Give a model that it can.")
    try:
        with quiet_transformers():
            model, facts = loader.from_pretrained(
                files.folder if files.is_local else files.name,
                revision=files.commit,
                dtype=dtype or "auto",
                trust_remote_code=checkpoint.trust_remote_code,
                weights_only=True,
                output_loading_info=True,
                **plain_attention_options(files.document(CONFIG)),
                **(head_options(adapter) if adapter and architecture.head.classifies else {}),
            )
    except Exception as error:  # the hub, safetensors, torch and the model's own code all have their say
        raise ModelError(
            f"{checkpoint.name}: cannot load its weights ({first_line(error)}). Give one that transformers can load."
        ) from error
    return model, set(facts["missing_keys"])
