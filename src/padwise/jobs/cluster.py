"""Apply a function to shards on a Ray cluster. One task reads each file or piece, and all the workers share its shards.

A local cluster is started without one of Ray's processes, by replacing a private method.
"""

import logging
import os
import pickle
import secrets
import time
import traceback
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from padwise.errors import PadwiseError, PadwiseWarning, first_line, missing_extra
from padwise.jobs.autoscaler import has_autoscaler, start_node_with
from padwise.jobs.placement import Placement, place_workers
from padwise.locations.remote import is_uri
from padwise.locations.stamps import size_in
from padwise.records.pieces import in_pieces
from padwise.records.reader import Row
from padwise.records.source import Item, Result, Source, shards_by_file

_TRIES = 4  # for each shard, so that one which kills every worker ends the job
_LEAST_PIECE, _MOST_PIECE = 2**18, 2**26  # bytes of a file that one task reads
_WATCH = 10  # seconds between looks at a remote file


class Cluster:
    """A connection to Ray, for a `with` block. Pass it to `check` as `cluster`.

    Args:
        address: A running cluster, as `ray.init` takes it, or "local" to start one on this machine for the block.
        workers: How many workers share the rows. By default one for each core. To run a model, one for each GPU, or
            else one for every 8 cores.
    """

    def __init__(self, address: str, workers: int | None = None) -> None:
        self._address, self._workers = address, workers

    def __enter__(self) -> "Cluster":
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # or Ray logs an error about each of its own actors
        if self._address == "local":  # Ray's switch for one machine, on the loopback address alone
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        try:
            import ray.data
        except ImportError as error:
            raise missing_extra("ray", "--ray") from error
        self._ray, self._is_ours = ray, not ray.is_initialized()
        quiet = {"logging_level": logging.CRITICAL, "log_to_driver": False}
        try:
            if self._is_ours and self._address == "local":
                cores = self._workers and max(self._workers, os.cpu_count() or 1)
                with _without_api_server():
                    ray.init("local", num_cpus=cores, include_dashboard=False, **quiet)
            elif self._is_ours:
                ray.init(self._address, **quiet)
        except (OSError, ValueError, RuntimeError) as error:
            cause = f"Cannot reach Ray at {self._address} ({first_line(error)})"
            raise PadwiseError(f"{cause}. Give a running cluster's address, or local.") from error
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_ours:
            self._ray.shutdown()

    def map(
        self, start: Callable[[], Callable[[list[Row]], Result]], source: Source, size: int, *, runs_model: bool = False
    ) -> Iterator[Result]:
        """Yield each shard's result, in order. The shards of a worker that dies are done again.

        Args:
            start: Each worker calls this once, for the function that it applies to its shards.
            source: The files to read.
            size: The characters in a shard.
            runs_model: Whether the function runs a model, and so needs a GPU or several cores.
        """
        from ray import cloudpickle

        source.require_shared()
        if not source.files:
            return
        ray, (least, workers, resources) = self._ray, self._placement(runs_model=runs_model)
        total = sum(size_in(stamp) for stamp in source.stamps.values() if stamp)
        pieces = list(in_pieces(source, min(max(total // (4 * workers), _LEAST_PIECE), _MOST_PIECE), self.map_items))

        def read(batch: Any) -> Iterator[dict[str, Any]]:
            for part in batch["part"]:
                try:
                    yield from (
                        {"shard": [pickle.dumps(shard)]} for shard in shards_by_file(pickle.loads(part).rows(), size)
                    )
                except Exception as error:
                    yield {"shard": [pickle.dumps(_as_ours(error, pickle.loads(part).files[0]))]}

        job = (
            ray.remote(_Job)
            .options(name=(name := f"padwise-{secrets.token_hex(6)}"), num_cpus=0, max_restarts=-1, max_task_retries=-1)
            .remote(cloudpickle.dumps(start))
        )
        # A node may have its own copy of a file, with another time, so the stamps are compared on this machine.
        source.require_unchanged()
        parts = [{"part": pickle.dumps(replace(part, stamps={}))} for part in pieces]
        dataset = ray.data.from_items(parts, override_num_blocks=len(parts))
        _configure(dataset.context)
        one_by_one = {"batch_size": 1, "batch_format": "numpy"}
        results = dataset.map_batches(
            read, num_cpus=0, compute=ray.data.TaskPoolStrategy(size=min(workers, len(parts))), **one_by_one
        ).map_batches(
            _Worker,
            fn_constructor_args=(name,),
            compute=ray.data.ActorPoolStrategy(min_size=least, max_size=workers),
            **resources,
            **one_by_one,
        )
        told: set[str] = set()
        warnings.filterwarnings("ignore", "The minimum number of concurrent actors")  # Ray counts files, not shards
        checked = time.monotonic()
        try:
            with self._explaining_failures():
                for batch in results.iter_batches(batch_size=None, prefetch_batches=0):
                    for file, result, messages in map(pickle.loads, batch["result"]):
                        for message in [each for each in messages if each not in told]:
                            told.add(message)
                            warnings.warn(message, PadwiseWarning, stacklevel=1)
                        # Before a result is kept, as a journal would keep it for the next run. It holds a remote
                        # file's stamp, so that file need not cost a request for each shard.
                        if not is_uri(file) or isinstance(result, PadwiseError) or time.monotonic() > checked + _WATCH:
                            source.require_unchanged(file)
                            checked = time.monotonic()
                        if isinstance(result, PadwiseError):
                            raise result
                        yield result
            source.require_unchanged()
        finally:
            ray.kill(job)

    def map_items(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yield each item's result, in order, from a task of its own. The task of a worker that dies is done again.

        Args:
            function: It is sent to each node once.
            items: Only a few for each worker are taken before their results are asked for.
        """
        ray, (_, most, _) = self._ray, self._placement(runs_model=False)
        task, shared, running = ray.remote(max_retries=_TRIES - 1)(_apply), ray.put(function), deque[Any]()

        def next_result() -> Any:
            if isinstance(result := ray.get(running.popleft()), PadwiseError):
                raise result
            return result

        with self._explaining_failures():
            for item in items:
                running.append(task.remote(shared, item))
                if len(running) >= (self._workers or 2 * most):
                    yield next_result()
            while running:
                yield next_result()

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except self._ray.exceptions.RayError as error:
            cause = f"The cluster failed ({first_line(getattr(error, 'cause', None) or error)})"
            remedy = "Check that its nodes have this padwise, and memory; try fewer --workers."
            raise PadwiseError(f"{cause}. {remedy}") from error

    def _placement(self, *, runs_model: bool) -> Placement:
        can_grow = self._address != "local" and has_autoscaler()
        if can_grow and runs_model and not self._ray.cluster_resources().get("GPU"):
            start_node_with({"CPU": 1, "GPU": 1})
        if can_grow and not self._ray.cluster_resources().get("CPU"):
            start_node_with({"CPU": 1})
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        return place_workers(nodes, self._workers, runs_model=runs_model, can_grow=can_grow)


def _apply(function: Callable[[Item], Result], item: Item) -> Result | PadwiseError:
    try:
        return function(item)
    except Exception as error:
        return _as_ours(error, "The data")


class _Job:
    """What outlives the workers: how to start one, and each shard's tries, since Ray would go on for ever."""

    def __init__(self, start: bytes) -> None:
        self._start, self._counts = start, Counter[str]()

    def start(self) -> bytes:
        return self._start

    def count(self, shard: str) -> int:
        self._counts[shard] += 1
        return self._counts[shard]


class _Worker:
    """Runs shards. Errors and warnings travel as results, and so reach the user as they do from one process."""

    def __init__(self, job: str) -> None:
        import ray

        self._job, self._work = ray.get_actor(job), None

    def __call__(self, batch: Any) -> dict[str, list[bytes]]:
        return {"result": [pickle.dumps(self._result(pickle.loads(shard))) for shard in batch["shard"]]}

    def _result(self, shard: list[Row] | PadwiseError) -> tuple[str | None, Any, list[str]]:
        """Return the shard's file if it could be read, its result or error, and its warnings."""
        import ray

        if isinstance(shard, PadwiseError):
            return None, shard, []
        file = shard[0].file
        place = f"{file}, rows {shard[0].number} to {shard[-1].number}"
        if ray.get(self._job.count.remote(place)) > _TRIES:
            message = f"{place}: {_TRIES} workers died on them, perhaps for memory. Try fewer --workers."
            return file, PadwiseError(message), []
        with warnings.catch_warnings(record=True) as caught:
            try:
                work = self._work = self._work or pickle.loads(ray.get(self._job.start.remote()))()
                result = work(shard)
            except Exception as error:
                result = _as_ours(error, place)
        return file, result, [str(each.message) for each in caught if each.category is PadwiseWarning]


def _as_ours(error: Exception, place: str) -> PadwiseError:
    """Wrap an error in `PadwiseError`, since Ray would report any other as a failure of its own."""
    if isinstance(error, PadwiseError):
        return error
    frame = traceback.extract_tb(error.__traceback__)[-1]
    cause = f"{type(error).__name__}: {first_line(error)}, at {frame.filename}, line {frame.lineno}"
    return PadwiseError(f"{place}: a worker raised {cause}. Run without --ray for the whole traceback.")


def _configure(context: Any) -> None:
    context.execution_options.preserve_order = True
    context.target_max_block_size = 1  # a block for each shard, or one worker would get them all
    context.enable_progress_bars = context.print_on_execution_start = context.enable_auto_log_stats = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)


@contextmanager
def _without_api_server() -> Iterator[None]:
    """Keep Ray from starting its API server, which asks clouds' metadata addresses even with the dashboard off."""

    def skip(node: Any, **_: Any) -> None:
        node._webui_url = ""

    with patch("ray._private.node.Node.start_api_server", skip):
        yield
