"""Choose each request's next token, row by row. It has its own random numbers, so its batch mates do not matter."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from padwise.runtime.generation.request import SamplingParams

Logits = NDArray[np.float32]
NO_TOKEN = -1  # chosen from logits that are not numbers


class Draw(NamedTuple):
    seen: Sequence[int]  # the tokens that a repetition penalty applies to
    settings: SamplingParams
    random: np.random.Generator


def choose_on_host(logits: Tensor, draws: Sequence[Draw]) -> list[int]:
    return [choose(row, *draw) for row, draw in zip(logits.float().numpy(), draws, strict=True)]


def choose(logits: Logits, seen: Sequence[int], settings: SamplingParams, random: np.random.Generator) -> int:
    """Choose a token. The settings apply in transformers' order: penalty, temperature, top-k, top-p, then min-p."""
    if (penalty := settings.repetition_penalty) != 1:
        logits, ids = logits.copy(), [each for each in set(seen) if each < len(logits)]
        logits[ids] = np.where(logits[ids] < 0, logits[ids] * penalty, logits[ids] / penalty)
    best = int(logits.argmax())  # a NaN, if there is one
    if not np.isfinite(logits[best]):
        return NO_TOKEN
    if settings.temperature == 0:
        return best
    candidates, weights = weigh(logits, settings)
    running = weights.cumsum()
    return int(candidates[np.searchsorted(running, random.random() * running[-1], side="right")])


def weigh(logits: Logits, settings: SamplingParams) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Return the ids that can be drawn and their odds, in order of id so that rounding cannot reorder them."""
    floor = np.partition(logits, -settings.top_k)[-settings.top_k] if 0 < settings.top_k < len(logits) else -np.inf
    ids = np.flatnonzero(logits >= floor)
    with np.errstate(over="ignore"):
        weights = np.exp((logits[ids] - logits.max()).astype(np.float64) / settings.temperature)
    least = settings.min_p
    if settings.top_p < 1:
        total = weights.sum()
        # All the tokens below this cannot add up to the share that is cut, so they need no sorting.
        descending = np.sort(weights[weights >= (1 - settings.top_p) * total / len(ids)])[::-1]
        last = min(int(np.searchsorted(descending.cumsum(), settings.top_p * total)), len(descending) - 1)
        least = max(least, descending[last])
    return ids[weights >= least], weights[weights >= least]
