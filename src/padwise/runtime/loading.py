"""Give an engine a model of its own, on the device and in the precision that were asked for."""

import copy
import warnings
from collections import OrderedDict
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, Literal
from weakref import WeakSet

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from padwise.checkpoint.architecture import Architecture, rope_limit
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.heads import Head
from padwise.checkpoint.loaded.stand_in import CopyingBeforeWrites, keeping_layers
from padwise.checkpoint.spec import TokenSpec, build_spec
from padwise.errors import (
    ModelError,
    PadwiseError,
    PadwiseWarning,
    first_line,
    raise_if_out_of_memory,
    suppress_unless_out_of_memory,
)
from padwise.runtime.adapters import require_no_steering
from padwise.runtime.arguments import EngineOptions
from padwise.runtime.models import load_weights, transformers_model
from padwise.runtime.unpad.wrapping import replaced_forwards, unwrap
from padwise.torch_compat import remove_mixed_precision
from padwise.transformers_compat import set_plain_attention

Use = Literal["generate", "embed", "classify", "tag"]

_HEADS = {
    "generate": Head.LANGUAGE_MODEL,
    "embed": Head.UNSTATED,
    "classify": Head.SEQUENCE_CLASSIFIER,
    "tag": Head.TOKEN_CLASSIFIER,
}
_UNKNOWN_CONTEXT = 4096
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def open_model(
    checkpoint: Checkpoint, use: Use, options: EngineOptions, *, needs_pooler: bool = False
) -> tuple[PreTrainedModel, TokenSpec]:
    """Load or copy the model for an engine, on the device and in the precision that the options choose."""
    given = None if checkpoint.model is None else transformers_model(checkpoint.model)
    _, precision = _place_and_precision(given, options)
    checkpoint.require_runnable()
    require_no_steering(checkpoint)

    architecture = build_spec(checkpoint).architecture
    _require_fitting_head(checkpoint, architecture, use)

    model = copy_sharing_weights(given) if given else _load(checkpoint, architecture, use, precision, needs_pooler)
    _place(model, given, options)
    if use != "generate":
        model.config.use_cache = False
    if use == "embed":
        model = model.get_encoder() if architecture.kind == "encoder-decoder" else model.base_model
    _settle_weights(model.eval())
    return model, build_spec(replace(checkpoint, model=model, config=model.config))


def copy_again(checkpoint: Checkpoint, options: EngineOptions) -> PreTrainedModel:
    """Copy a loaded language model as `open_model` did, with the weights that it has now."""
    given = transformers_model(checkpoint.model)
    _place(model := copy_sharing_weights(given), given, options)
    _settle_weights(model)
    return model


def dismantle(*copies: PreTrainedModel) -> "WeakSet[nn.Module]":
    """Prepare to drop an engine's copies of a model. Their modules stay in the returned set until they are freed.

    A replaced `forward` refers to its own module. Without those, the memory is mostly freed with no garbage collection,
    which takes longer than taking up new weights.
    """
    modules = WeakSet(module for each in copies for module in each.modules())
    for module in modules:
        vars(module).pop("forward", None)
    return modules


def _place_and_precision(
    given: PreTrainedModel | None, options: EngineOptions
) -> tuple[torch.device, torch.dtype | None]:
    device, dtype = options.get("device"), options.get("dtype")
    place = _device(device or (given.device if given else "cuda" if torch.cuda.is_available() else "cpu"))
    precision = _DTYPES.get(str(dtype), dtype) or (torch.float32 if place.type == "cpu" else None)
    if isinstance(precision, str) or precision not in (None, *_DTYPES.values()):
        raise PadwiseError(f"dtype is one of {', '.join(_DTYPES)}, not {dtype!r}.")
    return place, precision


def _place(model: PreTrainedModel, given: PreTrainedModel | None, options: EngineOptions) -> None:
    """Give a model its attention, precision and device. It was just loaded, or is a copy of the `given` one."""
    place, precision = _place_and_precision(given, options)
    set_plain_attention(model)  # The self-tests' reference must run on any device and in any precision.
    if given and precision is not None:  # not the buffers, such as RoPE's frequencies, which need their digits
        for weight in model.parameters():
            if weight.is_floating_point():
                weight.data = weight.data.to(precision)
    if model.device != place and (options.get("device") or not given):
        model.to(place)


def copy_sharing_weights(model: PreTrainedModel) -> PreTrainedModel:
    """Copy a model but share its weights, so that the copy's layers and config can change and leave it as it is."""
    shared: dict[int, Any] = {id(weight): _alias_of(weight) for weight in model.parameters()}
    # A training step can leave results on a layer, which torch refuses to copy.
    left = (each for module in model.modules() for each in (*vars(module).values(), *module.buffers(recurse=False)))
    shared |= {id(each): each.detach().clone() for each in left if isinstance(each, Tensor) and not each.is_leaf}
    # Most of a module's attributes are empty tables of hooks, over which `deepcopy` would spend most of its time.
    tables = (each for module in model.modules() for each in vars(module).values() if type(each) in (OrderedDict, set))
    shared |= {id(each): type(each)() for each in tables if not each}
    twin = copy.deepcopy(model, shared)
    remove_mixed_precision(twin)
    shared |= {key: _calling_the_copy(each, shared) for key, each in replaced_forwards(model, twin).items()}
    unwrap(twin)
    for module in twin.modules():
        if "forward" in vars(module):
            module.forward = _calling_the_copy(module.forward, shared)
    return twin.eval()


def _calling_the_copy(value: Any, copies: dict[int, Any]) -> Any:
    """Point a closure at the copied modules. A deep copy of a `forward` such as TRL's still runs the original's."""
    if isinstance(value, nn.Module | partial):
        return copies.get(id(value), value)
    if isinstance(value, MethodType):
        return MethodType(_calling_the_copy(value.__func__, copies), _calling_the_copy(value.__self__, copies))
    if not isinstance(value, FunctionType) or not value.__closure__:
        return value
    if id(value) not in copies:
        cells = tuple(CellType() for _ in value.__closure__)
        function = FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, cells)
        function.__kwdefaults__ = value.__kwdefaults__
        vars(function).update(vars(value))
        copies[id(value)] = function  # first, since a closure can hold itself
        for cell, old in zip(cells, value.__closure__, strict=True):
            with suppress(ValueError):  # the variable is not set
                cell.cell_contents = _calling_the_copy(old.cell_contents, copies)
    return copies[id(value)]


def _alias_of(weight: nn.Parameter) -> nn.Parameter:
    """Make another parameter on the same memory, which can be moved or cast while the first stays as it is."""
    if type(weight) is nn.Parameter or nn.Parameter not in type(weight).__mro__:
        return nn.Parameter(weight.data, requires_grad=False)
    alias = weight.data.as_subclass(type(weight))  # a quantised one, say, whose scales are among its attributes
    vars(alias).update(vars(weight))
    return alias


def _settle_weights(model: PreTrainedModel) -> None:
    """Run the model once, and give it its own copy of each weight that it writes to, as RWKV does for inference."""
    with suppress_unless_out_of_memory(), torch.no_grad(), keeping_layers(model), CopyingBeforeWrites():
        model(input_ids=torch.ones(1, 2, dtype=torch.long, device=model.device))


def context_of(config: PreTrainedConfig, spec: TokenSpec) -> int:
    """Return the most tokens in a sequence. Past a LongRoPE's limit, it would change its batch mates' positions."""
    context = spec.context_length or _UNKNOWN_CONTEXT
    return min(context, rope_limit(config) or context)


def warn_of_padding(name: str, reason: str, *, can_pad: bool) -> None:
    batches = "padded batches of similar length" if can_pad else "batches of equal length"
    message = f"{name} runs on {batches}, which is slower, and gives a sequence its result alone only up to rounding"
    warnings.warn(f"{message}: {reason}.", PadwiseWarning, stacklevel=3)


def _device(name: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(1, device=name).cpu().to(name).device  # "meta" cannot give its values back
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise_if_out_of_memory(error)
        raise PadwiseError(
            f"There is no device {name!r} here ({first_line(error):.100}). Use cpu, or leave it out."
        ) from error


def _require_fitting_head(checkpoint: Checkpoint, architecture: Architecture, use: Use) -> None:
    head, given = architecture.head, checkpoint.core_model
    if use == "generate" and (not architecture.generates or (given is not None and not given.can_generate())):
        raise ModelError(
            f"{checkpoint.name}: is {head.value}, and does not generate text. Give a language model, with its head."
        )
    # A folder's config may name the class that it was fine-tuned from, so there the weights have the last word.
    is_certain = given is not None or checkpoint.adapter is not None or head.classifies
    if use == "classify" and head is not Head.SEQUENCE_CLASSIFIER and is_certain:
        raise ModelError(
            f"{checkpoint.name}: is {head.value}, and no sequence classifier. "
            "Give a model that AutoModelForSequenceClassification loads with its head."
        )


def _load(
    checkpoint: Checkpoint, architecture: Architecture, use: Use, dtype: torch.dtype | None, needs_pooler: bool
) -> PreTrainedModel:
    model, missing = load_weights(checkpoint, architecture, _HEADS[use], dtype)
    if needed := sorted(name for name in missing if use != "embed" or needs_pooler or "pooler" not in name):
        raise ModelError(
            f"{checkpoint.name}: has no weights for {needed[0]}, which would be random. "
            f"Give a model that was trained to {use}."
        )
    if use == "generate" and not model.can_generate():  # an adapter that was trained on a bare backbone
        raise ModelError(f"{checkpoint.name}: is an adapter for another task. Give one that was trained to generate.")
    return model
