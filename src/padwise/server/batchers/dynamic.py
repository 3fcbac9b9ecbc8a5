"""Gather the inputs of many requests into batches, by a token budget and a short wait."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any, NamedTuple

from padwise.encoding.example import Example
from padwise.records.record import Tokenized
from padwise.runtime.pooling.runner import PooledOutput
from padwise.server.api_error import ApiError
from padwise.server.metrics import Metrics


class _Input(NamedTuple):
    record: Tokenized
    arrived: float
    output: asyncio.Future[PooledOutput]


class DynamicBatcher:
    def __init__(
        self,
        run: Callable[[list[Any]], list[PooledOutput]],
        thread: Executor,
        metrics: Metrics,
        budget: int,
        wait: float,
    ) -> None:
        self._run, self._thread, self._metrics, self._budget, self._wait = run, thread, metrics, budget, wait
        self._queue: deque[_Input] = deque()
        self._tokens, self._is_full = 0, asyncio.Event()
        self._running: asyncio.Task[None] | None = None
        metrics.queue_depth.set_function(lambda: len(self._queue))

    async def vectors(self, examples: Sequence[Example]) -> list[Any]:
        """If this is cancelled, its inputs that still wait are never run."""
        loop, now = asyncio.get_running_loop(), time.monotonic()
        inputs = [_Input(Tokenized(e.input_ids, None, e.token_type_ids), now, loop.create_future()) for e in examples]
        self._queue += sorted(inputs, key=_length)
        self._tokens += sum(map(_length, inputs))
        if self._tokens >= self._budget:
            self._is_full.set()
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._run_while_busy())
        outputs = await asyncio.gather(*(each.output for each in inputs))
        for error in filter(None, (output.error for output in outputs)):
            raise ApiError(f"An input failed: {error}.", status=500)
        return [output.vector for output in outputs]

    async def _run_while_busy(self) -> None:
        while self._queue:
            if self._tokens < self._budget and (left := self._queue[0].arrived + self._wait - time.monotonic()) > 0:
                self._is_full.clear()
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._is_full.wait(), left)
            batch = self._take()
            self._metrics.count_batch(list(map(_length, batch)))
            records = [each.record for each in batch]
            outputs = await asyncio.get_running_loop().run_in_executor(self._thread, self._outputs, records)
            for each, output in zip(batch, outputs, strict=True):
                if not each.output.cancelled():
                    each.output.set_result(output)

    def _take(self) -> list[_Input]:
        batch, room = list[_Input](), self._budget
        while self._queue and (not batch or _length(self._queue[0]) <= room):
            self._tokens -= _length(each := self._queue.popleft())
            if not each.output.cancelled():
                batch.append(each)
                room -= _length(each)
        return batch

    def _outputs(self, records: list[Tokenized]) -> list[PooledOutput]:
        """A batch that fails is run again one by one, so that only the input at fault does."""
        try:
            return self._run(records)
        except Exception:
            if len(records) > 1:
                return [output for record in records for output in self._outputs([record])]
            logging.getLogger("padwise").exception("The model failed on an input.")
            return [PooledOutput(None, "the model raised an error")]


def _length(each: _Input) -> int:
    return len(each.record.input_ids)
