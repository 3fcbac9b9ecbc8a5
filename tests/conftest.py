import os
import re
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

# Left to `make test-all`: more models for a test that has others, and tests that mostly wait for processes to start.
SLOW = [
    "xlm-roberta",
    r"(test_real_models|test_the_padding_table).*\[.*(ModernBERT|roberta|gpt2|flan)",
    r"test_real_decoders.*SmolLM2|test_flan_t5|test_equals_sentence_transformers.*(mpnet|e5)",
    r"test_past_windows.*(mistral|gpt_oss|phi3)",
    r"test_each_pairing.*(roberta|gpt2|chatml)",
    r"test_healthy_models_raise_nothing\[(?!Hugging|google-bert)|test_published_files.*phi",
    r"test_trains_the_replies.*-known\]|test_real_models\[google-bert|test_rerank",
    r"test_cluster.py::(?!test_check)",
    r"test_after_a_kill|test_a_kill_leaves|test_sigterm|test_two_processes|sft_packed",
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if re.search("|".join(SLOW), item.nodeid):
            item.add_marker(pytest.mark.slow)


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


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty hub and an empty cache, in place of the real ones."""
    from local_hub import LocalHub

    with LocalHub(tmp_path / "cache", monkeypatch) as server:
        yield server
