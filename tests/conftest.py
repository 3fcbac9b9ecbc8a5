import gc
import os
import signal
import tempfile
from pathlib import Path

import commands
import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-fork", action="store_true", help="Start a new interpreter for every command.")


def pytest_configure(config):
    commands.may_fork &= not config.getoption("--no-fork")
    # A run in the background ignores Ctrl-C, and so would every command that it starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # or each collection of garbage would search all of torch and transformers again
    gc.set_threshold(50_000)


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        if kernels := dict(report.user_properties).get("kernels"):
            terminalreporter.line(f"{report.head_line} ran {kernels}")


@pytest.fixture(scope="session")
def shared():
    """A folder of public data sets and tokenizers, laid out as CONTRIBUTING.md describes."""
    if not (folder := os.environ.get("PADWISE_TEST_DATA")):
        pytest.skip("PADWISE_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture
def model_named(request):
    """A hub id as it is, and a bare name as that folder of the test data."""
    return lambda name: name if "/" in name else str(request.getfixturevalue("shared") / "models" / name)


@pytest.fixture
def folder(tmp_path):
    """A small, healthy chat model without weights, to plant faults in."""
    from tiny import write_chat_model

    return write_chat_model(tmp_path / "model")


@pytest.fixture
def padwise(tmp_path):
    """Runs the command in a process of its own, and gives its status, output and messages."""

    def run(*arguments, stdin=b"", **environment):
        with tempfile.TemporaryDirectory() as streams:
            Path(streams, "in").write_bytes(stdin)
            status = commands.start(arguments, tmp_path, streams, environment).wait()
            out, messages = (Path(streams, name).read_bytes().decode() for name in ("out", "err"))
        assert "Traceback" not in messages
        return status, out, messages

    return run


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty hub and an empty cache, in place of the real ones."""
    from local_hub import LocalHub

    with LocalHub(tmp_path / "cache", monkeypatch) as server:
        yield server
