"""One request on its way: from each chosen token to its text and its end."""

import zlib
from collections.abc import Hashable
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from padwise.encoding.detokenizer import TextStream
from padwise.encoding.replies.stream import ReplyStream, joined
from padwise.runtime.generation.logits_processors import LogitsProcessors
from padwise.runtime.generation.request import Completion, FinishReason, SamplingParams, Update
from padwise.runtime.generation.sampling import Draw
from padwise.runtime.logprobs import Logprob, log_probabilities
from padwise.runtime.paged.sequence import Sequence


class RequestState:
    def __init__(
        self,
        request: int,
        prompt: list[int],
        client: Hashable,
        settings: SamplingParams,
        room: int,
        stream: TextStream,
        reply: ReplyStream | None,
    ) -> None:
        self.request, self.settings = request, settings
        self.sequence = Sequence(list(prompt), client, scores_prompt=settings.prompt_logprobs is not None)
        self.most_tokens = room if settings.max_new_tokens is None else min(settings.max_new_tokens, room)
        self._prompt, self._stream, self._reply = prompt, stream, reply
        # The prompt is part of the seed, or every row of a seeded run would make the same draws.
        seed = None if settings.seed is None else [zlib.crc32(np.array(prompt, "<i8").tobytes()), settings.seed]
        self._random = np.random.default_rng(seed)
        self._logprobs: list[Logprob] = []
        self._prompt_logprobs: list[Logprob] = []
        self.processors: LogitsProcessors | None = None

    @property
    def generated(self) -> list[int]:
        return self.sequence.tokens[len(self._prompt) :]

    def forget_cache(self) -> None:
        """Have the sequence computed from its start, and its prompt scored anew unless the scores were given out."""
        self.sequence.blocks, self.sequence.cached = [], 0
        if self.settings.prompt_logprobs is not None and not self.generated:
            self.sequence.unscored, self._prompt_logprobs = range(len(self._prompt) - 1), []

    def draw(self, decoder_start: int | None) -> Draw:
        """Describe the next draw. As in transformers, the penalty counts any `decoder_start` in the prompt's place."""
        if self.processors:  # which have applied the settings
            return Draw((), SamplingParams(temperature=float(self.settings.temperature > 0)), self._random)
        seen = self.sequence.tokens if decoder_start is None else [decoder_start, *self.generated]
        return Draw(seen, self.settings, self._random)

    def score_prompt(self, logits: Tensor) -> None:
        """Score the prompt's tokens from the logits at its next unscored positions."""
        unscored = self.sequence.unscored
        tokens = self._prompt[unscored.start + 1 : unscored.start + 1 + len(logits)]
        self._prompt_logprobs += log_probabilities(logits, tokens, self.settings.prompt_logprobs or 0)
        self.sequence.unscored = unscored[len(logits) :]

    def advance(self, token: int, logprob: Logprob | None) -> Update:
        settings, tokens = self.settings, self.sequence.tokens
        generated = len(tokens) + 1 - len(self._prompt)
        is_stop, is_full = token in settings.stop_ids, generated == self.most_tokens
        text = self._stream.push(None if is_stop else token, is_last=is_stop or is_full)
        tokens.append(token)
        delta = self._reply.feed(token) if self._reply else None
        update = Update(self.request, text, [token], delta=delta, **self._of_prompt() if generated == 1 else {})
        if logprob and settings.logprobs is not None:
            self._logprobs.append(Logprob(logprob.own, dict(islice(logprob.top.items(), settings.logprobs))))
            update = replace(update, logprob=logprob.own, top_logprobs=self._logprobs[-1].top)
        was_forced = is_full and self.processors is not None and self.processors.forces_end
        if (is_stop and not was_forced) or self._stream.has_stopped:
            return self._ended(update, "stop")
        return self._ended(update, "length") if is_full else update

    def finish(self, reason: FinishReason, error: str | None = None) -> Update:
        text, is_first = self._stream.push(None, is_last=True), len(self.sequence.tokens) == len(self._prompt)
        return self._ended(Update(self.request, text, [], **self._of_prompt() if is_first else {}), reason, error)

    def _of_prompt(self) -> dict[str, Any]:
        if self.settings.prompt_logprobs is None or self.sequence.unscored:
            return {}
        top = [None, *(each.top for each in self._prompt_logprobs)] if self.settings.prompt_logprobs else None
        return {"prompt_logprobs": [None, *(each.own for each in self._prompt_logprobs)], "prompt_top_logprobs": top}

    def _ended(self, update: Update, reason: FinishReason, error: str | None = None) -> Update:
        """Give the last update its completion, and the rest of the message."""
        delta, message = update.delta, None
        if self._reply:
            delta = joined(delta or {}, self._reply.finish(has_stopped=reason == "stop"))
            message = self._reply.message
        logprobs = None if self.settings.logprobs is None else [each.own for each in self._logprobs]
        top = [each.top for each in self._logprobs] if self.settings.logprobs else None
        text, ids = self._stream.text, self.generated
        completion = Completion(text, ids, reason, self._prompt, error, logprobs, top, **self._of_prompt())
        return replace(update, completion=replace(completion, message=message), delta=delta)
