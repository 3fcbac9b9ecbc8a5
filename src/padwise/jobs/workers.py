"""Apply one function to a stream of shards, on several cores, keeping their order."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from padwise.errors import PadwiseError
from padwise.records.reader import Row
from padwise.records.source import Result, Source, in_lists, in_shards, size_of_row

_MOST_BY_DEFAULT = 8  # one process reads for all, and cannot feed more
_WORTH_WORKERS = 200 * 2**15  # characters; fewer are done before a process has started

_work: Callable[[Any], Any]  # set in each worker


@dataclass(frozen=True)
class Processes:
    """This machine's cores, in the place of a cluster."""

    workers: int | None

    def map(self, start: Callable[[], Callable[[list[Row]], Result]], source: Source, size: int) -> Iterator[Result]:
        """Yield each shard's result, in order. The work must pickle. Only a few shards are in memory at a time."""
        work, workers = start(), self.workers or _default_workers()
        shards = in_shards(source.rows())  # smaller than a cluster's, since handing one over costs little
        first = next(in_lists(shards, lambda shard: sum(map(size_of_row, shard)), _WORTH_WORKERS), [])
        first += (more := list(islice(shards, 1)))
        if workers == 1 or not more:
            yield from map(work, chain(first, shards))
            return
        # Not forked: the tokenizer's and Arrow's threads may hold locks.
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start, (pickle.dumps(work),))
        running: deque[Future[Result]] = deque()
        try:
            for shard in chain(first, shards):
                running.append(pool.submit(_run, shard))
                if len(running) > 4 * workers:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        except BrokenProcessPool as error:
            raise PadwiseError("A worker was killed, perhaps for its memory. Try fewer --workers.") from error
        finally:
            pool.shutdown(cancel_futures=True)


def _default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_BY_DEFAULT)


def _start(pickled_work: bytes) -> None:
    global _work  # noqa: PLW0603 - a pool's workers have no other place for state
    threading.Thread(target=_end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C too, and stops the pool
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # or transformers would spend seconds on importing it
    _work = pickle.loads(pickled_work)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(shard: Any) -> Any:
    result = _work(shard)
    if not gc.get_freeze_count():
        gc.freeze()  # everything is imported by now, and searching it for garbage again would take a tenth of the time
    return result
