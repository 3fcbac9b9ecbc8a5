"""Pool a whole batch where its states lie, as `steps` does for each row. Only the vectors go to the host."""

import torch
from torch import Tensor


def pool_on_device(states: Tensor, mask: Tensor, modes: tuple[str, ...], skipped: int) -> Tensor:
    """Turn [rows, width, size] into a float32 vector for each row, leaving out each row's first `skipped` tokens."""
    places = mask.cumsum(1) * mask  # of each token in its row, from 1
    return torch.cat([_pooled(states, places, mode, skipped) for mode in modes], 1)


def _pooled(states: Tensor, places: Tensor, mode: str, skipped: int) -> Tensor:
    is_pooled, lengths = (places > skipped)[..., None], places.amax(1, keepdim=True)
    if mode in ("cls", "lasttoken"):
        place = lengths if mode == "lasttoken" else torch.where(skipped < lengths, skipped + 1, 1)
        chosen = states[torch.arange(len(states), device=states.device), (places == place).byte().argmax(1)].float()
        return chosen if mode == "cls" else chosen.where(skipped < lengths, 0)
    if mode == "max":
        return states.where(is_pooled, -torch.inf).amax(1).float()
    weights = is_pooled * places[..., None].float() if mode == "weightedmean" else is_pooled
    kept = states.where(is_pooled, 0)  # A pad's state may be NaN.
    total = (kept * weights if mode == "weightedmean" else kept).sum(1, dtype=torch.float32)
    count = weights.sum(1).clamp(min=1)
    return total / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)
