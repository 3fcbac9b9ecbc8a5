import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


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
        command = [sys.executable, "-m", "padwise", *map(str, arguments)]
        done = subprocess.run(
            command, input=stdin, capture_output=True, cwd=tmp_path, env=os.environ | environment, check=False
        )
        assert b"Traceback" not in done.stderr
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    return run
