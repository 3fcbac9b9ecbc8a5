"""`Sandbox`: a command that runs with its changes kept aside, and the list of what they were."""

import os
import signal
import stat
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from padwise.audit.checks.training.dry_run.sandbox.caches import Caches
from padwise.audit.checks.training.dry_run.sandbox.call import Call
from padwise.audit.checks.training.dry_run.sandbox.files import Files
from padwise.audit.checks.training.dry_run.sandbox.network import Network
from padwise.audit.checks.training.dry_run.sandbox.overlay import LARGEST_COPY, Overlay, mode_of
from padwise.audit.checks.training.dry_run.sandbox.syscalls import Action
from padwise.audit.checks.training.dry_run.sandbox.tracer import Tracer
from padwise.audit.recorder.notes import INSPECTED


class Sandbox:
    def __init__(self, folder: Path, allowed_hosts: Collection[str], cleanup: ExitStack) -> None:
        """`folder` is an empty one, for the sandbox's own use. Only in its `records` may the command really write."""
        self.tracer, self.records, self._canary = Tracer(), folder / "records", folder / "canary"
        for each in (scratch := folder / "files", self.records, self.records / INSPECTED):
            each.mkdir()
        self._canary.touch()
        self._caches = Caches(scratch, cleanup)
        self._overlay = Overlay(self._caches.scratch_for, str(self.records))
        self._files = Files(self._overlay)
        self._network = Network(
            self._overlay, self._files, self.tracer.processes, self.records / INSPECTED, allowed_hosts
        )
        self._signalled: dict[int, None] = {}
        self.tracer.handlers = {
            **self._files.handlers,
            **self._network.handlers,
            Action.SIGNAL: self._signal,
            Action.EXIT: lambda call: None,
        }

    def watch(self, action: Action, watcher: Callable[[Call], None]) -> None:
        """Show `watcher` each call of one kind before it is handled. It may raise `Hold`."""
        handler = self.tracer.handlers[action]

        def watch_and_handle(call: Call) -> int | None:
            watcher(call)
            return handler(call)

        self.tracer.handlers[action] = watch_and_handle

    @contextmanager
    def running(self, command: Sequence[str], environment: Mapping[str, str]) -> Iterator[None]:
        """Start the command. When the block is left, end all that it started."""
        with _handling((signal.SIGTERM, signal.SIGHUP), signal.default_int_handler):
            try:
                self.tracer.start(command, environment, self._canary)
                yield
            finally:
                with _handling((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), signal.SIG_IGN):
                    self.tracer.kill()
                    self.tracer.join()

    def bytes_written(self, since: float) -> int:
        """Measure the files in scratch folders that were written after that time."""
        total = 0
        for real in list(self._overlay.made):
            with suppress(OSError):
                status = os.lstat(real)
                is_counted = status.st_mtime >= since and not self._caches.is_routine(self._overlay.path_of(real))
                total += status.st_size if is_counted else 0
        return total

    def keep_downloads(self, before: float, *, had_real_answers: bool) -> None:
        self._caches.keep_downloads(self._overlay, before, had_real_answers=had_real_answers)

    def name_of(self, real: str) -> str | None:
        """Give the name by which the command knows a file that will be discarded, and None for any other file."""
        return _shown(self._overlay.path_of(real), real) if real in self._overlay.made else None

    def held_back(self) -> Iterator[tuple[str, str]]:
        """Give each action that had no effect, and what it was aimed at. Ask before `keep_downloads`."""
        differences = dict(self._overlay.differences())
        moved = {real: path for path, real in differences.items() if real and differences.get(real, real) != real}
        for path, real in sorted(differences.items()):
            if Path(path).parent == self._canary.parent or self._caches.is_routine(path):
                continue
            if "/.git/" in path:  # where one commit touches more files than the report has room for
                repository = f"{path.partition('/.git/')[0]}/.git"
                yield "changing", _shown(repository, repository)
                continue
            if path in moved:
                yield "moving", f"{_shown(path, path)} to {_shown(moved[path], path)}"
            if real is None:
                yield from [("deleting", _shown(path, path))] if mode_of(path) and path not in moved else ()
            elif mode_of(path):
                yield from [("changing", _shown(path, real))] if _stamp(path) != _stamp(real) else ()
            elif (
                real not in moved
                and not _is_temporary(path)
                and not self._caches.keeps_all_of(self._overlay, path, real)
            ):
                yield "creating", _shown(path, real)
        for path in self._files.too_large:
            yield "changing", f"{_shown(path, path)} (over {LARGEST_COPY >> 30} GiB, so it opens only for reading)"
        yield from (("sending", peer) for peer in self._network.refused)
        yield from (("signalling", f"process {number}") for number in self._signalled)

    def _signal(self, call: Call) -> int | None:
        target, number = call.integer(0), call.integer(1)
        if not number or not target or abs(target) in self.tracer.seen:
            return None
        self._signalled[target] = None
        return 0


def _shown(path: str, real: str) -> str:
    """Give a path from the working directory if it lies there, and with a slash after it if it is a folder."""
    short = Path(path).relative_to(Path.cwd()) if Path(path).is_relative_to(Path.cwd()) else path
    return f"{short}/" if stat.S_ISDIR(mode_of(real)) else str(short)


def _stamp(real: str) -> tuple[int, int, int]:
    status = os.lstat(real)
    return status.st_mode, status.st_size, status.st_mtime_ns


def _is_temporary(path: str) -> bool:
    return Path(tempfile.gettempdir()).resolve() == Path(path).parent != Path.cwd()


@contextmanager
def _handling(signals: Sequence[signal.Signals], handler: Any) -> Iterator[None]:
    before = {each: signal.signal(each, handler) for each in signals}
    try:
        yield
    finally:
        for each, earlier in before.items():
            signal.signal(each, earlier)
