"""Three Ray nodes and an S3 server, each in a network namespace of its own. They reach each other, and nothing else.

A fifth namespace holds the bridge between them, so this machine's own network is not touched.
"""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

HOSTS = {"store": "10.77.0.1", "head": "10.77.0.2", "second": "10.77.0.3", "third": "10.77.0.4"}
RAY = f"{HOSTS['head']}:6379"
KEY, SECRET = "a-key-for-tests", "a-secret-for-tests"
ENVIRONMENT = {
    "AWS_ENDPOINT_URL": f"http://{HOSTS['store']}:8333",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_EC2_METADATA_DISABLED": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}


def why_not():
    """Return why this machine cannot run the cluster, or None."""
    if missing := [each for each in ("ip", "unshare", "weed") if not shutil.which(each)]:
        return f"needs {' and '.join(missing)} on PATH, from iproute2, util-linux and SeaweedFS"
    trial = subprocess.run(
        ["ip", "netns", "add", name := f"padwise-{os.getpid()}"], capture_output=True, text=True, check=False
    )
    if trial.returncode:
        return f"may not make network namespaces: {trial.stderr.strip()}"
    subprocess.run(["ip", "netns", "delete", name], check=True)
    return None


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


class Network:
    def __init__(self, folder):
        """`folder` must have a short path, since Ray's sockets lie in it."""
        self.folder, self._prefix, self._made, self._started = folder, f"padwise-{secrets.token_hex(3)}", [], []

    def build(self):
        switch = self._add("switch")
        ip("-n", switch, "link", "add", "name", "hub", "up", "type", "bridge")
        for host, address in HOSTS.items():
            name = self._add(host)
            ip("-n", switch, "link", "add", host, "up", "master", "hub", "type", "veth", "peer", "eth0", "netns", name)
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                ip("-n", name, "link", "set", device, "up")
            assert "default" not in ip("-n", name, "route")
            (self.folder / host).mkdir()

    def _add(self, host):
        ip("netns", "add", name := f"{self._prefix}-{host}")
        self._made.append(name)
        return name

    def start(self, host, *command, **options):
        """Start a command on a host, in that host's folder. The other hosts' folders are hidden from it."""
        hiding = "".join(f"mount -t tmpfs none {self.folder / each}; " for each in HOSTS if each != host)
        inside = [
            "ip",
            "netns",
            "exec",
            f"{self._prefix}-{host}",
            "unshare",
            "--mount",
            "sh",
            "-ec",
            hiding + 'exec "$@"',
            "-",
        ]
        kept = {
            name: value
            for name, value in os.environ.items()
            if not name.lower().endswith("_proxy") and not name.startswith("AWS_")
        }
        variables = kept | ENVIRONMENT | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        self._started.append(
            subprocess.Popen([*inside, *map(str, command)], cwd=self.folder / host, env=variables, **streams)
        )
        return self._started[-1]

    def run(self, host, *command):
        output, messages = (process := self.start(host, *command)).communicate(timeout=900)
        assert process.returncode == 0, messages
        return output

    def python(self, script):
        return self.run("head", sys.executable, "-c", f"import pyarrow.fs as fs\n{script}")

    def start_store(self):
        identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (self.folder / "store/s3.json").write_text(json.dumps({"identities": [identity]}))
        sockets = [f"-{each}.localSocket={self.folder}/store/{each}.sock" for each in ("filer", "s3")]
        sizes = ["-volume.max=40", "-master.volumeSizeLimitMB=2048", "-metricsPort=9324", "-master.telemetry=false"]
        with (self.folder / "store.log").open("a") as log:
            command = [
                "weed",
                "server",
                "-dir=.",
                f"-ip={HOSTS['store']}",
                "-s3",
                "-s3.config=s3.json",
                *sockets,
                *sizes,
            ]
            self.start("store", *command, stdout=log, stderr=log)

    def make_bucket(self):
        self.python(
            "from padwise.locations.remote import patiently\n"
            f"endpoint = '{ENVIRONMENT['AWS_ENDPOINT_URL']}'\n"
            "store = fs.S3FileSystem(allow_bucket_creation=True, endpoint_override=endpoint)\n"
            "patiently(lambda: store.create_dir('bucket'))"
        )

    def requests(self):
        """Count the requests that the store has served, by its own metrics."""
        page = self.python(f"import httpx; print(httpx.get('http://{HOSTS['store']}:9324/metrics').text)")
        return sum(map(float, re.findall(r"^SeaweedFS_s3_request_total\S* (\S+)", page, re.MULTILINE)))

    def start_node(self, host):
        role = (
            ["--head", "--include-dashboard=false", f"--temp-dir={self.folder}/ray"]
            if host == "head"
            else [f"--address={RAY}"]
        )
        sizes = ["--num-cpus=1", f"--object-store-memory={2**28}", f"--node-ip-address={HOSTS[host]}"]
        process = self.start(host, "ray", "start", *role, *sizes, "--disable-usage-stats", stdout=None, stderr=None)
        assert process.wait(120) == 0

    def kill(self, host):
        """Kill all that runs on a host. Only what was started here can be in its namespace."""
        while pids := ip("netns", "pids", f"{self._prefix}-{host}").split():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            time.sleep(0.1)

    def take_down(self):
        for name in self._made:
            self.kill(name.removeprefix(f"{self._prefix}-"))
            ip("netns", "delete", name)
        for process in self._started:
            with process:
                process.wait()


@contextmanager
def cluster_in(folder):
    network = Network(folder)
    try:
        network.build()
        network.start_store()
        for host in ("head", "second", "third"):
            network.start_node(host)
        network.make_bucket()
        yield network
    finally:
        network.take_down()
