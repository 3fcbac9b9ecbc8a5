"""Run processes in turn, and keep each one's time, peak memory and output."""

import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass

PADWISE = [sys.executable, "-m", "padwise"]


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mb: float
    output: str


def run(command):
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 1) or not output:
        sys.exit(f"{command} failed with status {process.returncode}")
    unit = 1 if sys.platform == "darwin" else 1024
    return Run(time.perf_counter() - start, usage.ru_maxrss * unit / 1e6, output)


def alternate(commands, rounds):
    """Each command's runs. They take turns, so that a slow spell hits all alike, after one round to warm caches."""
    runs = [{name: run(command) for name, command in commands.items()} for _ in range(rounds + 1)][1:]
    return {name: [each[name] for each in runs] for name in commands}


def median(runs, field="seconds"):
    return statistics.median(getattr(each, field) for each in runs)


def require_equal(what, *values):
    if any(value != values[0] for value in values):
        sys.exit(f"The {what} differ: {values}")
