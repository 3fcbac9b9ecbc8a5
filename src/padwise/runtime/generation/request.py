"""What a caller asks of a `Generator`, and what comes back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

from padwise.errors import RecordError

FinishReason = Literal["stop", "length", "error", "cancelled"]


@dataclass(frozen=True)
class SamplingParams:
    """How to choose one request's tokens, and when to stop."""

    max_new_tokens: int | None = None  # None: until the context or the cache is full
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_ids: Sequence[int] = ()
    logprobs: int | None = None  # how many alternatives to give beside each token's own
    prompt_logprobs: int | None = None  # the same for the prompt's tokens

    def changed(self, changes: Mapping[str, Any]) -> "SamplingParams":
        """Return a copy with each change that is not None. Raises `RecordError` for one unknown or out of range."""
        given = {name: value for name, value in changes.items() if value is not None}
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]]
        for name, value in given.items():
            if name not in _VALID:
                raise RecordError(f"there is no setting {name!r}. Use {', '.join(SAMPLING_PARAM_NAMES)}")
            is_valid, expected = _VALID[name]
            if not is_valid(value):
                raise RecordError(f"{name} is {value!r:.40}, and should be {expected}")
        return replace(self, **given)


def asks_for_draws(given: Mapping[str, Any]) -> bool:
    """Say whether the settings filter the tokens to draw. Without a temperature, they sample a greedy model at 1."""
    return bool(given.get("top_k") or given.get("min_p") or given.get("top_p") not in (None, 1))


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _is_number(value: Any, most: float = 1e30) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and not value < 0 and value <= most


def _is_list_of(test: Callable[[Any], Any]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list | tuple) and all(map(test, value))


SAMPLING_PARAM_NAMES = tuple(field.name for field in fields(SamplingParams))
_VALID: dict[str, tuple[Callable[[Any], bool], str]] = {
    "max_new_tokens": (_is_whole, "a whole number from 0"),
    "temperature": (_is_number, "0 or more"),
    "top_k": (_is_whole, "a whole number from 0"),
    "top_p": (lambda value: _is_number(value, 1) and value > 0, "above 0 and at most 1"),
    "min_p": (lambda value: _is_number(value, 1), "from 0 to 1"),
    "repetition_penalty": (lambda value: _is_number(value) and value > 0, "above 0"),
    "seed": (_is_whole, "a whole number from 0"),
    "stop": (_is_list_of(lambda text: isinstance(text, str) and text), "a text, or a list of texts, none empty"),
    "stop_ids": (_is_list_of(_is_whole), "a list of ids"),
    "logprobs": (lambda value: _is_whole(value) and value <= 100, "a whole number from 0 to 100"),
    "prompt_logprobs": (lambda value: _is_whole(value) and value <= 100, "a whole number from 0 to 100"),
}


@dataclass(frozen=True)
class Completion:
    """One prompt's answer.

    Attributes:
        text: The answer without special tokens, and up to any stop string.
        token_ids: Its ids, with the stop id that ended it.
        finish_reason: "stop", "length", "error" or "cancelled".
        prompt_ids: The prompt as the model saw it.
        error: Why the prompt could not be run. None if it could.
        logprobs: If asked for, each token's log-probability, before any sampling setting applies.
        top_logprobs: If asked for, the likeliest ids at each step, with their log-probabilities.
        prompt_logprobs: If asked for, the log-probability of each of the prompt's tokens. The first has None.
        prompt_top_logprobs: If asked for, the likeliest ids in the place of each of those.
        message: For a chat, the answer as `SafeTokenizer.parse_reply` reads it: with its reasoning and its tool calls.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_ids: list[int]
    error: str | None = None
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    message: dict[str, Any] | None = None


@dataclass(frozen=True)
class Update:
    """What a step added to one request. A request's last update has its completion.

    Attributes:
        request: The number that `add` gave, or in `stream` the prompt's index.
        text: The new text. Some is held back while it could be half a character, or the start of a stop string.
        token_ids: The new ids.
        completion: The whole answer, if the request has ended.
        logprob: If asked for, the new token's log-probability.
        top_logprobs: If asked for, the likeliest ids, with their log-probabilities.
        prompt_logprobs: In a request's first update, as in its completion.
        prompt_top_logprobs: In a request's first update, as in its completion.
        delta: For a chat, what its message has gained, as `ReplyStream` gives it.
    """

    request: int
    text: str
    token_ids: list[int]
    completion: Completion | None = None
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    delta: dict[str, Any] | None = None


class Load(NamedTuple):
    batch: list[int]  # the lengths of the sequences that last got a token
    waiting: int  # sequences that have no place in the batch yet
    cache_use: float  # a share of the cache's blocks
