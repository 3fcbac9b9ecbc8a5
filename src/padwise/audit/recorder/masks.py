"""What a mask for each pair of tokens says, as a few flags for each token."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

FLAGS = ("sees_itself", "sees_previous", "sees_earlier", "sees_next")
_HIDDEN = -1000  # in a mask of floats, which is added to the attention scores


def is_pairwise(mask: Any, ids: Any) -> bool:
    """Say whether a mask has a value for each pair of tokens. Under multiple choice, the ids have a third axis too."""
    return isinstance(mask, Mapping) or len(getattr(mask, "shape", ())) > max(len(getattr(ids, "shape", ())), 2)


def pairwise_flags(mask: Any) -> dict[str, list[list[bool]]]:
    """Work out `FLAGS` from the first head. A mask that is no square array, such as flex attention's, gives none."""
    import numpy as np

    if isinstance(mask, Mapping):  # with one for each kind of layer
        return dict(mask) if set(mask) == set(FLAGS) else pairwise_flags(mask.get("full_attention"))
    if not hasattr(mask, "dtype") or len(mask.shape) < 3 or mask.shape[-1] != mask.shape[-2]:
        return {}
    mask = mask[:, 0] if mask.ndim == 4 else mask
    sees = mask > _HIDDEN if "float" in str(mask.dtype) else mask != 0
    sees = sees.cpu().numpy() if hasattr(sees, "cpu") else sees
    flags = (
        sees.diagonal(0, 1, 2),
        np.pad(sees.diagonal(-1, 1, 2), ((0, 0), (1, 0))),
        sees.any(2) & (sees.argmax(2) < np.arange(sees.shape[1])),
        np.pad(sees.diagonal(1, 1, 2), ((0, 0), (0, 1))),
    )
    return {name: each.tolist() for name, each in zip(FLAGS, flags)}  # noqa: B905
