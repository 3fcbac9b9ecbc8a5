"""See that a loss holds each label against an output of its own sequence, and never a pad's or a neighbour's."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padwise.batch_keys import ANSWER_SPAN, IGNORE_INDEX
from padwise.errors import PadwiseError
from padwise.runtime.unpad.boundaries import Boundaries, has, read_boundaries

LABELS_ON_PADS = (
    "This batch has labels on its pads, so its loss would depend on how much it is padded. "
    f"Set the labels to {IGNORE_INDEX} wherever the {{}} is 0. To train an EOS, give it a mask of 1."
)


def guard_labels(inputs: Mapping[str, Any], shift: int | None) -> dict[str, Any]:
    """Return the inputs with the labels that each sequence has alone. A label is for the output `shift` columns back.

    Raises `PadwiseError` if the loss would read a pad's output.
    """
    name = "shift_labels" if has(inputs, "shift_labels") else "labels"
    labels = inputs.get(name)
    boundaries = read_boundaries(inputs) if shift is not None and isinstance(labels, Tensor) else None
    if boundaries is None or labels is None or labels.shape != boundaries.real.shape:
        return dict(inputs)
    real, starts, is_trained = boundaries.real, boundaries.starts, (labels != IGNORE_INDEX).cpu().numpy()
    if not shift:
        is_first, reads_pad = np.zeros_like(real), ~real
    elif name == "shift_labels":
        is_first, reads_pad = ~real & np.roll(starts, -1, 1) & _past_first_column(real)[:, ::-1], ~real
    else:  # Pads between two tokens repeat the earlier one's output, so the later one is predicted as it is alone.
        is_first = starts & _past_first_column(real)
        reads_pad = ~real & ~np.roll(real, 1, 1) & _past_first_column(real)
    if (is_trained & reads_pad & ~is_first).any():
        raise PadwiseError(LABELS_ON_PADS.format("attention_mask"))
    if not (is_trained & is_first).any():
        return dict(inputs)
    guarded = {**inputs, name: labels.masked_fill(torch.from_numpy(is_first).to(labels.device), IGNORE_INDEX)}
    if has(inputs, "num_items_in_batch"):
        is_predicted = is_trained & _past_first_column(real) if name == "labels" else is_trained
        guarded["num_items_in_batch"] = _recounted(inputs["num_items_in_batch"], is_trained, is_predicted, is_first)
    return guarded


def _past_first_column(like: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return np.broadcast_to(np.arange(like.shape[1]) > 0, like.shape)


def _recounted(
    given: Any, is_trained: NDArray[np.bool_], is_predicted: NDArray[np.bool_], is_first: NDArray[np.bool_]
) -> Any:
    """Count the labels without the first ones. Raises if the count covers other batches, which may hold more."""
    left = int((is_predicted & ~is_first).sum())
    if int(given) not in (left, is_predicted.sum(), is_trained.sum()):
        raise PadwiseError(
            "A sequence's first label would be predicted from a pad or from the sequence before it, and "
            f"num_items_in_batch counts such labels in other batches. Set each first label to {IGNORE_INDEX} "
            "before counting, as padwise.Collator does."
        )
    return given * 0 + left  # of the caller's type, and on their device


def mask_of_filled_rows(inputs: Mapping[str, Any], boundaries: Boundaries, holders: Iterable[object]) -> Tensor:
    """Return the mask of flat or packed rows that came with none. Their pads end a row, as sequences with no label.

    `holders`, such as a config or a tokenizer, name the ids that a single pad may have.
    """
    named = (getattr(each, name, None) for each in holders for name in ("pad_id", "pad_token_id", "eos_token_id"))
    ids = inputs["input_ids"]
    tokens, is_trained = ids.cpu().numpy(), (inputs["labels"] != IGNORE_INDEX).cpu().numpy()
    may_be_pad = (tokens == tokens[:, -1:]) & ~is_trained
    ends_row = np.logical_and.accumulate(may_be_pad[:, ::-1], 1)[:, ::-1]
    is_pad = np.logical_or.accumulate(ends_row & boundaries.starts & _past_first_column(ends_row), 1)
    # A real sequence of one token has no label either.
    is_pad &= (is_pad.sum(1, keepdims=True) > 1) | np.isin(tokens, [each for each in named if isinstance(each, int)])
    return torch.from_numpy(~is_pad).to(ids.device, torch.long)


def guard_answers(inputs: Mapping[str, Any], real: NDArray[np.bool_]) -> dict[str, Any]:
    """Return a question's inputs. An answer past its row's end is put past the batch's, where the loss ignores it."""
    guarded, width = dict(inputs), real.shape[1]
    ends = width - real[:, ::-1].argmax(1)
    for name in ANSWER_SPAN:
        if has(inputs, name):
            columns = inputs[name].flatten().clamp(min=0).cpu().numpy()
            columns = np.where(columns < ends, columns, width)
            if not real[columns < width, columns[columns < width]].all():
                raise PadwiseError(f"One of the {name} is on a pad. Count a row's left pads, or pad on the right.")
            guarded[name] = inputs[name].new_tensor(columns).view_as(inputs[name])
    return guarded
