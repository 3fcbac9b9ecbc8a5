"""Take a loss over only the slots that have a label, and spare the others' softmax."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from padwise.batch_keys import IGNORE_INDEX
from padwise.runtime.unpad.current import HeadCall, current
from padwise.torch_compat import write_count


def loss_of_trained_tokens(
    own: Callable[..., Any], /, logits: Tensor, labels: Tensor | None, *args: Any, **options: Any
) -> Any:
    """Stands for transformers' causal loss."""
    call = current.head_call
    if call is None or call.logits is None or torch.compiler.is_compiling():
        return own(logits, labels, *args, **options)
    targets, ignored = options.get("shift_labels"), options.get("ignore_index", IGNORE_INDEX)
    if targets is None and labels is not None:
        targets = nn.functional.pad(labels[..., 1:], (0, 1), value=ignored)
    if targets is None or targets.shape != logits.shape[:-1]:
        return own(logits, labels, *args, **options)
    trained, targets = _trained(call, logits, targets, ignored)
    return own(trained[None], labels, *args, **options | {"shift_labels": targets[None]})


class SparingCrossEntropy(TorchFunctionMode):
    """Does the same for a model that calls torch's cross-entropy itself, as encoder-decoders do."""

    def __init__(self, call: HeadCall) -> None:
        super().__init__()
        self._call = call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_reduced = func is nn.functional.cross_entropy and kwargs["reduction"] != "none" and kwargs["reduce"] is None
        if is_reduced and args[0].ndim == 2 and args[1].ndim == 1:
            args = _trained(self._call, args[0], args[1], kwargs["ignore_index"])
        return func(*args, **kwargs)


def _trained(call: HeadCall, logits: Tensor, targets: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """Return the logits and the targets of the slots that have one."""
    assert call.tokens is not None
    assert call.logits is not None
    targets = targets.to(logits.device).flatten()
    slots, (flat, put_back) = torch.nonzero(targets != ignored)[:, 0], call.logits
    is_view = logits is put_back or (type(logits) is Tensor and logits.is_set_to(put_back.flatten(0, -2)))
    if is_view and logits.requires_grad and not write_count(logits):  # No gradient need pass through the pads.
        return flat.index_select(0, call.tokens.sources.flatten().to(slots.device)[slots]), targets[slots]
    return logits.flatten(0, -2).index_select(0, slots), targets[slots]  # The model has scaled or capped them.
