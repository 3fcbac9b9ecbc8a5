"""A process that runs jobs at a low priority. It starts with its first job, and again after it has died."""

import gc
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from padwise.server.api_error import ApiError, unexpected

Job = tuple[Callable[..., Any], tuple[Any, ...]]

_NICENESS = 10  # the model's threads wait for each other, so one that loses its core stalls them all
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import work; work()"


class Worker:
    def __init__(self, pickled_model: bytes) -> None:
        self._pickled_model = pickled_model
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False

    def run(self, job: Job) -> Any:
        """Send a job to the process, and wait for its result. Only one thread may call this."""
        try:
            process = self._process if self._process and self._process.poll() is None else self._start()
            assert process.stdin is not None
            assert process.stdout is not None
            pickle.dump(job, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            result = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError) as error:
            status = self._end()
            cause = "was killed, as happens when memory runs out" if status == -9 else f"ended with status {status}"
            message = f"The process that worked on this request {cause}. Send it again, or in smaller parts."
            raise ApiError(message, status=500) from error
        if isinstance(result, ApiError):
            raise result
        return result

    def close(self) -> None:
        """End the process for good. Any thread may call this."""
        self._is_closed = True
        if process := self._process:
            process.kill()
            process.wait()

    def _start(self) -> subprocess.Popen[bytes]:
        self._end()
        if self._is_closed:
            raise ApiError("The server has shut down. Send the request again later.", status=503)
        self._process = process = subprocess.Popen(
            [sys.executable, "-c", _START, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        )
        assert process.stdin is not None
        process.stdin.write(self._pickled_model)
        return process

    def _end(self) -> int | None:
        if (process := self._process) is None:
            return None
        self._process = None
        with suppress(BrokenPipeError), process:
            process.kill()
        return process.wait()


def work() -> None:
    """Run jobs in the worker's process until the server closes the pipe, as it does by dying."""
    for number in (signal.SIGINT, signal.SIGTERM):  # they are for the server, which needs this while it drains
        signal.signal(number, signal.SIG_IGN)
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers imports it wherever it can
    jobs, results = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError), results:
        model = pickle.load(jobs)
        gc.freeze()
        while True:
            pickle.dump(_outcome(model, pickle.load(jobs)), results, pickle.HIGHEST_PROTOCOL)
            results.flush()


def _outcome(model: Any, job: Job) -> Any:
    function, arguments = job
    try:
        return function(model, *arguments)
    except ApiError as error:
        return error.with_traceback(None)
    except Exception as error:
        traceback.print_exc()
        return unexpected(error)
