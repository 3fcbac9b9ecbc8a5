"""Start a command under ptrace, follow every process that it starts, and hand each stopped system call to a handler."""

import ctypes
import errno
import os
import shlex
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from padwise.audit.checks.training.dry_run.sandbox import launcher
from padwise.audit.checks.training.dry_run.sandbox.call import Call, ptrace
from padwise.audit.checks.training.dry_run.sandbox.syscalls import MACHINE, Action, seccomp_filter
from padwise.errors import PadwiseError

_CONT, _SYSCALL, _GETEVENTMSG, _SEIZE, _LISTEN = 7, 24, 0x4201, 0x4206, 0x4208
_EVENT_EXEC, _EVENT_SECCOMP, _EVENT_STOP = 4, 7, 128
# TRACESYSGOOD, TRACEFORK, TRACEVFORK, TRACECLONE, TRACEEXEC, TRACESECCOMP and EXITKILL. By the last of these, the
# kernel ends the command if padwise itself is killed.
_OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
_TRACED_BY_THIS_THREAD = 0x40000000 | 0x20000000  # __WALL and __WNOTHREAD


class Hold(Exception):
    """Raised by a handler to leave the thread stopped for good, before its call."""


def no_sandbox(reason: str) -> PadwiseError:
    return PadwiseError(
        f"The command was not started, since a dry run cannot guard your files here ({reason}). Run it on Linux, with "
        "ptrace and seccomp allowed and no debugger attached. Or use check_trainer or CheckCallback in the script."
    )


class Tracer:
    """Follows a command from a thread of its own, since the kernel takes requests only from the attaching thread."""

    def __init__(self) -> None:
        if MACHINE is None:
            raise no_sandbox("this is not Linux on x86-64 or ARM64")
        self._machine = MACHINE
        # A handler returns the call's result, or None to let it run. An OSError becomes the call's error.
        self.handlers: dict[Action, Callable[[Call], int | None]] = {}
        self.on_end: Callable[[int, int], None] = lambda thread, status: None
        self.processes: set[int] = set()  # the live ones
        self.seen: set[int] = set()  # each process and thread that there has been
        self.first = 0  # the command's own process
        self.status: int | None = None  # the command's, once it has ended
        self._threads: set[int] = set()
        self._rewritten: dict[int, Call] = {}
        self._is_ending = False
        self._work: Future[None] | None = None

    def start(self, command: Sequence[str], environment: Mapping[str, str], canary: Path) -> None:
        """Start the command, with its output on standard error. `canary` is an empty file to try the sandbox on."""
        executor = ThreadPoolExecutor(1)
        self._work = executor.submit(self._run, command, environment, canary)
        executor.shutdown(wait=False)

    def raise_failure(self) -> None:
        if self._work and self._work.done():
            self._work.result()

    def kill(self) -> None:
        """Kill every process. No call is let through after this, so no process can act on another's end."""
        self._is_ending = True
        for process in list(self.processes):
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)

    def join(self) -> None:
        if self._work:
            self._work.exception()

    def _run(self, command: Sequence[str], environment: Mapping[str, str], canary: Path) -> None:
        ours, theirs = socket.socketpair()
        arguments = [str(theirs.fileno()), seccomp_filter(self._machine).hex(), str(canary), *command]
        with ours, theirs:
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", launcher.__file__, *arguments],
                env=environment,
                stdout=sys.__stderr__,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            theirs.close()
            self.first = process.pid
            self._add(process.pid)
            try:
                self._attach()
                ours.send(b"1")
                self._follow(lambda: _raise_reason(ours.recv(1024).decode(), command))
            finally:
                self.kill()
                self._follow(lambda: None)
                process.returncode = 0  # since `_follow` has waited for it

    def _attach(self) -> None:
        try:
            ptrace(_SEIZE, self.first, 0, _OPTIONS)
        except OSError as error:
            raise no_sandbox(str(error.strerror)) from error

    def _follow(self, check_start: Callable[[], None]) -> None:
        """Handle events until no process is left."""
        with suppress(ChildProcessError):
            while True:
                thread, status = os.waitpid(-1, _TRACED_BY_THIS_THREAD)
                if os.WIFSTOPPED(status):
                    with suppress(ProcessLookupError, Hold):
                        self._resume(thread, status)
                    continue
                self._forget(thread)
                if not self._is_ending:
                    self.on_end(thread, code := os.waitstatus_to_exitcode(status))
                    if thread == self.first:
                        check_start()
                        self.status = code

    def _resume(self, thread: int, status: int) -> None:
        event, number = status >> 16, os.WSTOPSIG(status)
        if thread not in self._threads:
            self._add(thread)
        if self._is_ending:
            os.kill(thread, signal.SIGKILL)
        elif event == _EVENT_SECCOMP:
            self._handle(Call(thread, self._machine))
        elif number == signal.SIGTRAP | 0x80:  # a call that was rewritten has returned
            self._rewritten.pop(thread).restore()
            ptrace(_CONT, thread)
        elif event == _EVENT_STOP and number != signal.SIGTRAP:  # by job control
            ptrace(_LISTEN, thread)
        else:
            if event == _EVENT_EXEC:  # which ends the other threads, and gives the caller the id of its process
                ptrace(_GETEVENTMSG, thread, 0, ctypes.byref(caller := ctypes.c_ulong()))
                self._forget(caller.value)
                self._add(thread)
            ptrace(_CONT, thread, 0, 0 if event else number)

    def _handle(self, call: Call) -> None:
        try:
            result = self.handlers[call.syscall.action](call)
        except OSError as error:
            result = -(error.errno or errno.EIO)
        except OverflowError:
            result = -errno.EFAULT
        if result is not None:
            call.answer(result)
        if call.is_rewritten:
            self._rewritten[call.thread] = call
        ptrace(_SYSCALL if call.is_rewritten else _CONT, call.thread)

    def _add(self, thread: int) -> None:
        self._threads.add(thread)
        self.seen.add(thread)
        with suppress(OSError):
            if f"\nTgid:\t{thread}\n".encode() in Path(f"/proc/{thread}/status").read_bytes():
                self.processes.add(thread)

    def _forget(self, thread: int) -> None:
        self._threads.discard(thread)
        self.processes.discard(thread)
        self._rewritten.pop(thread, None)


def _raise_reason(reason: str, command: Sequence[str]) -> None:
    stage, _, cause = reason.partition(" ")
    if stage == launcher.NO_COMMAND:
        raise PadwiseError(f"Cannot run {shlex.join(command)}: {cause}. Give a command, such as `python train.py`.")
    if stage:
        raise no_sandbox(cause)
