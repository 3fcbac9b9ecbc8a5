"""Put our wrappers on a model's modules, and take them off again.

Each replaces a `forward`. A hook would not do: PEFT and others call `forward` itself, and would pass it by. But hooks
outlast a `forward` that someone else replaces later, and so they watch for that.
"""

import inspect
from collections.abc import Callable
from functools import partial, update_wrapper
from inspect import Parameter
from types import MethodType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from padwise.checkpoint.checkpoint import UNPADDED
from padwise.errors import PadwiseError
from padwise.runtime.unpad.backbone import forward_flat
from padwise.runtime.unpad.current import current
from padwise.runtime.unpad.head import OUR_FORWARD, forward_with_head, hook_answer_layers, hook_head, unhook
from padwise.runtime.unpad.loss import loss_of_trained_tokens
from padwise.runtime.unpad.mixers import each_sequence_forward
from padwise.runtime.unpad.stack import stacks_of
from padwise.runtime.unpad.stacks.forward import forward_stack, take_flat_row
from padwise.runtime.unpad.unpadding import Unpadding
from padwise.transformers_compat import has_causal_loss

_LATEST = "padwise_latest_forward"  # the outermost `forward` that is known to reach our wrapper
_EARLIER = "padwise_earlier_forward"  # the module's own attribute of that name, or None if it had only its class's


def backbones_of(model: PreTrainedModel) -> list[PreTrainedModel]:
    """List the backbones, from the outermost to the text model, or the stacks. A caller may use any of them."""
    if model.config.is_encoder_decoder:
        return stacks_of(model)
    embedding = model.get_input_embeddings()
    holders = [
        each for each in model.base_model.modules() if isinstance(each, PreTrainedModel) and embedding in each.modules()
    ]
    headless = [each for each in holders if not each.can_generate() or each.get_output_embeddings() is None]
    return headless or holders


def wrap(unpadding: Unpadding) -> None:
    model = unpadding.planner.model
    for mixer in unpadding.mixers:
        replace_forward(mixer, each_sequence_forward(mixer, model.config))
    for backbone in backbones_of(model):
        replace_forward(backbone, _flat_forward(unpadding, backbone))
        vars(backbone)[UNPADDED] = unpadding
        backbone.register_forward_pre_hook(_before_backbone)
        backbone.register_forward_hook(_after_backbone)
    for layer in (layer for stack in unpadding.stacks.values() if stack.is_flat for layer in stack.layers):
        layer.register_forward_pre_hook(take_flat_row, with_kwargs=True)
    if unpadding.has_head:
        # Trainer drops each column that `forward` does not name, and a packed row's positions are its boundaries.
        lacks_positions = "position_ids" not in unpadding.planner.arguments
        forward = by_name(partial(forward_with_head, unpadding), model.forward)
        replace_forward(model, forward, with_positions=lacks_positions)
        hook_head(model)
        if unpadding.answers_questions:
            hook_answer_layers(model, backbones_of(model))
        if unpadding.label_shift and has_causal_loss(model):
            model.loss_function = partial(loss_of_trained_tokens, model.loss_function)


def wrap_replaced_backbones(unpadding: Unpadding) -> None:
    for backbone in backbones_of(unpadding.planner.model):
        _wrap_again(backbone, partial(_flat_forward, unpadding))


def _flat_forward(unpadding: Unpadding, backbone: nn.Module) -> Callable[..., Any]:
    return by_name(partial(forward_stack if unpadding.stacks else forward_flat, unpadding, backbone), backbone.forward)


def _wrap_again(module: nn.Module, wrapper_of: Callable[[nn.Module], Any]) -> None:
    """Wrap a `forward` that was put in place of ours. If it only wraps ours, the inner wrapper has nothing to do."""
    if vars(module).get("forward") is not vars(module).get(_LATEST):
        forward = update_wrapper(wrapper_of(module), module.forward, updated=())
        module.forward = vars(module)[_LATEST] = forward


@torch.compiler.disable
def _before_backbone(backbone: nn.Module, _: Any) -> None:
    if unpadding := vars(backbone).get(UNPADDED):
        current.reached_wrapper = False
        for mixer in unpadding.mixers:
            _wrap_again(mixer, partial(each_sequence_forward, config=unpadding.planner.model.config))


@torch.compiler.disable
def _after_backbone(backbone: nn.Module, *_: Any) -> None:
    if UNPADDED in vars(backbone) and not current.reached_wrapper:
        raise PadwiseError(
            f"The forward of {type(backbone).__name__} was replaced after unpad, so pads and packed sequences would "
            "change its results. Call padwise.unpad(model) again, after whatever replaces it."
        )


def unwrap(model: nn.Module) -> None:
    for module in model.modules():
        unhook(module, _before_backbone, _after_backbone, take_flat_row)
        vars(module).pop(UNPADDED, None)
        for name, value in list(vars(module).items()):
            if isinstance(value, partial) and value.func is loss_of_trained_tokens:
                vars(module)[name] = value.args[0]
        if _EARLIER in vars(module):
            forward = _forward_without_ours(module)
            for name in ("forward", OUR_FORWARD, _LATEST, _EARLIER):
                vars(module).pop(name, None)
            if forward:
                module.forward = forward


def replaced_forwards(model: nn.Module, twin: nn.Module) -> dict[int, Any]:
    """By the id of each `forward` that unpad gave `model`, return the one that it replaced in the copy `twin`."""
    return {
        id(vars(module)[OUR_FORWARD]): vars(copied)[_EARLIER] or MethodType(type(copied).forward, copied)
        for module, copied in zip(model.modules(), twin.modules(), strict=True)
        if OUR_FORWARD in vars(module)
    }


def _forward_without_ours(module: nn.Module) -> Any:
    """Return the `forward` that someone has put in place of ours, or else the one that ours replaced."""
    held = vars(module)
    forward = held.get("forward")
    if forward is held[OUR_FORWARD]:
        return held[_EARLIER]
    if forward is held[_LATEST]:
        forward = held[_LATEST].__wrapped__
    # accelerate's mixed precision looks our wrapper up at each call, so it cannot outlast that.
    innermost = inspect.unwrap(forward.__func__) if isinstance(forward, MethodType) else None
    return held[_EARLIER] if getattr(innermost, "func", None) is _forward_of else forward


def replace_forward(module: nn.Module, forward: Any, *, with_positions: bool = False) -> None:
    signature = inspect.signature(module.forward)
    parameters = dict(signature.parameters)
    if with_positions:
        parameters.setdefault("position_ids", Parameter("position_ids", Parameter.KEYWORD_ONLY, default=None))
    in_order = sorted(parameters.values(), key=lambda each: each.kind)
    vars(module).update({_EARLIER: vars(module).get("forward"), OUR_FORWARD: forward, _LATEST: forward})
    module.forward = update_wrapper(forward, module.forward)
    forward.__signature__ = signature.replace(parameters=in_order)
    # For mixed precision accelerate wraps this, as it does a method's. Without it, a deep copy would run the original.
    forward.__func__ = partial(_forward_of)
    forward.__func__.__signature__ = signature.replace(
        parameters=[Parameter("self", Parameter.POSITIONAL_ONLY), *in_order]
    )


def _forward_of(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return vars(module)[OUR_FORWARD](*args, **kwargs)


def by_name(wrapper: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
    """Give the wrapper all inputs as one dict. Partials, unlike closures, follow a model into its deep copies."""
    parameters = inspect.signature(own).parameters.values()
    return partial(_call, wrapper, own, [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD])


@partial(torch.compiler.disable, recursive=False)
def _call(wrapper: Callable[..., Any], own: Callable[..., Any], names: list[str], /, *args: Any, **kwargs: Any) -> Any:
    return wrapper(own, dict(zip(names[: len(args)], args, strict=True), **kwargs))
