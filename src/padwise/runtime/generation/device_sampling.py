"""Choose a whole batch's tokens where its logits lie, as `sampling` does for each row. Only ids go to the host."""

from collections.abc import Sequence

import torch
from torch import Tensor

from padwise.runtime.generation.sampling import NO_TOKEN, Draw


def choose_on_device(logits: Tensor, draws: Sequence[Draw]) -> list[int]:
    logits = _penalised(logits.float(), draws)
    peaks, tokens = logits.max(-1)
    if rows := [row for row, draw in enumerate(draws) if draw.settings.temperature]:
        sampled = torch.tensor(rows, device=logits.device)
        tokens[sampled] = _sample(
            (logits[sampled] - peaks[sampled, None]).nan_to_num(0, neginf=-torch.inf), [draws[row] for row in rows]
        )
    chosen: list[int] = tokens.where(peaks.isfinite(), NO_TOKEN).tolist()
    return chosen


def _penalised(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    places = [
        (row, token)
        for row, draw in enumerate(draws)
        if draw.settings.repetition_penalty != 1
        for token in set(draw.seen)
        if token < logits.shape[1]
    ]
    if not places:
        return logits
    rows, tokens = torch.tensor(places, device=logits.device).T
    seen, penalty = logits[rows, tokens], logits.new_tensor([each.settings.repetition_penalty for each in draws])[rows]
    return logits.index_put((rows, tokens), torch.where(seen < 0, seen * penalty, seen / penalty))


def _sample(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Draw a token from each row of logits, whose largest must be 0."""
    size, settings = logits.shape[1], [draw.settings for draw in draws]
    dtype = torch.float32 if logits.device.type == "mps" else torch.float64
    numbers = [(each.temperature, each.top_p, each.min_p, random.random()) for _, each, random in draws]
    temperature, top_p, min_p, uniform = torch.tensor(numbers, dtype=dtype, device=logits.device).T[..., None]
    weights = (logits / temperature).exp()
    top_k = [min(each.top_k or size, size) for each in settings]
    # Sorting is the dear part, so only as many are sorted as some row's filters need.
    if needed := [k for k, each in zip(top_k, settings, strict=True) if k < size or each.top_p < 1]:
        counts = torch.tensor(top_k, device=logits.device)[:, None]
        descending = logits.topk(max(needed)).values
        least = descending.gather(1, counts.clamp(max=max(needed)) - 1).where(counts < size, -torch.inf)
        weights = weights.where(logits >= least, 0)
        running = (descending / temperature).exp().cumsum(1)
        last = torch.searchsorted(running, top_p * weights.sum(1, keepdim=True)).clamp(max=max(needed) - 1)
        weights = weights.where((logits >= descending.gather(1, last)) | (top_p == 1), 0)
    running = weights.where(weights >= min_p, 0).cumsum(1)
    return torch.searchsorted(running, uniform * running[:, -1:], right=True)[:, 0]
