"""What is recorded of a batch's sound and images: their sizes, and none of their values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...batch_keys import IMAGE_FEATURES, SOUND_FEATURES

_SHORTEST_PADDING = 3  # equal frames. Fewer may be the sound's own.


def is_speech(inputs: Mapping[str, Any]) -> bool:
    """Say whether a batch is sound, and not tokens with some sound among them."""
    has_tokens = inputs.get("input_ids") is not None or inputs.get("inputs_embeds") is not None
    return not has_tokens and any(inputs.get(key) is not None for key in SOUND_FEATURES)


def sound_in(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Describe the sound. Without a mask, a row's padding is the run of equal frames at its end."""
    import numpy as np

    key = next(key for key in SOUND_FEATURES if inputs.get(key) is not None)
    values = _on_host(inputs[key])
    mask = None if inputs.get("attention_mask") is None else _on_host(inputs["attention_mask"]) != 0
    values = values[..., None] if values.ndim == 2 else values
    if values.ndim != 3:
        raise ValueError(f"{key} is not an array with a row for each sound")
    frames = max(values.shape[1:]) if mask is None or mask.shape[-1] not in values.shape[1:] else mask.shape[-1]
    axis = 1 if values.shape[1] == frames else 2
    values = np.moveaxis(values, axis, 1)
    runs = (values == values[:, -1:]).all(2)[:, ::-1].cumprod(1).sum(1)
    unpadded = frames - np.where(runs >= _SHORTEST_PADDING, runs, 0)
    return {
        "key": key,
        "axis": axis,
        "frames": frames,
        "lengths": unpadded.tolist(),
        "masked_lengths": None if mask is None or mask.shape != values.shape[:2] else mask.sum(1).tolist(),
        "ends_in_zeros": (values[:, -1] == 0).all(1).tolist(),
    }


def count_images(inputs: Mapping[str, Any]) -> int | None:
    """Count a batch's images or tiles, if its pixels are stacked. Tiles of zeros only fill a row up."""
    pixels: Any = next((inputs[key] for key in IMAGE_FEATURES if inputs.get(key) is not None), None)
    axes = getattr(pixels, "ndim", 0)
    if axes == 5:
        return int((pixels != 0).reshape(*pixels.shape[:2], -1).any(-1).sum())
    return len(pixels) if axes == 4 else None


def _on_host(value: Any) -> Any:
    import numpy as np

    return np.asarray(value.detach().float().cpu() if hasattr(value, "detach") else value, np.float32)
