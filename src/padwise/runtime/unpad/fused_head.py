"""Give TRL's fused head only the tokens that it trains on. On a CPU it would score every slot, pads included.

TRL replaces the model's `forward` with one that calls the backbone and then reads the output layer's weights itself. So
this needs hooks: one hands it the trained labels as a single row, and one puts its results back in the batch's shape.
"""

from typing import Any

import torch
from torch import Tensor, nn

from padwise.records.record import IGNORE_INDEX
from padwise.runtime.unpad.current import current
from padwise.runtime.unpad.labels import guard_labels


@torch.compiler.disable
def before_fused_head(_: nn.Module, args: tuple[Any, ...], inputs: dict[str, Any]) -> tuple[Any, Any] | None:
    if not inputs.get("fused_lm_head"):
        return None
    call = current.head_call = guard_labels(dict(inputs), shift=1)
    labels, shifted = call.inputs.get("labels"), call.inputs.get("shift_labels")
    targets = labels[:, 1:] if shifted is None and labels is not None else shifted
    has_more_targets = any(inputs.get(name) is not None for name in ("support_ids", "score_ids"))
    if targets is None or targets.device.type != "cpu" or has_more_targets or (targets == IGNORE_INDEX).all():
        return args, call.inputs
    call.trained = targets != IGNORE_INDEX
    return args, {**call.inputs, "shift_labels": targets[call.trained][None]}


@torch.compiler.disable
def after_fused_head(_: nn.Module, __: Any, output: Any) -> None:
    call, current.head_call = current.head_call, None
    if call is None or call.trained is None or output is None:  # which it is after an error
        return
    for name, value in list(output.items()):
        if isinstance(value, Tensor) and value.ndim >= 2:
            output[name] = value.new_zeros(*call.trained.shape, *value.shape[2:]).index_put((call.trained,), value[0])
