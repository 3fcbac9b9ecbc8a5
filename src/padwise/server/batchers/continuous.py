"""Step a `Generator` for as long as it has requests, and hand each update to the request that waits for it."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Any

from padwise.runtime.generation.generator import Generator
from padwise.runtime.generation.prompts import ChatFacts, EncodedPrompt
from padwise.runtime.generation.request import Completion, Update
from padwise.server.api_error import ApiError, cause_of
from padwise.server.metrics import Metrics
from padwise.server.wire.encoding import Ids

_TOKENS_AT_A_TIME = 2**15  # that one request adds between two steps; the generator looks at each


@dataclass(eq=False)
class _Request:
    """The generator's `client`: requests share its slots and its steps, however many choices each has."""

    mail: asyncio.Queue[Update]
    unsent: deque[tuple[int, Ids, Mapping[str, Any]]]  # each choice's index, prompt and settings
    arrived: float | None  # None once it has a token
    chat: ChatFacts | None
    sent: set[int] = field(default_factory=set)  # the generator's numbers for its unfinished choices


class ContinuousBatcher:
    """Feeds a `Generator`. All but the model's step runs on the event loop, and so needs no lock."""

    def __init__(self, generator: Generator, thread: Executor, metrics: Metrics) -> None:
        self._generator, self._thread, self._metrics = generator, thread, metrics
        self._with_unsent: list[_Request] = []
        self._waiters: dict[int, tuple[_Request, int]] = {}  # by the generator's number, with the choice
        self._stepping: asyncio.Task[None] | None = None
        metrics.queue_depth.set_function(
            lambda: generator.load.waiting + sum(len(each.unsent) for each in self._with_unsent)
        )
        metrics.cache_use.set_function(lambda: generator.load.cache_use)

    def submit(
        self, choices: Sequence[tuple[Ids, Mapping[str, Any]]], state: Any, chat: ChatFacts | None = None
    ) -> AsyncIterator[Update]:
        """Start the choices, which end with the HTTP request. Each update's `request` is an index into them."""
        request = _Request(
            asyncio.Queue(), deque((n, *choice) for n, choice in enumerate(choices)), state.arrived, chat
        )
        state.cleanup.callback(self._cancel, request)
        self._with_unsent.append(request)
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_while_busy())
        return _until_finished(request.mail, len(choices))

    def _send_some(self, request: _Request) -> None:
        tokens = 0
        while request.unsent and len(request.sent) < self._generator.max_batch_size and tokens < _TOKENS_AT_A_TIME:
            choice, ids, settings = request.unsent.popleft()
            number = self._generator.add(EncodedPrompt(ids.tolist(), request.chat), client=request, **settings)
            self._waiters[number] = request, choice
            request.sent.add(number)
            tokens += len(ids)

    def _cancel(self, request: _Request) -> None:
        request.unsent.clear()
        for number in request.sent:
            self._generator.cancel(number)

    async def _step_while_busy(self) -> None:
        while self._with_unsent or self._generator.is_busy:
            for request in self._with_unsent:
                self._send_some(request)
            self._with_unsent = [request for request in self._with_unsent if request.unsent]
            updates = await self._step()
            self._metrics.count_batch(self._generator.load.batch if any(u.token_ids for u in updates) else ())
            for update in updates:
                if waiter := self._waiters.get(update.request):
                    request, choice = waiter
                    self._count(update, request)
                    request.mail.put_nowait(replace(update, request=choice))
                    if update.completion:
                        del self._waiters[update.request]
                        request.sent.remove(update.request)

    async def _step(self) -> list[Update]:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, self._generator.step)
        except Exception as error:  # one that the generator could blame on no request: the server outlives it
            logging.getLogger("padwise").exception("A step of the model failed.")
            failure = Completion("", [], "error", [], f"{cause_of(error)}. Send the request again")
            for number in self._waiters:
                self._generator.cancel(number)
            return [Update(number, "", [], failure) for number in self._waiters]

    def _count(self, update: Update, request: _Request) -> None:
        metrics = self._metrics
        if update.token_ids and request.arrived is not None:
            metrics.first_token.observe(time.monotonic() - request.arrived)
            request.arrived = None
        metrics.tokens.labels("out").inc(len(update.token_ids))
        if self._generator.vocabulary.unk_id in update.token_ids:
            metrics.unk_tokens.labels("out").inc()
        if update.completion:
            metrics.finished.labels(update.completion.finish_reason).inc()


async def _until_finished(mail: asyncio.Queue[Update], unfinished: int) -> AsyncIterator[Update]:
    while unfinished:
        update = await mail.get()
        if update.completion and update.completion.error:
            raise ApiError(f"Choice {update.request} failed: {update.completion.error}.", status=500)
        unfinished -= update.completion is not None
        yield update
