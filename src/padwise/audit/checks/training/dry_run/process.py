"""Run a command in the sandbox, with the recorder in each of its Python processes, until its batches are recorded."""

import json
import os
import signal
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from padwise import batch_keys
from padwise.audit import recorder
from padwise.audit.checks.training.dry_run.sandbox.call import Call
from padwise.audit.checks.training.dry_run.sandbox.sandbox import Sandbox
from padwise.audit.checks.training.dry_run.sandbox.syscalls import Action
from padwise.audit.checks.training.dry_run.sandbox.tracer import Hold
from padwise.audit.recorder.notes import EXPECTS_TRAINING, HELD_BACK, RECORD, STARTED, STOPPED, TRAINED
from padwise.injection import injecting
from padwise.wording import count

_POLL = 0.1  # seconds
_FOR_OTHER_RANKS = 15.0  # seconds
_FOR_PYTHON_TO_START = 5.0  # seconds, in the background
_LOG_BYTES, _LOG_LINES = 8192, 30
_MOST_WRITTEN = 2**30  # bytes, once the training has begun. More is a checkpoint, which could fill the disk
_SETTINGS = {
    "PYTHONUNBUFFERED": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "HF_HUB_DISABLE_XET": "1",  # whose compiled client the sandbox would not let connect
    "HF_HUB_ENABLE_HF_TRANSFER": "0",
    # These trackers would wait for their servers.
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
}
_UNRECORDED = (
    "it started Python without the recorder. Do not pass -I, -E or -S, and add to PYTHONPATH and do not replace it, as "
    "in PYTHONPATH=src:$PYTHONPATH"
)


class Limits(NamedTuple):
    batches: int  # in each process
    rows: int  # of the data set
    seconds: int  # 0 for no limit


class Outcome(NamedTuple):
    records: Path  # has a folder for each process that called a model
    failure: str  # why the command failed, if it did
    held_back: dict[str, list[str]]  # for each action, what it was aimed at
    log: str  # the end of the file to which the command sent its errors, if it did
    has_timed_out: bool
    expects_training: bool  # some process looked as if it would train


def record(command: Sequence[str], folder: Path, limits: Limits, allowed_hosts: Collection[str]) -> Outcome:
    """Run and record the command. Its output goes to standard error, which leaves standard output to the report."""
    with ExitStack() as cleanup:
        run = _Run(sandbox := Sandbox(folder, allowed_hosts, cleanup), limits.seconds)
        with sandbox.running(command, _environment(folder / "site", sandbox.records, limits, allowed_hosts)):
            failure = run.wait()
        held_back: dict[str, list[str]] = {}
        for action, target in dict.fromkeys([*sandbox.held_back(), *run.held_back()]):
            held_back.setdefault(action, []).append(target)
        sandbox.keep_downloads(before=run.training_began or time.time(), had_real_answers="sending" not in held_back)
        expects_training = any(sandbox.records.glob(f"*/{EXPECTS_TRAINING}"))
        return Outcome(sandbox.records, failure, held_back, run.end_of_log(), run.has_timed_out, expects_training)


def _environment(site: Path, records: Path, limits: Limits, allowed_hosts: Collection[str]) -> dict[str, str]:
    (records / STARTED).mkdir()
    sources = [Path(recorder.__file__).parent, Path(batch_keys.__file__)]
    arguments = [str(records), limits.batches, limits.rows, list(allowed_hosts)]
    return injecting(os.environ | _SETTINGS, site, sources, f"{recorder.__name__}.startup", arguments)


class _Run:
    """A process that has trained is never let exit, so that no later step of the command starts."""

    def __init__(self, sandbox: Sandbox, seconds: int) -> None:
        self._sandbox, self._records, self._seconds = sandbox, sandbox.records, seconds
        self.has_timed_out = False
        self._exited: dict[int, str] = {}  # the processes that are held, and why each failed if it did
        self._has_written_too_much = False
        self._has_python_failed = False  # before the command ended
        self._last_busy = time.monotonic()
        self._log = ""  # a real path
        sandbox.watch(Action.EXIT, self._on_exit)
        sandbox.watch(Action.EXECUTE, self._on_execute)
        sandbox.watch(Action.OPEN, self._on_open)
        sandbox.tracer.on_end = self._on_end

    @property
    def training_began(self) -> float | None:
        return min((path.stat().st_mtime for path in self._records.glob(f"*/{TRAINED}")), default=None)

    def wait(self) -> str:
        """Wait until the batches are recorded, or the command ends. Returns why it failed, if it did."""
        deadline, tracer, start = None, self._sandbox.tracer, time.monotonic()
        while True:
            status = tracer.status
            tracer.raise_failure()
            noted = {int(path.parent.name): path.read_text("utf-8") for path in self._records.glob(f"*/{STOPPED}")}
            stopped = self._exited | noted
            if failure := next(filter(None, stopped.values()), ""):
                return failure
            if status is None or self._runs_python():
                self._last_busy = time.monotonic()
            if status or (status is not None and not self._may_train_in_background()):
                return _failure_of(status)
            if stopped:
                deadline = deadline or time.monotonic() + _FOR_OTHER_RANKS
                recording = {int(path.parents[1].name) for path in self._records.glob(f"*/*/{RECORD}")}
                if recording.intersection(tracer.processes) <= stopped.keys() or time.monotonic() > deadline:
                    return ""
            elif self._seconds and time.monotonic() > start + self._seconds:
                self.has_timed_out = True
                return ""
            if (began := self.training_began) and self._sandbox.bytes_written(since=began) > _MOST_WRITTEN:
                self._has_written_too_much = True
                return ""
            time.sleep(_POLL)

    def held_back(self) -> Iterator[tuple[str, str]]:
        if (notes := self._records / HELD_BACK).exists():
            yield from (tuple(json.loads(line)) for line in notes.read_text("utf-8").splitlines())
        if self.has_timed_out:
            yield "running", f"the rest of the command, at the time limit of {count(self._seconds, 'second')}"
        elif self._has_written_too_much:
            yield "running", f"further batches, after {_MOST_WRITTEN >> 30} GiB of files had been written"
        elif any(process != self._sandbox.tracer.first for process in self._exited):
            yield "running", "whatever the command does after the training"

    def end_of_log(self) -> str:
        with suppress(OSError), Path(self._log).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
            if lines := file.read().decode(errors="replace").splitlines()[-_LOG_LINES:]:
                return "\n".join([f"The end of {self._sandbox.name_of(self._log)}, which is discarded:", *lines, ""])
        return ""

    def _may_train_in_background(self) -> bool:
        """Say whether a training may still run, as after `nohup python train.py &`.

        After a failure, only its helpers do.
        """
        is_busy = time.monotonic() < self._last_busy + _FOR_PYTHON_TO_START
        return bool(self._sandbox.tracer.processes) and is_busy and not self._has_python_failed

    def _runs_python(self) -> bool:
        return any(map(self._is_recorded, list(self._sandbox.tracer.processes)))

    def _is_recorded(self, process: int) -> bool:
        return (self._records / STARTED / str(process)).exists()

    def _has_trained(self, process: int) -> bool:
        return (self._records / str(process) / TRAINED).exists()

    def _hold(self, process: int, failure: str) -> None:
        self._exited.setdefault(process, failure)
        raise Hold

    def _on_exit(self, call: Call) -> None:
        if self._has_trained(call.process):
            self._hold(call.process, _failure_of(call.integer(0) & 0xFF))

    def _on_execute(self, call: Call) -> None:
        if self._has_trained(call.process):
            self._hold(call.process, "")
        (self._records / STARTED / str(call.process)).unlink(missing_ok=True)
        with suppress(OSError):
            errors = Path(f"/proc/{call.thread}/fd/2").readlink()
            if self._sandbox.name_of(str(errors)) and errors.is_file():
                self._log = str(errors)

    def _on_open(self, call: Call) -> None:
        """Hold a Python that loads torch without the recorder, since it would train to the end unseen."""
        is_torch = call.path(call.syscall.paths[0]).endswith("/libtorch_python.so")
        if is_torch and not self._is_recorded(call.process):
            self._hold(call.process, _UNRECORDED)

    def _on_end(self, process: int, status: int) -> None:
        if status > 0 and self._sandbox.tracer.status is None and self._is_recorded(process):
            self._has_python_failed = True
        if self._has_trained(process):  # and was ended by a signal
            self._exited.setdefault(process, _failure_of(status))
            self._sandbox.tracer.kill()


def _failure_of(status: int) -> str:
    if status < 0:
        return f"it was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"it ended with status {status}" if status else ""
