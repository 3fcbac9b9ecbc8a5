"""Step a `Generator` for as long as it has requests, and hand each update to the request that waits for it."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

from padwise.runtime.generation.generator import Generator
from padwise.runtime.generation.request import Completion, Update
from padwise.server.api_error import ApiError
from padwise.server.metrics import Metrics


@dataclass
class _Request:
    mail: asyncio.Queue[Update]
    unsent: deque[tuple[int, list[int], Mapping[str, Any]]]  # each choice's index, prompt and settings
    arrived: float | None  # None once it has a token


class ContinuousBatcher:
    """All but the model's step runs on the event loop, and so needs no lock."""

    def __init__(self, generator: Generator, thread: Executor, metrics: Metrics) -> None:
        self.generator, self._thread, self._metrics = generator, thread, metrics
        self._waiters: dict[int, tuple[_Request, int]] = {}  # by the generator's number, with the choice
        self._stepping: asyncio.Task[None] | None = None
        metrics.queue_depth.set_function(lambda: generator.load.waiting)
        metrics.cache_use.set_function(lambda: generator.load.cache_use)

    def submit(self, choices: Sequence[tuple[list[int], Mapping[str, Any]]], state: Any) -> AsyncIterator[Update]:
        """Updates in which `request` is an index into `choices`. What is unfinished ends with the HTTP request."""
        request = _Request(asyncio.Queue(), deque((n, *choice) for n, choice in enumerate(choices)), state.arrived)
        state.cleanup.callback(self._cancel, request)
        # The rest go to the back of the queue as these end, so that a large request takes turns with the others.
        for _ in range(self.generator.max_batch_size):
            self._send_next(request)
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_while_busy())
        return _until_finished(request.mail, len(choices))

    def _send_next(self, request: _Request) -> None:
        if request.unsent:
            choice, ids, settings = request.unsent.popleft()
            self._waiters[self.generator.add(ids, **settings)] = request, choice

    def _cancel(self, request: _Request) -> None:
        request.unsent.clear()
        for number in [number for number, (owner, _) in self._waiters.items() if owner is request]:
            self.generator.cancel(number)

    async def _step_while_busy(self) -> None:
        while self.generator.is_busy:
            try:
                updates = await asyncio.get_running_loop().run_in_executor(self._thread, self.generator.step)
            except Exception:  # such as running out of memory: the server outlives the requests in it
                logging.getLogger("padwise").exception("A step of the model failed.")
                failure = Completion("", [], "error", [], "the model failed. Send the request again")
                updates = [Update(number, "", [], failure) for number in self._waiters]
                for number in self._waiters:
                    self.generator.cancel(number)
            self._metrics.count_batch(self.generator.load.batch if any(u.token_ids for u in updates) else ())
            for update in updates:
                if waiter := self._waiters.get(update.request):
                    request, choice = waiter
                    self._count(update, request)
                    request.mail.put_nowait(replace(update, request=choice))
                    if update.completion:
                        del self._waiters[update.request]
                        self._send_next(request)

    def _count(self, update: Update, request: _Request) -> None:
        metrics = self._metrics
        if update.token_ids and request.arrived is not None:
            metrics.first_token.observe(time.monotonic() - request.arrived)
            request.arrived = None
        metrics.tokens.labels("out").inc(len(update.token_ids))
        if self.generator.vocabulary.unk_id in update.token_ids:
            metrics.unk_tokens.labels("out").inc()
        if update.completion:
            metrics.finished.labels(update.completion.finish_reason).inc()


async def _until_finished(mail: asyncio.Queue[Update], unfinished: int) -> AsyncIterator[Update]:
    while unfinished:
        update = await mail.get()
        if update.completion and update.completion.error:
            raise ApiError(f"Generation failed: {update.completion.error}.", status=500)
        unfinished -= update.completion is not None
        yield update
