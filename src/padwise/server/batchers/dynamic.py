"""Gather the inputs of many requests into batches, by a token budget and a short wait. Requests take turns."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from padwise.records.record import Tokenized
from padwise.runtime.pooling.runner import PooledOutput
from padwise.server.api_error import ApiError, cause_of
from padwise.server.fair_queue import FairQueue
from padwise.server.metrics import Metrics
from padwise.server.wire.encoding import input_name
from padwise.server.wire.pooling import Input


@dataclass(eq=False)
class _Request:
    inputs: Sequence[Input]
    param: str
    turns: deque[list[int]]  # the inputs still to run, by index, in lists that each fit a batch
    vectors: list[Any]
    arrived: float
    done: asyncio.Future[None]

    def tokens(self, turn: Sequence[int]) -> int:
        return sum(len(self.inputs[index].ids) for index in turn)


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
        self._queue = FairQueue[_Request]()  # each request once, with the size of its next turn
        self._requests: dict[_Request, None] = {}  # the oldest first
        self._tokens, self._is_full = 0, asyncio.Event()
        self._running: asyncio.Task[None] | None = None
        metrics.queue_depth.set_function(lambda: sum(len(turn) for each in self._requests for turn in each.turns))

    async def vectors(self, inputs: Sequence[Input], param: str) -> list[Any]:
        """Return each input's vector. If this is cancelled, the inputs that still wait are never run."""
        done = asyncio.get_running_loop().create_future()
        request = _Request(inputs, param, self._turns(inputs), [None] * len(inputs), time.monotonic(), done)
        self._requests[request] = None
        self._enqueue(request)
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._run_while_busy())
        try:
            await done
        finally:
            del self._requests[request]
        return request.vectors

    def _turns(self, inputs: Sequence[Input]) -> deque[list[int]]:
        turns, room = deque[list[int]](), 0
        for length, index in sorted((len(each.ids), index) for index, each in enumerate(inputs)):
            if length > room:
                turns.append([])
                room = self._budget
            turns[-1].append(index)
            room -= length
        return turns

    def _enqueue(self, request: _Request) -> None:
        tokens = request.tokens(request.turns[0])
        self._queue.put(request, tokens)
        self._tokens += tokens
        if self._tokens >= self._budget:
            self._is_full.set()

    async def _run_while_busy(self) -> None:
        while self._queue:
            oldest = next((each.arrived for each in self._requests), 0.0)
            if self._tokens < self._budget and (left := oldest + self._wait - time.monotonic()) > 0:
                self._is_full.clear()
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._is_full.wait(), left)
            if not (batch := self._take()):
                continue
            inputs = [request.inputs[index] for request, turn in batch for index in turn]
            self._metrics.count_batch([len(each.ids) for each in inputs])
            outputs = iter(await asyncio.get_running_loop().run_in_executor(self._thread, self._outputs, inputs))
            for request, turn in batch:
                self._record(request, {index: next(outputs) for index in turn})

    def _take(self) -> list[tuple[_Request, list[int]]]:
        batch, room = list[tuple[_Request, list[int]]](), self._budget
        while self._queue and (not batch or self._queue.next_size <= room):
            tokens, request = self._queue.next_size, self._queue.pop()
            self._tokens -= tokens
            if not request.done.cancelled():
                batch.append((request, request.turns.popleft()))
                room -= tokens
        return batch

    def _record(self, request: _Request, outputs: dict[int, PooledOutput]) -> None:
        if request.done.cancelled():
            return
        for index, output in outputs.items():
            if output.error:
                name = input_name(request.param, index, len(request.inputs))
                request.done.set_exception(ApiError(f"{name} failed: {output.error}.", status=500, param=request.param))
                return
            request.vectors[index] = output.vector
        if request.turns:
            self._enqueue(request)
        else:
            request.done.set_result(None)

    def _outputs(self, inputs: Sequence[Input]) -> list[PooledOutput]:
        """Run a batch. If it fails, run its inputs one by one, so that only the input at fault fails."""
        try:
            return self._run(list(map(_as_record, inputs)))
        except Exception as error:
            if len(inputs) > 1:
                return [output for each in inputs for output in self._outputs([each])]
            logging.getLogger("padwise").exception("The model failed on an input.")
            return [PooledOutput(None, f"the model raised {cause_of(error)}")]


def _as_record(given: Input) -> Tokenized:
    return Tokenized(given.ids.tolist(), None, None if given.type_ids is None else given.type_ids.tolist())
