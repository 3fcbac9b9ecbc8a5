"""Start `padwise ...` in a process of its own.

Importing torch and transformers takes several seconds, which is most of the time of a command on a tiny model. So on
Linux a command is forked from a process that has made those imports already, unless pytest is given `--no-fork`.
"""

import atexit
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

from padwise import cli
from padwise.cli.libraries import needs_torch, prepare_libraries

may_fork = sys.platform == "linux"

_IMPORTS = ["padwise.audit.checks.model", "padwise.jobs.pack", "transformers.models.auto.tokenization_auto"]
_IMPORTS_WITH_TORCH = ["padwise.server.app", "transformers.models.llama.modeling_llama"]


def start(arguments, folder, streams, environment=None, *, fork=True):
    """The command reads the file `in` in the folder `streams`, and writes `out` and `err` there."""
    arguments, paths = list(map(str, arguments)), [Path(streams, name) for name in ("in", "out", "err")]
    for path in paths:
        path.touch()
    if fork and may_fork and not environment and "--ray" not in arguments:
        return _Forked(arguments, folder, streams)
    with paths[0].open("rb") as stdin, paths[1].open("wb") as stdout, paths[2].open("wb") as stderr:
        command, variables = [sys.executable, "-m", "padwise", *arguments], os.environ | (environment or {})
        return subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=stderr, cwd=folder, env=variables)


class _Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, folder, streams):
        # A command that hides torch from transformers is forked from a process that hid it too.
        self._parent, self.returncode = _parent(needs_torch(arguments)), None
        self.pid = self._ask("start", arguments, str(folder), str(streams))

    def poll(self):
        if self.returncode is None:
            self.returncode = self._ask("poll", self.pid)
        return self.returncode

    def wait(self):
        while self.poll() is None:
            time.sleep(0.01)
        return self.returncode

    def kill(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)

    def _ask(self, *request):
        print(json.dumps(request), file=self._parent.stdin, flush=True)
        return json.loads(self._parent.stdout.readline())


@cache
def _parent(with_torch):
    command = [sys.executable, __file__, *(["--run"] if with_torch else [])]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(process.communicate)
    return process


def _answer_requests():
    prepare_libraries(sys.argv)
    for name in [*_IMPORTS, *(_IMPORTS_WITH_TORCH if needs_torch(sys.argv) else [])]:
        importlib.import_module(name)
    gc.freeze()
    for line in os.fdopen(os.dup(0)):
        match json.loads(line):
            case "start", *request:
                answer = os.fork() or _become_command(*request)
            case "poll", pid:
                has_ended, status = os.waitpid(pid, os.WNOHANG)
                answer = os.waitstatus_to_exitcode(status) if has_ended else None
        print(json.dumps(answer), flush=True)


def _become_command(arguments, folder, streams):
    os.chdir(folder)
    for number, name in enumerate(("in", "out", "err")):
        os.dup2(os.open(Path(streams, name), os.O_RDWR), number)
    sys.argv = ["padwise", *arguments]
    sys.exit(cli.main())


if __name__ == "__main__":
    _answer_requests()


ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}


def two_processes():
    """torchrun's module and its options. With `ON_LOOPBACK` in their environment, they talk over loopback only."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    return ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]


def torchrun(script, *arguments):
    environment = os.environ | ON_LOOPBACK | {"PYTHONPATH": str(Path(__file__).parent)}
    subprocess.run(
        [sys.executable, "-m", *two_processes(), script, *arguments], check=True, env=environment, timeout=300
    )
