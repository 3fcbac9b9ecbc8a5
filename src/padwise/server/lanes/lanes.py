"""Run work in the lane for its size: a thread for small work, and one process each for larger and the largest.

A thread would not do for large work. Parsing, validating and rendering hold the interpreter's lock, for which the
event loop and the model's thread would then wait.
"""

import asyncio
import pickle
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from padwise.errors import PadwiseWarning
from padwise.server.api_error import cause_of
from padwise.server.fair_queue import FairQueue
from padwise.server.lanes.worker import Job, Worker
from padwise.server.wire.served_model import ServedModel
from padwise.server.wire.sizes import LARGE, SMALL, TINY

Result = TypeVar("Result")

_NOTICEABLE = 0.005  # seconds


class Lanes:
    """Runs work by its size. Work is a module's function, which gets the `ServedModel` and then its own arguments."""

    def __init__(self, model: ServedModel) -> None:
        self._model, self._rest = model, 0.0
        try:
            pickled = pickle.dumps(model)
        except Exception as error:  # such as a pre-tokenizer that is written in Python
            message = f"The tokenizer cannot be copied to a process ({cause_of(error)}), so large bodies slow others."
            warnings.warn(message, PadwiseWarning, stacklevel=1)
            self._workers = []
            runners = [self._run_here] * 2
        else:
            self._workers = [Worker(pickled), Worker(pickled)]
            runners = [worker.run for worker in self._workers]
        self._lanes = [_Lane(run) for run in (self._run_and_rest, *runners)]

    async def run(self, size: int, function: Callable[..., Result], *arguments: Any) -> Result:
        result: Result = await self._lanes[(size > SMALL) + (size > LARGE)].run((function, arguments), size)
        return result

    async def write(self, size: int, function: Callable[..., Result], *arguments: Any) -> Result:
        """Run work whose size is certain, and which can therefore be done on the spot if it is tiny."""
        return function(self._model, *arguments) if size <= TINY else await self.run(size, function, *arguments)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _run_here(self, job: Job) -> Any:
        function, arguments = job
        return function(self._model, *arguments)

    def _run_and_rest(self, job: Job) -> Any:
        """Run a job, and rest as long before the next, so that the model's thread gets half of the time or more."""
        if (left := self._rest - time.monotonic()) > 0:
            time.sleep(left)
        start = time.thread_time()
        try:
            return self._run_here(job)
        finally:
            if (took := time.thread_time() - start) > _NOTICEABLE:
                self._rest = time.monotonic() + took


class _Lane:
    """Runs one job at a time, in a fair order. A job that is cancelled while it waits is dropped."""

    def __init__(self, run: Callable[[Job], Any]) -> None:
        self._run, self._thread = run, ThreadPoolExecutor(1)
        self._queue = FairQueue[asyncio.Future[Any]]()
        self._jobs: dict[asyncio.Future[Any], Job] = {}
        self._running: asyncio.Task[None] | None = None

    async def run(self, job: Job, size: int) -> Any:
        outcome = asyncio.get_running_loop().create_future()
        self._jobs[outcome] = job
        self._queue.put(outcome, size)
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._run_while_busy())
        try:
            return await outcome
        finally:
            del self._jobs[outcome], outcome  # an error's traceback would keep it, and it the error, in a cycle

    async def _run_while_busy(self) -> None:
        while self._queue:
            if (outcome := self._queue.pop()).cancelled():
                continue
            running = asyncio.get_running_loop().run_in_executor(self._thread, self._run, self._jobs[outcome])
            await asyncio.wait([running])
            error = running.exception()
            if outcome.cancelled():
                continue
            if error is None:
                outcome.set_result(running.result())
            else:  # a panic in Rust is no `Exception`
                outcome.set_exception(error if isinstance(error, Exception) else RuntimeError(cause_of(error)))
