"""Run a command to its end with `startup.py` in each of its Pythons, as if padwise did not stand in between."""

import json
import os
import signal
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from padwise.errors import PadwiseError
from padwise.injection import injecting
from padwise.jobs.unpadded_command import startup
from padwise.runtime.unpad.savings import Savings

_PASSED_ON = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_FROM_KEYS = ("SIGINT", "SIGQUIT")  # which a terminal sends to the command itself too


class Outcome(NamedTuple):
    status: int  # or minus the number of the signal that ended it
    savings: dict[str, Savings]  # by the class of model, over all processes
    has_refusals: bool


def run_unpadded(command: Sequence[str], environment: Mapping[str, str]) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="padwise-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        for part in (startup.SAVINGS, startup.MESSAGES):
            (folder / part).mkdir()
        variables = injecting(environment, folder / "site", [Path(startup.__file__)], startup.__name__, [name])
        try:  # It keeps the descriptors that a launcher or a shell has opened for it.
            process = subprocess.Popen(command, env=variables, close_fds=False)
        except OSError as error:
            raise PadwiseError(f"{command[0]}: cannot be run ({error.strerror}). Give the command after --.") from error
        with _passing_signals_to(process):
            status = process.wait()
        savings: dict[str, Savings] = defaultdict(Savings)
        for path in (folder / startup.SAVINGS).glob("*.json"):
            for model, counts in json.loads(path.read_text("utf-8")).items():
                savings[model] += Savings(*counts)
        return Outcome(status, dict(sorted(savings.items())), any((folder / startup.MESSAGES).iterdir()))


@contextmanager
def _passing_signals_to(process: "subprocess.Popen[bytes]") -> Iterator[None]:
    def pass_on(number: int, _: object) -> None:
        if signal.Signals(number).name not in _FROM_KEYS or not _is_in_the_foreground():
            process.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    earlier = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _is_in_the_foreground() -> bool:
    with suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
