"""A call of a model with a head, prepared so that its loss reads no pad and its output layer computes none.

A wrapper around `forward` does that for callers that pass hooks by. Hooks do it where `forward` was replaced later,
as Liger and TRL replace it.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from padwise.errors import PadwiseError
from padwise.runtime.unpad.boundaries import Boundaries, has, read_boundaries
from padwise.runtime.unpad.current import HeadCall, current
from padwise.runtime.unpad.fused_head import put_scores_back, with_trained_labels_only
from padwise.runtime.unpad.labels import guard_answers, guard_labels, mask_of_filled_rows
from padwise.runtime.unpad.loss import SparingCrossEntropy
from padwise.runtime.unpad.stacks.labels import with_decoder_mask
from padwise.runtime.unpad.unpadding import Unpadding, unpadding_of
from padwise.torch_compat import forward_hooks, is_replica

OUR_FORWARD = "padwise_forward"  # the attribute in which a module keeps our wrapper


@partial(torch.compiler.disable, recursive=False)
def forward_with_head(unpadding: Unpadding, own: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    if inputs.get("fused_lm_head") and current.head_call:  # which our hooks have prepared
        return own(**inputs)
    call = _start(unpadding, inputs, own)
    before, current.head_call = current.head_call, call
    call.after_head = ExitStack() if unpadding.stacks else None
    try:
        return own(**call.inputs)
    finally:
        if call.after_head:
            call.after_head.close()
        current.head_call = before


@torch.compiler.disable
def _start(unpadding: Unpadding, inputs: Mapping[str, Any], own: Callable[..., Any] | None = None) -> HeadCall:
    model = unpadding.planner.model
    has_other_media = unpadding.planner.media_in(inputs) and not (unpadding.images and unpadding.images.takes(inputs))
    if has_other_media and (boundaries := read_boundaries(inputs)) and boundaries.is_packed:
        unpadding.planner.require_packable(inputs)  # before a head encodes the images itself
    inputs = with_decoder_mask(unpadding, inputs) if unpadding.stacks else guard_labels(inputs, unpadding.label_shift)
    if _balances_experts(model, inputs) and (boundaries := read_boundaries(inputs)) and boundaries.is_packed:
        inputs |= _for_auxiliary_loss(model, inputs, boundaries)
    call = HeadCall(inputs)
    if unpadding.answers_questions and (boundaries := read_boundaries(inputs)):
        call.inputs, call.pads = guard_answers(inputs, boundaries.real), torch.from_numpy(~boundaries.real)
    # Another's `forward` may treat rows differently on the way to the output layer, where they share a token.
    forwards = (type(model).forward, own)
    call.has_own_forward = all(str(getattr(each, "__module__", "")).startswith("transformers.") for each in forwards)
    if call.has_own_forward and (layer := model.get_output_embeddings()) is not None:
        _hook(layer)  # each time, since resizing and PEFT replace it
    return call


def _balances_experts(model: nn.Module, inputs: Mapping[str, Any]) -> bool:
    is_asked = inputs.get("output_router_logits")
    if is_asked is None:
        is_asked = getattr(model.config.get_text_config(), "output_router_logits", False)  # type: ignore[union-attr,operator]
    return bool(is_asked)


def _for_auxiliary_loss(model: nn.Module, inputs: Mapping[str, Any], boundaries: Boundaries) -> dict[str, Tensor]:
    """Give packed rows a mask of 1 for each real token, since a mixture of experts weighs tokens by their mask."""
    if (mask := inputs.get("attention_mask")) is None:
        can_find_pads = has(inputs, "labels") and has(inputs, "input_ids")
        return {"attention_mask": mask_of_filled_rows(inputs, boundaries, [model.config])} if can_find_pads else {}
    if mask.max() <= 1:
        return {}
    return {"attention_mask": mask.clamp(max=1), "seq_idx": torch.from_numpy(boundaries.starts.cumsum(1))}


def hook_head(module: nn.Module) -> None:
    """Prepare each call of `module`: the model, or a wrapper that hands its inputs straight to its `forward`."""
    if _before_head not in forward_hooks(module)[0].values():
        module.register_forward_pre_hook(_before_head, with_kwargs=True)
        module.register_forward_hook(_after_head, always_call=True)


@torch.compiler.disable
def _before_head(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    if is_replica(module):
        raise PadwiseError("An unpadded model cannot run under DataParallel. Launch with torchrun or accelerate.")
    if (unpadding := unpadding_of(module)) is None:
        return None
    model = unpadding.planner.model
    if vars(model).get("forward") is vars(model).get(OUR_FORWARD) and not kwargs.get("fused_lm_head"):
        return None
    outer = current.head_call
    if outer and outer.hooked is not module and outer.inputs.get("input_ids") is kwargs.get("input_ids"):
        return None  # The hook of a wrapper has prepared this call.
    names = list(inspect.signature(type(model).forward).parameters)[1 : len(args) + 1]
    current.head_call = _start(unpadding, dict(zip(names, args, strict=False)) | kwargs)
    current.head_call.hooked = module
    inputs = dict(with_trained_labels_only(current.head_call))
    return (*(inputs.pop(name) for name in names), *args[len(names) :]), inputs


@torch.compiler.disable
def _after_head(module: nn.Module, _: Any, output: Any) -> None:
    if (call := current.head_call) is None or call.hooked is not module:
        return
    current.head_call = None
    if call.trained is not None and output is not None:  # It is None after an error.
        put_scores_back(output, call.trained)


def hook_answer_layers(model: nn.Module, backbones: Iterable[nn.Module]) -> None:
    """Hook the layers that score an answer's span, so that a pad has no share in the softmax over its row."""
    of_backbone = {each for backbone in backbones for each in backbone.modules()}
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and layer.out_features <= 2 and layer not in of_backbone:
            layer.register_forward_hook(_rule_pads_out)


def _rule_pads_out(_: nn.Module, __: Any, logits: Tensor) -> Tensor | None:
    call = current.head_call
    if call is None or call.pads is None or logits.shape[:-1] != call.pads.shape:
        return None
    return logits.masked_fill(call.pads.to(logits.device)[..., None], torch.finfo(logits.dtype).min)


def _hook(layer: nn.Module) -> None:
    """Hook the output layer. Our hooks run first and last, so that any other hook sees what the layer computes."""
    if next(reversed(forward_hooks(layer)[1].values()), None) is not _put_logits_back:
        for part in layer.modules():  # an adapter may since have wrapped the layer that had them
            unhook(part)
        layer.register_forward_pre_hook(_take_states, prepend=True)
        layer.register_forward_hook(_put_logits_back)


def unhook(module: nn.Module, *others: Callable[..., Any]) -> None:
    ours = (_take_states, _put_logits_back, _before_head, _after_head, _rule_pads_out, *others)
    for hooks in forward_hooks(module):
        for key in [key for key, hook in hooks.items() if hook in ours]:
            del hooks[key]


def _take_states(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    call = current.head_call
    if call is None or call.tokens is None or len(args) != 1 or args[0].shape[:-1] != call.tokens.sources.shape:
        return None
    call.is_head_flat = True
    return (call.tokens.take(args[0]),)


def _put_logits_back(_: nn.Module, __: Any, logits: Tensor) -> Tensor | None:
    call = current.head_call
    if call is None or call.tokens is None or not call.is_head_flat:
        return None
    call.is_head_flat = False
    call.logits = logits[0], call.tokens.put_back(logits[0])
    if call.after_head and not torch.compiler.is_compiling():
        call.after_head.enter_context(SparingCrossEntropy(call))
    return call.logits[1]
