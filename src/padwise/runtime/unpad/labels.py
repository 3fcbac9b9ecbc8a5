"""See that no label is compared with a pad's output, unless the batch keeps its pads."""

import warnings
from typing import Any

import torch

from padwise.errors import PadwiseWarning
from padwise.records.record import IGNORE_INDEX
from padwise.runtime.unpad.current import HeadCall


def guard_labels(inputs: dict[str, Any], shift: int | None) -> HeadCall:
    """A label is compared with the output `shift` columns before it, if they are for tokens. Edits `inputs`."""
    call = HeadCall(inputs)
    name = "labels" if inputs.get("shift_labels") is None else "shift_labels"
    labels, mask = inputs.get(name), inputs.get("attention_mask")
    if shift is None or not torch.is_tensor(labels) or not torch.is_tensor(mask) or labels.shape != mask.shape:
        return call
    shift, real = shift if name == "labels" else 0, mask.to(labels.device) != 0
    reads_pad = (labels != IGNORE_INDEX) & ~real.roll(shift, 1)
    reads_pad[:, :shift] = False
    if reads_pad.any():
        is_first = real & (real.cumsum(1) == 1)
        call.keeps_pads = bool((reads_pad & ~is_first).any())
        if call.keeps_pads:
            message = (
                "This batch has labels that are predicted from pads, so its pads are computed too. "
                f"Set the labels to {IGNORE_INDEX} wherever the attention_mask is 0."
            )
        else:
            inputs[name] = labels.masked_fill(is_first, IGNORE_INDEX)
            if inputs.get("num_items_in_batch") is not None:
                inputs["num_items_in_batch"] = inputs["num_items_in_batch"] - int(reads_pad.sum())
            message = (
                "In this left-padded batch, a row's first label would be predicted from a pad. It is left out of the "
                "loss, as it is for the row alone, though Trainer's count over several batches still includes some. "
                f"Set it to {IGNORE_INDEX}, or pad on the right."
            )
        warnings.warn(message, PadwiseWarning, stacklevel=1)
    return call
