"""Give an engine a model of its own, on the device and in the precision that were asked for."""

import copy
import warnings
from dataclasses import replace
from typing import Any, Literal

import torch
import transformers

from padwise.batching.flat import UNPADDED
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec, build_spec
from padwise.errors import ModelError, PadwiseError, PadwiseWarning, first_line
from padwise.runtime.models import load_weights, transformers_model
from padwise.runtime.unpad.packed_forward import unwrap

Use = Literal["generate", "embed", "classify"]

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def open_model(checkpoint: Checkpoint, use: Use, device: Any, dtype: Any) -> tuple[Any, TokenSpec]:
    """By default a loaded model stays on its device and another goes to CUDA, if there is any. A CPU runs float32."""
    checkpoint.require_readable()
    given = checkpoint.model and transformers_model(checkpoint.model)
    place = _device(device or (given.device if given else "cuda" if torch.cuda.is_available() else "cpu"))
    precision = _DTYPES.get(dtype, dtype) or (torch.float32 if place.type == "cpu" else None)
    if precision is not None and precision not in _DTYPES.values():
        raise PadwiseError(f"dtype is one of {', '.join(_DTYPES)}, not {dtype!r}.")
    checkpoint.require_runnable()

    kind = build_spec(checkpoint).architecture.kind
    if use == "generate" and (kind == "encoder" or (given and not given.can_generate())):
        raise ModelError(f"{checkpoint.name}: does not generate text. Give a language model, with its head.")
    if use == "classify" and given and not type(given).__name__.endswith("ForSequenceClassification"):
        raise ModelError(
            f"{type(given).__name__} is no sequence classifier. Load it with AutoModelForSequenceClassification."
        )
    model = copy_sharing_weights(given) if given else _load(checkpoint, use, kind, precision)
    if given and precision is not None:  # not the buffers, such as RoPE's frequencies, which need their digits
        for weight in model.parameters():
            if weight.is_floating_point():
                weight.data = weight.data.to(precision)
    if model.device != place and (device or not given):
        model.to(place)
    if use != "generate":
        model.config.use_cache = False
    if use == "embed":
        model = model.get_encoder() if kind == "encoder-decoder" else model.base_model
    return model.eval(), build_spec(replace(checkpoint, model=model, config=model.config))


def copy_sharing_weights(model: Any) -> Any:
    """A model with the same weights in memory, whose layers and config can be changed without touching the original."""
    shared: dict[int, Any] = {
        id(weight): torch.nn.Parameter(weight.data, requires_grad=False)
        if type(weight) is torch.nn.Parameter
        else weight
        for weight in model.parameters()
    }
    twin = copy.deepcopy(model, shared)
    for module in twin.modules():
        if UNPADDED in vars(module):
            unwrap(module)
    return twin.eval()


def warn_of_padding(name: str, reason: str, *, can_pad: bool) -> None:
    batches = "padded batches of similar length" if can_pad else "batches of equal length"
    warnings.warn(f"{name} runs on {batches}, which is slower: {reason}.", PadwiseWarning, stacklevel=3)


def _device(name: Any) -> torch.device:
    try:
        return torch.empty(1, device=name).cpu().to(name).device  # "meta" cannot give its values back
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise PadwiseError(
            f"There is no device {name!r} here ({first_line(error):.100}). Use cpu, or leave it out."
        ) from error


def _load(checkpoint: Checkpoint, use: Use, kind: str, dtype: torch.dtype | None) -> Any:
    is_text_encoder = any(name.endswith("EncoderModel") for name in checkpoint.config.architectures or ())
    loader = {
        "generate": "AutoModelForSeq2SeqLM" if kind == "encoder-decoder" else "AutoModelForCausalLM",
        "embed": "AutoModelForTextEncoding" if is_text_encoder else "AutoModel",
        "classify": "AutoModelForSequenceClassification",
    }[use]
    model, missing = load_weights(checkpoint, getattr(transformers, loader), dtype or "auto")
    if needed := sorted(name for name in missing if use != "embed" or "pooler" not in name):
        raise ModelError(
            f"{checkpoint.name}: has no weights for {needed[0]}, which would be random. "
            f"Give a model that was trained to {use}."
        )
    if use != "embed" and not (model.can_generate() if use == "generate" else "Classification" in type(model).__name__):
        raise ModelError(f"{checkpoint.name}: is an adapter for another task. Give one that was trained to {use}.")
    return model
