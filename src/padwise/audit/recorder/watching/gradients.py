"""What a loss trains, as the gradient of the model's output shows it. That needs no look at the script's own code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ....batch_keys import IGNORE_INDEX

NOT_ON_TOKENS = {"predicts_tokens": False}

_SMOOTHED = 0.002  # of the target's gradient: the most that label smoothing gives another token
_MOSTLY = 0.9
_DIRECTIONS = 4
_AT_ONCE = 256  # positions, each with a number for the whole vocabulary
_ALIGNED, _AS_GOOD = 0.95, 0.02  # a cosine, and a difference between two
_ROUNDING = 0.05  # of a row's squared length: a distance that 16 bits cannot measure


def loss_from_logits(gradient: Any, inputs: Mapping[str, Any], *, is_causal: bool) -> dict[str, Any]:
    """Give the keys to add to a batch: its labels, or that the loss is not on tokens, or none if it cannot be read."""
    if gradient.ndim != 3:
        return NOT_ON_TOKENS
    if is_causal:
        return _shifted(_shift_labels(gradient, inputs, _targets_of_rows(gradient)))
    return {"labels": labels} if (labels := labels_from(gradient, inputs)) else {}


def loss_from_hidden_states(
    gradient: Any, inputs: Mapping[str, Any], hidden: Any, head: Any, *, feeds_head: bool
) -> dict[str, Any]:
    """Read the labels from the gradient of a causal model's last layer.

    Unless `feeds_head`, another head may read it.
    """
    shown = _targets_behind_head(gradient, hidden, head, inputs["input_ids"])
    if shown is None and not feeds_head:
        return NOT_ON_TOKENS
    return _shifted(_shift_labels(gradient, inputs, shown))


def _shifted(labels: list[list[int]] | None) -> dict[str, Any]:
    return {"shift_labels": labels} if labels else NOT_ON_TOKENS


def tokens_read(gradient: Any, ids: Any) -> list[list[bool]]:
    """Flag the tokens whose results have a gradient. It may cover only each row's last ones."""
    read = torch.zeros_like(ids, dtype=torch.bool)
    read[:, ids.shape[1] - gradient.shape[1] :] = (gradient != 0).any(2)
    rows: list[list[bool]] = read.tolist()
    return rows


def lowers(gradient: Any, ids: Any) -> bool:
    """Say whether the gradient of a causal model's logits makes any next token less likely."""
    following = ids[:, ids.shape[1] - gradient.shape[1] + 1 :, None].to(gradient.device).long()
    is_known = (following >= 0) & (following < gradient.shape[2])
    return bool(((gradient[:, :-1].gather(2, following * is_known) > 0) & is_known).any())


def pulls_on_rows(gradient: Any) -> list[list[float]]:
    """Give a few numbers for the direction in which the loss pulls each row's result, wherever its pads stand."""
    summed = gradient.sum(1, dtype=torch.float32) if gradient.ndim == 3 else gradient.reshape(len(gradient), -1).float()
    rows: list[list[float]] = (summed.cpu() @ seeded_noise((summed.shape[1], _DIRECTIONS))).tolist()
    return rows


def seeded_noise(shape: Sequence[int]) -> Any:
    """Draw normal numbers, whatever the script's random state, default device and default type."""
    return torch.randn(shape, generator=torch.Generator("cpu").manual_seed(0), dtype=torch.float32, device="cpu")


def objective_of(gradient: Any, ids: Any) -> tuple[str | None, bool]:
    """Say whether logits are trained as a "causal" model's or by "mlm", and whether the sequences are columns.

    The objective is None if the loss is no cross-entropy.
    """
    targets = _targets_of_rows(gradient).to(ids)
    shown = targets != IGNORE_INDEX
    if 2 * shown.sum() <= (gradient != 0).any(2).sum():
        return None, False
    # The labels may be a column too far either way, which is for the rules to find.
    along = [max(int((targets == ids.roll(-shift, axis)).sum()) for shift in (1, 2, -1)) for axis in (0, 1)]
    if 2 * max(along) > shown.sum():
        return "causal", along[0] > along[1]
    hidden = ids[shown & (targets != ids)]
    is_masked = len(hidden) and 2 * hidden.unique(return_counts=True)[1].max() > len(hidden)
    return "mlm" if is_masked else "causal", False


def _shift_labels(gradient: Any, inputs: Mapping[str, Any], shown: Any) -> list[list[int]] | None:
    """Read a causal model's labels. Return None if the loss reads only each row's last token, as a classifier's does.

    `shown` has the targets that the gradient shows. Any other trained position is taken to learn the next token.
    """
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    if gradient.ndim != 3 or len(gradient) != len(ids) or gradient.shape[1] > ids.shape[1]:
        return None
    kept = slice(ids.shape[1] - gradient.shape[1], None)  # under logits_to_keep
    trained, labels = torch.zeros_like(ids, dtype=torch.bool), _following(ids)
    for row, values in enumerate(gradient):
        trained[row, kept] = (values != 0).any(1)
    if shown is not None:
        labels[:, kept] = torch.where(shown.to(labels) == IGNORE_INDEX, labels[:, kept], shown.to(labels))
    is_plain = getattr(mask, "shape", None) == ids.shape
    attended: Any = mask != 0 if is_plain else torch.ones_like(ids)
    lengths = attended.cumsum(1)
    if trained.any() and trained.sum(1).max() == 1 and (lengths == lengths[:, -1:])[trained].all():
        return None
    rows: list[list[int]] = labels.masked_fill(~trained, IGNORE_INDEX).tolist()
    return rows


def labels_from(gradient: Any, inputs: Mapping[str, Any]) -> list[list[int]] | None:
    """Read labels from the logits' gradient, for an encoder-decoder, a masked language model or a token classifier.

    Return None unless the loss is a cross-entropy.
    """
    if gradient.ndim != 3 or len(gradient) != len(inputs["input_ids"]):
        return None
    trained, shown = (gradient != 0).any(2), _targets_of_rows(gradient)
    if (shown != IGNORE_INDEX).sum() < _MOSTLY * trained.sum():
        return None
    answers = inputs.get("decoder_input_ids")
    likeliest = _following(answers) if getattr(answers, "shape", None) == shown.shape else gradient.argmin(2)
    labels = torch.where(shown == IGNORE_INDEX, likeliest.to(shown), shown)
    rows: list[list[int]] = labels.masked_fill(~trained, IGNORE_INDEX).tolist()
    return rows


def _targets_of_rows(gradient: Any) -> Any:
    """Give the target of each position, or -100 where the gradient of its logits shows none."""
    return torch.stack([_targets(values) for values in gradient])


def _targets_behind_head(gradient: Any, hidden: Any, head: Any, ids: Any) -> Any:
    """Give the targets of a cross-entropy that is fused with the head, or None if the gradient is not of one.

    Such a loss makes no logits to watch. Its gradient on a hidden state points from the target's row of the head to the
    mean of all rows, weighted by their probabilities.
    """
    weight = getattr(head, "weight", None)
    is_whole = type(weight) is torch.nn.Parameter and weight.shape[1:] == hidden.shape[-1:]  # not sharded or quantised
    if not is_whole or hidden.shape[:-1] != ids.shape or not (trained := (gradient != 0).any(2)).any():
        return None
    table: Any = weight
    table, found = table.detach().to(hidden.device), []
    squares = torch.linalg.vector_norm(table, dim=1).float() ** 2
    parts = (each[trained].split(_AT_ONCE) for each in (hidden, gradient.float(), _following(ids).clamp(min=0)))
    for states, slopes, following in zip(*parts):  # noqa: B905
        mean = (states.to(table) @ table.T).float().softmax(1).to(table) @ table
        direction = torch.nn.functional.normalize(slopes, dim=1, eps=1e-30).to(table)
        along = (direction * mean).float().sum(1, keepdim=True) - (direction @ table.T).float()
        lengths = (mean.float() ** 2).sum(1, keepdim=True) - 2 * (mean @ table.T).float() + squares
        cosines = along / torch.maximum(lengths, _ROUNDING * squares).clamp(min=1e-20).sqrt()
        best, targets = cosines.max(1)
        is_next = cosines.gather(1, following[:, None])[:, 0] > best - _AS_GOOD  # since untrained rows are alike
        found.append(torch.where(is_next, following, targets).masked_fill(best < _ALIGNED, IGNORE_INDEX))
    shown = torch.full(ids.shape, IGNORE_INDEX, device=hidden.device).masked_scatter(trained, torch.cat(found))
    return shown if 2 * (shown != IGNORE_INDEX).sum() > trained.sum() else None


def _following(ids: Any) -> Any:
    following = ids.long().roll(-1, 1)
    following[:, -1] = IGNORE_INDEX
    return following


def _targets(values: Any) -> Any:
    """Find each target of a cross-entropy: the one logit that moves against all others, or nearly so with smoothing."""
    targets = torch.full(values.shape[:1], IGNORE_INDEX, device=values.device)
    is_dense = (values != 0).sum(1) >= min(3, values.shape[1])
    lowest = values.min(1, keepdim=True).values
    for sign in (values < _SMOOTHED * lowest, values > 0, values < 0):
        targets = torch.where((sign.sum(1) == 1) & is_dense, sign.byte().argmax(1), targets)
    return targets
