"""Run a command with the recorder in each of its Python processes, and end all that it started."""

import os
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from padwise.audit import recording
from padwise.audit.recording.recorder import RECORD, STOPPED
from padwise.audit.recording.startup import STARTED
from padwise.errors import PadwiseError

_MARK = "PADWISE_DRY_RUN"  # in the environment of all that the command starts, also of what leaves its session
_POLL = 0.2  # seconds
_FOR_OTHER_RANKS = 3.0  # seconds
_SETTINGS = {"TORCHDYNAMO_DISABLE": "1", "WANDB_MODE": "disabled", "PYTHONUNBUFFERED": "1"}
_UNRECORDED = (
    "it started Python without the recorder, which would have trained for real. Do not pass -I, -E or -S, and add to "
    "PYTHONPATH and do not replace it, as in PYTHONPATH=src:$PYTHONPATH"
)


class RecordedCommand:
    def __init__(self, process: psutil.Popen, folder: Path) -> None:
        self._process, self._folder = process, folder
        self._seen: set[psutil.Process] = set()
        self._suspects: set[psutil.Process] = set()

    def wait(self) -> str:
        """Until the batches are recorded, or the command ends. Returns why it failed, if it did."""
        deadline = None
        while True:
            status = self._process.poll()
            stopped = list(self._folder.glob(f"*/{STOPPED}"))
            if failure := "".join([text for path in stopped if (text := path.read_text("utf-8"))][:1]):
                return failure
            if status is not None:
                return _failure_of(status)
            if stopped:
                deadline = deadline or time.monotonic() + _FOR_OTHER_RANKS
                if len(stopped) >= len(list(self._folder.glob(f"*/{RECORD}"))) or time.monotonic() > deadline:
                    return ""
            if self._has_unrecorded_training():
                return _UNRECORDED
            time.sleep(_POLL)

    def end(self) -> None:
        """All are paused first, so that none sees another die and saves its state, or starts it again."""
        while alive := self._alive():
            for action in (psutil.Process.suspend, psutil.Process.kill):
                for process in alive:
                    with suppress(psutil.NoSuchProcess):
                        action(process)
            self._process.poll()
            time.sleep(0.02)
        self._process.wait()

    def _descendants(self) -> set[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            self._seen |= (
                {psutil.Process(self._process.pid), *self._process.children(recursive=True)}
                if self._process.is_running()
                else set()
            )
        self._seen = {each for each in self._seen if each.is_running()}
        return self._seen

    def _alive(self) -> list[psutil.Process]:
        found = []
        known = self._descendants()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                is_ours = (
                    process in known
                    or os.getsid(process.pid) == self._process.pid
                    or process.environ().get(_MARK) == str(self._folder)
                )
                found += [process] if is_ours and process.status() != psutil.STATUS_ZOMBIE else []
        return found

    def _has_unrecorded_training(self) -> bool:
        """A process that has loaded torch and has not signed in, at two looks in a row."""
        suspects = set()
        for process in self._descendants():
            with suppress(psutil.Error, AttributeError):  # macOS has no memory_maps
                is_unsigned = not (self._folder / STARTED / str(process.pid)).exists()
                if is_unsigned and any("libtorch_python" in each.path for each in process.memory_maps()):
                    suspects.add(process)
        confirmed, self._suspects = suspects & self._suspects, suspects
        return bool(confirmed)


def _failure_of(status: int) -> str:
    if status < 0:
        return f"it was ended by signal {-int(status)} ({signal.strsignal(-int(status))})"
    return f"it ended with status {status}" if status else ""


@contextmanager
def recorded(command: Sequence[str], folder: Path, batches: int) -> Iterator[RecordedCommand]:
    """The command's output goes to standard error, which leaves standard output to the report."""
    if os.name != "posix":
        raise PadwiseError("A dry run needs Linux or macOS. Use check_trainer or CheckCallback in the script.")
    site = folder / "site"
    shutil.copytree(Path(recording.__file__).parent, site / "_padwise_recording")
    (folder / STARTED).mkdir()
    call = f"start({str(site)!r}, {str(folder)!r}, {batches}, {os.getpid()})"
    (site / "sitecustomize.py").write_text(f"from _padwise_recording.startup import start\n\n{call}\n", "utf-8")
    search_path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    environment = os.environ | _SETTINGS | {_MARK: str(folder), "PYTHONPATH": search_path}
    with _handling((signal.SIGTERM, signal.SIGHUP), signal.default_int_handler):
        try:
            process = psutil.Popen(command, env=environment, stdout=sys.__stderr__, start_new_session=True)
        except OSError as error:
            raise PadwiseError(
                f"Cannot run {shlex.join(command)}: {error.strerror}. Give a command, such as `python train.py`."
            ) from error
        running = RecordedCommand(process, folder)
        try:
            yield running
        finally:
            with _handling((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), signal.SIG_IGN):
                running.end()


@contextmanager
def _handling(signals: Sequence[signal.Signals], handler: Any) -> Iterator[None]:
    before = {each: signal.signal(each, handler) for each in signals}
    try:
        yield
    finally:
        for each, earlier in before.items():
            signal.signal(each, earlier)
