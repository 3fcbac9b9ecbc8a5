"""Find a column that says which tokens to train, under a name that padwise does not read."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from padwise.batch_keys import IGNORE_INDEX, OTHER_MASKS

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
