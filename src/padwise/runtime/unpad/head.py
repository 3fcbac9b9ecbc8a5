"""The `forward` of a model with a head, wrapped so that its loss reads no pad and its output layer computes none."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from padwise.records.record import IGNORE_INDEX
from padwise.runtime.unpad.current import HeadCall, current
from padwise.runtime.unpad.fused_head import after_fused_head, before_fused_head
from padwise.runtime.unpad.labels import guard_labels


@partial(torch.compiler.disable, recursive=False)
def forward_with_head(
    model: PreTrainedModel, shift: int | None, own: Callable[..., Any], inputs: dict[str, Any]
) -> Any:
    if inputs.get("fused_lm_head"):  # which our hooks have prepared
        return own(**inputs)
    before, current.head_call = current.head_call, _start(model, shift, inputs)
    try:
        return own(**inputs)
    finally:
        current.head_call = before


@torch.compiler.disable
def _start(model: PreTrainedModel, shift: int | None, inputs: dict[str, Any]) -> HeadCall:
    # Another's `forward` may treat rows differently on the way to the output layer, where they share a token.
    is_transformers_own = type(model).forward.__module__.startswith("transformers.")
    if is_transformers_own and (layer := model.get_output_embeddings()) is not None:
        _hook(layer)  # each time, since resizing and PEFT replace it
    return guard_labels(inputs, shift)


def _hook(layer: nn.Module) -> None:
    """Ours run first and last, so that any other hook sees what the layer computes."""
    if next(reversed(layer._forward_hooks.values()), None) is not _put_logits_back:
        for part in layer.modules():  # an adapter may since have wrapped the layer that had them
            unhook(part)
        layer.register_forward_pre_hook(_take_states, prepend=True)
        layer.register_forward_hook(_put_logits_back)


def hook_fused_head(model: nn.Module) -> None:
    model.register_forward_pre_hook(before_fused_head, with_kwargs=True)
    model.register_forward_hook(after_fused_head, always_call=True)


def unhook(module: nn.Module) -> None:
    ours = (_take_states, _put_logits_back, before_fused_head, after_fused_head)
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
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
    return call.logits[1]


def loss_of_trained_tokens(
    own: Callable[..., Any], /, logits: Tensor, labels: Tensor | None, *args: Any, **options: Any
) -> Any:
    """transformers' causal loss, which would take a softmax at every slot, on only those that predict a label."""
    call = current.head_call
    if call is None or call.tokens is None or call.logits is None or torch.compiler.is_compiling():
        return own(logits, labels, *args, **options)
    targets, ignored = options.get("shift_labels"), options.get("ignore_index", IGNORE_INDEX)
    if targets is None and labels is not None:
        targets = nn.functional.pad(labels[..., 1:], (0, 1), value=ignored)
    if targets is None or targets.shape != logits.shape[:-1]:
        return own(logits, labels, *args, **options)
    targets = targets.to(logits.device).flatten()
    slots, (flat, put_back) = torch.nonzero(targets != ignored)[:, 0], call.logits
    if logits is put_back and logits.requires_grad and not logits._version:  # so no gradient need pass through the pads
        trained = flat.index_select(0, call.tokens.sources.flatten().to(slots.device)[slots])
    else:  # the model has scaled or capped them
        trained = logits.flatten(0, 1).index_select(0, slots)
    return own(trained[None], labels, *args, **options | {"shift_labels": targets[slots][None]})
