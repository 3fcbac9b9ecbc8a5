"""Run a batch's most padded sound with its padding and without, and measure how far its result moves."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..calls import core_of, tensors_in
from ..media import sound_in
from .reruns import evaluating, random_state_kept


def measure_padding(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Give the distance as the batch is, and under a mask that covers the padding; or why there are none."""
    sound, core = sound_in(inputs), core_of(model)
    masked = sound["masked_lengths"] or sound["lengths"]
    # A mask of all ones hides nothing, and then the frames show the padding.
    lengths = sound["lengths"] if min(masked) == sound["frames"] else masked
    row = min(range(len(lengths)), key=lambda each: lengths[each] or sound["frames"])
    if lengths[row] in (0, sound["frames"]):
        return {}
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return {"problem": "the model may be sharded, and its ranks would then have to run it equally often"}
    listener = core.get_encoder() if core.config.is_encoder_decoder else core
    weight = next(listener.parameters())
    padded = torch.as_tensor(inputs[sound["key"]])[row : row + 1].to(weight.device, weight.dtype)
    given = None if sound["masked_lengths"] is None else torch.as_tensor(inputs["attention_mask"])[row : row + 1]
    covering = (torch.arange(sound["frames"], device="cpu") < lengths[row]).long()[None]

    def run(values: Tensor, mask: Tensor | None) -> Tensor:
        options = {} if mask is None else {"attention_mask": mask.to(weight.device)}
        result: Tensor = next(tensors_in(listener(values, **options)))[1][0].float()
        return result

    with torch.no_grad(), evaluating(list(model.modules())), random_state_kept():
        try:
            alone = run(padded.narrow(sound["axis"], 0, lengths[row]), None)
            found = [run(padded, mask)[: len(alone)] for mask in (given, covering)]
        except Exception as error:  # as Whisper raises for anything but its 30 seconds
            return {"problem": f"the model takes no shorter sound ({type(error).__name__})"}
        finally:
            torch.clear_autocast_cache()  # Older versions would reuse the casts, which have no gradient.
    as_given, under_mask = (float((each - alone).norm() / alone.norm()) for each in found)
    is_exact = weight.dtype == torch.float32 and weight.is_cpu and "forward" not in vars(model)
    epsilon = torch.finfo(torch.float32 if is_exact else torch.float16).eps
    return {
        "row": row,
        "as_given": as_given,
        "under_mask": under_mask,
        "epsilon": max(epsilon, torch.finfo(weight.dtype).eps),
    }
