"""Give TRL's fused head only the tokens that it trains on. On a CPU it would score every slot, pads included.

TRL replaces the model's `forward` with one that calls the backbone and then reads the output layer's weights itself. So
it is handed the trained labels as a single row, and its results are put back in the batch's shape.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from padwise.batch_keys import IGNORE_INDEX
from padwise.runtime.unpad.current import HeadCall


def with_trained_labels_only(call: HeadCall) -> Mapping[str, Any]:
    """Return the inputs for the call, and note in it which columns a fused head will score."""
    inputs = call.inputs
    if not inputs.get("fused_lm_head"):
        return inputs
    labels, shifted = inputs.get("labels"), inputs.get("shift_labels")
    targets = labels[:, 1:] if shifted is None and labels is not None else shifted
    has_more_targets = any(inputs.get(name) is not None for name in ("support_ids", "score_ids"))
    if targets is None or targets.device.type != "cpu" or has_more_targets or (targets == IGNORE_INDEX).all():
        return inputs
    call.trained = targets != IGNORE_INDEX
    return {**inputs, "shift_labels": targets[call.trained][None]}


def put_scores_back(output: Any, trained: Tensor) -> None:
    for name, value in list(output.items()):
        if isinstance(value, Tensor) and value.ndim >= 2:
            output[name] = value.new_zeros(*trained.shape, *value.shape[2:]).index_put((trained,), value[0])
