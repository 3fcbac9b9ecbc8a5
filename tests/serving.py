"""Run `padwise serve` in a process of its own, on a free port of the loopback address."""

import re
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import commands
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

KEY = "a-key-for-tests"


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: Path

    def __post_init__(self):
        self.http = httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120, trust_env=False
        )
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)

    def metric(self, name, *labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [
            sample for family in families for sample in family.samples if sample.name.removeprefix("padwise_") == name
        ]
        return next((sample.value for sample in samples if tuple(sample.labels.values()) == labels), 0)

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def wait_until_idle(self):
        self.wait_until(lambda: not any(map(self.metric, ("requests", "queue_depth", "cache_use_ratio"))))


@contextmanager
def serving(model, *options, fork=True):
    arguments = ["serve", model, "--port", 0, "--name", "m", "--api-key", KEY, *options]
    with tempfile.TemporaryDirectory() as streams:
        process, log = commands.start(arguments, Path.cwd(), streams, fork=fork), Path(streams, "err")
        try:
            while not (found := re.search(r"at (http://\S+),", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            yield Server(found[1], process, log)
            assert "Traceback" not in log.read_text() + Path(streams, "out").read_text(), log.read_text()
        finally:
            process.kill()
            process.wait()
