"""Find a column that says which tokens to train, under a name that padwise does not read."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from padwise.records.record import IGNORE_INDEX

# These are not applied, since tools disagree on whether 1 means trained, and on whether the mask is shifted.
OTHER_MASKS = (
    *("action_mask", "answer_mask", "assistant_mask", "assistant_tokens_mask", "completion_masks", "label_mask"),
    *("labels_mask", "loss_masks", "loss_scale", "loss_weight", "loss_weights", "prompt_mask", "response_mask"),
    *("target_mask", "train_mask"),
)
HOW_TO_APPLY = (
    "which seems to say what is trained, and would be ignored. If it is 1 for each token that is trained, "
    "rename it to 'completion_mask'. Otherwise put -100 in 'labels', or remove the column"
)


def unapplied_mask(row: Mapping[str, Any]) -> str | None:
    """Return the name of such a column if it tells apart tokens that the row's labels all train."""
    for name in OTHER_MASKS:
        if row.get(name) is not None and (mask := np.asarray(row[name], object)).ndim:
            is_trained = np.ones(len(row["input_ids"]), bool)
            for column, left_out in (("labels", IGNORE_INDEX), ("attention_mask", 0)):
                if (values := np.asarray(row.get(column))).shape == is_trained.shape:
                    is_trained &= values != left_out
            if mask.shape != is_trained.shape or len(set(mask[is_trained].tolist())) > 1:
                return name
    return None
