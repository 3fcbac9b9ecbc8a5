"""Choose one request's next token. It has its own random numbers, so its batch mates do not matter."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from padwise.errors import RecordError
from padwise.runtime.generation.request import SamplingParams

Logits = NDArray[np.float32]


def choose(logits: Logits, seen: Sequence[int], settings: SamplingParams, random: np.random.Generator) -> int:
    """The settings apply in transformers' order: the penalty, the temperature, top-k, top-p, then min-p."""
    if (penalty := settings.repetition_penalty) != 1:
        logits, ids = logits.copy(), [each for each in set(seen) if each < len(logits)]
        logits[ids] = np.where(logits[ids] < 0, logits[ids] * penalty, logits[ids] / penalty)
    best = int(logits.argmax())  # a NaN, if there is one
    if not np.isfinite(logits[best]):
        raise RecordError("the model's output is not a number. Run it in float32 or bfloat16, and check its weights")
    if settings.temperature == 0:
        return best
    candidates, weights = weigh(logits, settings)
    running = weights.cumsum()
    return int(candidates[np.searchsorted(running, random.random() * running[-1], side="right")])


def weigh(logits: Logits, settings: SamplingParams) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The ids that can be drawn, and their odds. They stay in order of id, so that rounding cannot reorder them."""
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


def log_probabilities(logits: Logits, token: int, alternatives: int) -> tuple[float, dict[int, float]]:
    """The token's own, and those of the likeliest tokens, the best first."""
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum(dtype=np.float64))
    best = np.argpartition(-logits, min(alternatives, len(logits) - 1))[:alternatives].tolist()
    return float(logprobs[token]), {each: float(logprobs[each]) for each in sorted(best, key=lambda i: -logits[i])}
