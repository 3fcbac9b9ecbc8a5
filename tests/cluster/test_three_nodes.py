"""On three nodes, with data and outputs on an S3 server, each command gives what one machine gives."""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from namespaces import HOSTS, RAY, cluster_in, why_not
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider
from tiny import END, EOS, byte_level, chat, save_weights, write_chat_model, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.cluster]
PADWISE = [sys.executable, "-m", "padwise"]
JOBS = {
    "pack": ("chats.jsonl", "parquet", "--max-length", 256, "--overflow", "split"),
    "generate": ("prompts.jsonl", "jsonl", "--max-new-tokens", 3),
    "embed": ("texts.parquet", "npy", "--pooling", "mean"),
}


@pytest.fixture(scope="module")
def network():
    if reason := why_not():
        pytest.skip(reason)
    with tempfile.TemporaryDirectory(dir="/tmp") as name, cluster_in(Path(name)) as network:
        save_weights(write_chat_model(network.folder / "model"), eos_token_id=END)
        (data := network.folder / "head/data").mkdir()
        chats = [
            chat("the user asks " * (n % 37), "<|im_end|>" * (n % 5001 == 0) + "12 apples " * (1 + n % 23))
            for n in range(30_000)
        ]
        write_rows(data / "chats.jsonl", [{"messages": each} for each in chats])
        (data / "faulty.jsonl").write_text((data / "chats.jsonl").read_text() + '\n\n{"broken\n' * 3)
        write_rows(data / "prompts.jsonl", [{"text": f"the user asks {n}", "id": "-" * 40} for n in range(9000)])
        texts = pyarrow.table({"text": [f"{n} apples " * 5 for n in range(20_000)]})
        pyarrow.parquet.write_table(texts, data / "texts.parquet", row_group_size=3000, compression="none")
        document = [*byte_level([]).encode("the user asks and the assistant answers").ids, EOS]
        np.concatenate([np.tile(np.array(document, np.uint32), 3_000_000), [EOS]]).astype(np.uint32).tofile(
            data / "train.bin"
        )
        network.python("fs.copy_files('data', 's3://bucket/data'); import shutil; shutil.rmtree('data')")
        yield network


def start(network, command, output, *more):
    data, suffix, *options = JOBS[command]
    uris = [f"s3://bucket/data/{data}", "-o", f"s3://bucket/{output}.{suffix}"]
    return network.start("head", *PADWISE, command, "../model", *uris, *options, *more)


def result_of(network, command, output, process):
    messages = process.communicate(timeout=600)[1]
    assert process.returncode == 0, messages
    network.python(f"fs.copy_files('s3://bucket/{output}.{JOBS[command][1]}', 'fetched')")
    return (network.folder / "head/fetched").read_bytes()


@pytest.fixture(scope="module")
def alone(network):
    results = {}

    def of(command):
        if command not in results:
            results[command] = result_of(network, command, "alone", start(network, command, "alone"))
        return results[command]

    return of


def report_of(process):
    output, messages = process.communicate(timeout=600)
    assert process.returncode in (0, 1), messages
    return json.loads(output)


def start_check(network, data, *more):
    return network.start("head", *PADWISE, "check", "../model", f"s3://bucket/data/{data}", "--format=json", *more)


@pytest.mark.parametrize(
    ("data", "rule"), [("faulty.jsonl", "bad-record"), ("texts.parquet", None), ("train.bin", "double-eos")]
)
def test_check(data, rule, network):
    found, expected = (report_of(start_check(network, data, *more)) for more in (["--ray", RAY], []))
    assert found == expected
    assert rule in {None, *(each["rule"] for each in found["findings"])}


@pytest.mark.parametrize("command", JOBS)
def test_a_job(command, network, alone):
    assert result_of(network, command, "shared", start(network, command, "shared", "--ray", RAY)) == alone(command)


def test_one_file_is_read_and_worked_on_by_all_the_nodes(network):
    script = f"""
import padwise, ray
from padwise.records.options import ReadOptions
from padwise.records.pieces import in_pieces
from padwise.records.source import Source
source = Source.of(["s3://bucket/data/chats.jsonl"], ReadOptions())
with padwise.Cluster("{RAY}") as cluster:
    assert not padwise.jobs.cluster.has_autoscaler()
    work = lambda rows: __import__("time").sleep(0.5) or ray.util.get_node_ip_address()
    print(len(list(in_pieces(source, 2**20, cluster.map_items))), len(set(cluster.map(lambda: work, source, 2**18))))
"""
    assert network.python(script).split()[-2:] == ["8", "3"]


def wait_until_busy(network, process, command, output):
    """Wait for a job's first results, or for long enough where it has no journal."""
    journal, deadline = (
        network.folder / f"head/.{output}.{JOBS.get(command, '  ')[1]}.unfinished",
        time.monotonic() + 120,
    )
    workers = f"import ray; ray.init('{RAY}', log_to_driver=False)\nwhile ray.available_resources().get('CPU'): pass"
    if command in ("check", "pack"):
        network.python(workers)
    while command not in ("check", "pack") and (not journal.exists() or journal.read_text().count("\n") < 2):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert process.poll() is None, process.stderr.read()


def lose_a_node(network):
    network.kill("third")
    return lambda: network.start_node("third")


def lose_the_store(network):
    network.kill("store")
    time.sleep(8)
    network.start_store()
    return network.make_bucket


@pytest.mark.parametrize("trouble", [lose_a_node, lose_the_store])
@pytest.mark.parametrize("command", ["check", *JOBS])
def test_a_job_outlives_trouble(command, trouble, network, alone):
    output = trouble.__name__
    expected = report_of(start_check(network, "faulty.jsonl")) if command == "check" else alone(command)
    process = (
        start_check(network, "faulty.jsonl", "--ray", RAY)
        if command == "check"
        else start(network, command, output, "--ray", RAY)
    )
    wait_until_busy(network, process, command, output)
    mend = trouble(network)
    try:
        assert (report_of(process) if command == "check" else result_of(network, command, output, process)) == expected
    finally:
        process.kill()
        mend()


def test_a_gigabyte_takes_few_requests(network, record_property):
    network.python("""
with fs.S3FileSystem.from_uri("s3://bucket")[0].open_output_stream("bucket/large.jsonl") as file:
    for _ in range(1024):
        file.write((b'{"text": "' + b"a" * 16371 + b'"}\\n') * 64)
""")
    reading = """
from padwise.records.options import ReadOptions
from padwise.records.pieces import in_pieces
from padwise.records.source import Source
source = Source.of(["s3://bucket/large.jsonl"], ReadOptions())
print(sum(1 for each in {} for _ in each.rows()))
"""
    for sources, most in (("[source]", 100), ("in_pieces(source, 2**26, map)", 300)):
        before = network.requests()
        assert int(network.python(reading.format(sources))) == 2**16
        record_property("requests", requests := network.requests() - before)
        assert 16 < requests < most


def test_an_output_of_over_5_gb_arrives_whole(network):
    script = """
from padwise.records.outputs.file import atomic_file
with atomic_file("s3://bucket/huge", overwrite=False) as file:
    file.seek(5 * 2**30)
    file.write(b"end")
store = fs.FileSystem.from_uri("s3://bucket")[0]
print(store.open_input_file("bucket/huge").read_at(9, 5 * 2**30))
store.delete_file("bucket/huge")
"""
    assert network.python(script).strip() == "b'end'"


def test_an_output_that_cannot_be_uploaded_is_kept(network):
    script = """
from padwise.records.outputs.file import atomic_file
import os, padwise
try:
    with atomic_file("s3://bucket/refused", overwrite=True) as file:
        file.write(b"days of work")
        os.environ["AWS_SECRET_ACCESS_KEY"] = "one that has expired"
except padwise.PadwiseError as error:
    print(str(error).rpartition("kept at ")[2].removesuffix("."))
"""
    kept = Path(network.python(script).strip())
    assert kept.read_bytes() == b"days of work"
    kept.unlink()


def test_a_cluster_that_has_scaled_to_zero_starts_the_nodes_that_a_job_needs(network):
    """Ray's own autoscaler, whose nodes are processes beside the store. The GPU is one in name only."""
    kinds = {"ray.head.default": ({"CPU": 0}, 0), "plain": ({"CPU": 1}, 1), "gpu": ({"CPU": 1, "GPU": 1}, 1)}
    config = {
        "cluster_name": "tests",
        "max_workers": 2,
        "provider": {
            "type": "external",
            "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider",
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            name: {"resources": each | {"object_store_memory": 2**28}, "node_config": {}, "max_workers": most}
            for name, (each, most) in kinds.items()
        },
    }
    config["provider"] |= {"use_node_id_as_ip": True, "launch_multiple": True, "head_node_id": FAKE_HEAD_NODE_ID}
    steps = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    config |= {f"{step}_commands": [] for step in steps} | {"auth": {}, "file_mounts": {}, "cluster_synced_files": []}
    (network.folder / "store/scaling.json").write_text(json.dumps(config))
    variables = [
        "RAY_FAKE_CLUSTER=1",
        "RAY_NODE_TYPE_NAME=ray.head.default",
        "RAY_enable_autoscaler_v2=1",
        f"RAY_TMPDIR={network.folder}/store",
    ]
    identity = [f"{name}={FAKE_HEAD_NODE_ID}" for name in ("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING")]
    options = [
        "--num-cpus=0",
        f"--object-store-memory={2**28}",
        "--autoscaling-config=scaling.json",
        f"--node-ip-address={HOSTS['store']}",
    ]
    head = ["ray", "start", "--head", "--include-dashboard=false", "--disable-usage-stats", *options]
    assert network.start("store", "env", *variables, *identity, *head, stdout=None, stderr=None).wait(120) == 0
    script = f"""
import padwise, ray
from padwise.records.options import ReadOptions
from padwise.records.source import Source
source = Source.of(["s3://bucket/data/prompts.jsonl"], ReadOptions())
with padwise.Cluster("{HOSTS["store"]}:6379") as cluster:
    rows = sum(cluster.map(lambda: len, source, 2**20))
    print(*set(cluster.map(lambda: lambda rows: len(ray.get_gpu_ids()), source, 2**20, runs_model=True)), rows)
"""
    output, messages = network.start("store", "env", *variables, sys.executable, "-c", script).communicate(timeout=180)
    logs = [each.read_text()[-2000:] for each in network.folder.glob("store/ray/session_latest/logs/monitor.*")]
    assert output.split()[-2:] == ["1", "9000"], "\n".join([messages, *logs])
