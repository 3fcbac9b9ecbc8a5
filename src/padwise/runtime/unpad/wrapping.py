"""Put our wrappers on a model's modules, and take them off again.

Each replaces a `forward`. A hook would not do: PEFT and others call `forward` itself, and would pass it by.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from inspect import Parameter
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from padwise.batching.flat import UNPADDED
from padwise.runtime.unpad.backbone import Unpadding, forward_flat
from padwise.runtime.unpad.head import forward_with_head, hook_fused_head, loss_of_trained_tokens, unhook
from padwise.runtime.unpad.mixers import forward_each_sequence
from padwise.transformers_compat import has_causal_loss

_OURS = "padwise_forward"
_EARLIER = "padwise_earlier_forward"  # the module's own attribute of that name, or None if it had only its class's


def backbones_of(model: PreTrainedModel) -> list[PreTrainedModel]:
    """From the outermost to the text model. A head or a trainer may call any of them."""
    embedding = model.get_input_embeddings()
    holders = [
        each for each in model.base_model.modules() if isinstance(each, PreTrainedModel) and embedding in each.modules()
    ]
    headless = [each for each in holders if not each.can_generate() or each.get_output_embeddings() is None]
    return headless or holders


def wrap(unpadding: Unpadding, mixers: Sequence[nn.Module], label_shift: int | None) -> None:
    model = unpadding.planner.model
    for mixer in mixers:
        _replace_forward(mixer, partial(forward_each_sequence, mixer.forward))
    for backbone in (backbones := backbones_of(model)):
        _replace_forward(backbone, _by_name(partial(forward_flat, unpadding, backbone), backbone.forward))
        vars(backbone)[UNPADDED] = unpadding
    if model not in backbones:
        # Trainer drops each column that `forward` does not name, and a packed row's positions are its boundaries.
        lacks_positions = "position_ids" not in unpadding.planner.arguments
        forward = _by_name(partial(forward_with_head, model, label_shift), model.forward)
        _replace_forward(model, forward, with_positions=lacks_positions)
        if label_shift:
            hook_fused_head(model)
        if label_shift and has_causal_loss(model):
            model.loss_function = partial(loss_of_trained_tokens, model.loss_function)


def unwrap(model: nn.Module) -> None:
    for module in model.modules():
        unhook(module)
        vars(module).pop(UNPADDED, None)
        for name, value in list(vars(module).items()):
            if isinstance(value, partial) and value.func is loss_of_trained_tokens:
                vars(module)[name] = value.args[0]
        if _EARLIER in vars(module):
            del module.forward, vars(module)[_OURS]
            if earlier := vars(module).pop(_EARLIER):
                module.forward = earlier


def _replace_forward(module: nn.Module, forward: Any, *, with_positions: bool = False) -> None:
    signature = inspect.signature(module.forward)
    parameters = dict(signature.parameters)
    if with_positions:
        parameters.setdefault("position_ids", Parameter("position_ids", Parameter.KEYWORD_ONLY, default=None))
    in_order = sorted(parameters.values(), key=lambda each: each.kind)
    vars(module).update({_EARLIER: vars(module).get("forward"), _OURS: forward})
    module.forward = update_wrapper(forward, module.forward)
    forward.__signature__ = signature.replace(parameters=in_order)
    # For mixed precision accelerate wraps this, as it does a method's. Without it, a deep copy would run the original.
    forward.__func__ = partial(_forward_of)
    forward.__func__.__signature__ = signature.replace(
        parameters=[Parameter("self", Parameter.POSITIONAL_ONLY), *in_order]
    )


def _forward_of(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return vars(module)[_OURS](*args, **kwargs)


def _by_name(wrapper: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the wrapper all inputs as one dict. Partials, unlike closures, follow a model into its deep copies."""
    parameters = inspect.signature(own).parameters.values()
    return partial(_call, wrapper, own, [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD])


@partial(torch.compiler.disable, recursive=False)
def _call(wrapper: Callable[..., Any], own: Callable[..., Any], names: list[str], /, *args: Any, **kwargs: Any) -> Any:
    return wrapper(own, dict(zip(names[: len(args)], args, strict=True), **kwargs))
