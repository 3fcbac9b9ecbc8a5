"""One request on its way: from each step's logits to its next token, its text and its end."""

import zlib
from collections.abc import Callable

import numpy as np

from padwise.errors import RecordError
from padwise.runtime.generation.detokenizer import TextStream
from padwise.runtime.generation.request import Completion, FinishReason, SamplingParams, Update
from padwise.runtime.generation.sampling import Logits, choose, log_probabilities
from padwise.runtime.generation.scheduler import Sequence


class RequestState:
    def __init__(
        self, request: int, prompt: list[int], settings: SamplingParams, room: int, decode: Callable[[list[int]], str]
    ) -> None:
        self.request, self.sequence = request, Sequence(list(prompt))
        self.most_tokens = min(settings.max_new_tokens or room, room)
        self._prompt, self._settings = prompt, settings
        # The prompt is part of the seed, or every row of a seeded run would make the same draws.
        seed = None if settings.seed is None else [zlib.crc32(np.array(prompt, "<i8").tobytes()), settings.seed]
        self._random = np.random.default_rng(seed)
        self._stream = TextStream(decode, settings.stop)
        self._logprobs: list[tuple[float, dict[int, float]]] = []

    @property
    def has_started(self) -> bool:
        return len(self.sequence.tokens) > len(self._prompt)

    def advance(self, logits: Logits, *, penalise_prompt: bool) -> Update:
        settings, tokens = self._settings, self.sequence.tokens
        try:
            token = choose(logits, tokens if penalise_prompt else tokens[len(self._prompt) :], settings, self._random)
        except RecordError as error:
            return self.finish("error", str(error))
        tokens.append(token)
        if settings.logprobs is not None:
            self._logprobs.append(log_probabilities(logits, token, settings.logprobs))

        is_stop, is_full = token in settings.stop_ids, len(tokens) - len(self._prompt) == self.most_tokens
        text = self._stream.push(None if is_stop else token, is_last=is_stop or is_full)
        reason: FinishReason | None = "stop" if is_stop or self._stream.has_stopped else "length" if is_full else None
        logprob, best = self._logprobs[-1] if self._logprobs else (None, None)
        return Update(self.request, text, [token], reason and self._completion(reason), logprob, best)

    def finish(self, reason: FinishReason, error: str | None = None) -> Update:
        return Update(self.request, self._stream.push(None, is_last=True), [], self._completion(reason, error))

    def _completion(self, reason: FinishReason, error: str | None = None) -> Completion:
        logprobs = None if self._settings.logprobs is None else [own for own, _ in self._logprobs]
        alternatives = [best for _, best in self._logprobs] if self._settings.logprobs else None
        generated = self.sequence.tokens[len(self._prompt) :]
        return Completion(self._stream.text, generated, reason, self._prompt, error, logprobs, alternatives)
