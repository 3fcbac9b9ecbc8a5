"""What a loss trains, as the gradient of the model's output shows it. That needs no look at the script's own code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .calls import IGNORE_INDEX

_SMOOTHED = 0.002  # of the target's gradient: the most that label smoothing gives another token
_MOSTLY = 0.9
_FEW_STEPS = 8


def shift_labels_from(gradient: Any, inputs: Mapping[str, Any], *, of_logits: bool) -> list[list[int]] | None:
    """For a causal model. None if the loss reads nothing but each row's last token, as a classifier's does.

    Where the gradient does not show a trained position's target, that is taken to be the next token.
    """
    import torch

    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    if gradient.ndim != 3 or len(gradient) != len(ids) or gradient.shape[1] > ids.shape[1]:
        return None
    kept = slice(ids.shape[1] - gradient.shape[1], None)  # under logits_to_keep
    trained, labels = torch.zeros_like(ids, dtype=torch.bool), _following(ids)
    for row, values in enumerate(gradient):
        trained[row, kept] = (values != 0).any(1)
        if of_logits:
            shown = _targets(values).to(labels)
            labels[row, kept] = torch.where(shown == IGNORE_INDEX, labels[row, kept], shown)
    is_plain = getattr(mask, "shape", None) == ids.shape
    attended: Any = mask != 0 if is_plain else torch.ones_like(ids)
    lengths = attended.cumsum(1)
    if trained.any() and trained.sum(1).max() == 1 and (lengths == lengths[:, -1:])[trained].all():
        return None
    rows: list[list[int]] = labels.masked_fill(~trained, IGNORE_INDEX).tolist()
    return rows


def labels_from(gradient: Any, inputs: Mapping[str, Any]) -> list[list[int]] | None:
    """From the logits of an encoder-decoder, a masked language model or a token classifier.

    None unless the loss is a cross-entropy.
    """
    import torch

    if gradient.ndim != 3 or len(gradient) != len(inputs["input_ids"]):
        return None
    trained, shown = (gradient != 0).any(2), torch.stack([_targets(values) for values in gradient])
    if (shown != IGNORE_INDEX).sum() < _MOSTLY * trained.sum():
        return None
    answers = inputs.get("decoder_input_ids")
    likeliest = _following(answers) if getattr(answers, "shape", None) == shown.shape else gradient.argmin(2)
    labels = torch.where(shown == IGNORE_INDEX, likeliest.to(shown), shown)
    rows: list[list[int]] = labels.masked_fill(~trained, IGNORE_INDEX).tolist()
    return rows


def is_made_from(tensor: Any, source: Any) -> bool:
    """By a few steps, such as a slice and a cast."""
    step = tensor.grad_fn
    for _ in range(_FEW_STEPS):
        if step is None or step is source.grad_fn:
            break
        step = step.next_functions[0][0] if step.next_functions else None
    return step is not None and step is source.grad_fn


def _following(ids: Any) -> Any:
    following = ids.long().roll(-1, 1)
    following[:, -1] = IGNORE_INDEX
    return following


def _targets(values: Any) -> Any:
    """Under cross-entropy, the target is the one logit that moves against all others, or nearly so with smoothing."""
    import torch

    targets = torch.full(values.shape[:1], IGNORE_INDEX, device=values.device)
    is_dense = (values != 0).sum(1) >= min(3, values.shape[1])
    lowest = values.min(1, keepdim=True).values
    for sign in (values < _SMOOTHED * lowest, values > 0, values < 0):
        targets = torch.where((sign.sum(1) == 1) & is_dense, sign.byte().argmax(1), targets)
    return targets
