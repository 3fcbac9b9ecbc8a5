"""`--ray local` with two workers gives what one process gives."""

import json
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from tiny import END, chat, save_weights, write_rows

from padwise import Cluster, Embedder, Generator, PadwiseError, check
from padwise.records.options import ReadOptions
from padwise.records.source import Source

RAY = ["--ray", "local", "--workers", "2"]


@pytest.fixture
def data(tmp_path):
    """Two files of several shards, with faults on both sides of their edges."""
    (tmp_path / "data").mkdir()
    for file in "ab":
        rows = [
            {"messages": chat("the user asks " * (n % 37), "<|im_end|>" * (n % 501 == 0) + "12 apples " * (1 + n % 23))}
            for n in range(4000)
        ]
        write_rows(tmp_path / f"data/{file}.jsonl", rows)
    return tmp_path / "data"


def run_and_kill_a_worker(tmp_path, *arguments):
    """Kills one once the first results are in. Gives the command's status and messages."""
    command, journal = (
        [sys.executable, "-m", "padwise", *map(str, arguments), "-o", "out", *RAY],
        tmp_path / ".out.unfinished",
    )
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        while not journal.exists() or journal.read_text().count("\n") < 2:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        children = psutil.Process(process.pid).children(recursive=True)
        workers = [child for child in children if "_Worker" in " ".join(child.cmdline())]
        workers[0].kill()
        assert not (tmp_path / "out").exists()
        addresses = {each.laddr.ip for child in children if child not in workers for each in child.net_connections()}
        messages = process.communicate()[1]
    assert len(workers) == 2
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    return process.returncode, "warning" in messages


@pytest.mark.slow
def test_check(padwise, folder, data, monkeypatch):
    with (data / "b.jsonl").open("a") as file:
        file.write('{"broken\n{"prompt": "no answer"}\n')
    status, out, messages = padwise("check", "model", "data", "--format", "json", "--max-length", 128, *RAY)
    monkeypatch.chdir(data.parent)
    assert (status, "warning" in messages, json.loads(out)) == (
        1,
        False,
        check("model", "data", max_length=128).to_dict(),
    )
    assert {"bad-record", "control-text-in-data", "over-length", "no-supervised-tokens"} < {
        each["rule"] for each in json.loads(out)["findings"]
    }


@pytest.mark.slow
def test_pack_reads_and_writes_uris(padwise, folder, data, tmp_path):
    options = ["--max-length", 256, "--overflow", "split"]
    assert padwise("pack", folder, data, *options, "-o", "one")[0] == 0
    assert padwise("pack", folder, data.as_uri(), *options, "-o", (tmp_path / "two").as_uri(), *RAY)[0] == 0
    assert (tmp_path / "one").read_bytes() == (tmp_path / "two").read_bytes()
    assert "exists" in padwise("pack", folder, data, *options, "-o", (tmp_path / "two").as_uri())[2]


@pytest.mark.slow
def test_generate_outlives_a_worker(folder, tmp_path):
    save_weights(folder, eos_token_id=END)
    prompts = [f"the user asks {number}" for number in range(2400)]
    write_rows(tmp_path / "in.jsonl", [{"text": text} for text in prompts])
    assert run_and_kill_a_worker(tmp_path, "generate", "model", "in.jsonl", "--max-new-tokens", 6) == (0, False)
    lines = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
    assert [line["token_ids"] for line in lines] == [each.token_ids for each in Generator(folder).generate(prompts, 6)]


@pytest.mark.slow
def test_embed_outlives_a_worker(folder, tmp_path):
    save_weights(folder)
    texts = [f"{number} apples " * 9 for number in range(6000)]
    write_rows(tmp_path / "in.jsonl", [{"text": text} for text in texts])
    assert run_and_kill_a_worker(tmp_path, "embed", "model", "in.jsonl", "--pooling", "mean") == (0, False)
    assert np.allclose(np.load(tmp_path / "out"), Embedder(folder, "mean").embed(texts), atol=1e-4)


@pytest.mark.slow
def test_a_workers_error_is_one_message(padwise, folder, data, tmp_path):
    (data / "c.jsonl").touch()
    status, _, message = padwise("pack", folder, "data", "--max-length", 2048, "-o", "out", *RAY)
    assert (status, message.count("padwise:"), "data/c.jsonl: is empty" in message, (tmp_path / "out").exists()) == (
        2,
        1,
        True,
        False,
    )


@pytest.mark.slow
def test_a_workers_own_error_is_shown(data):
    def start():
        return lambda rows: [][len(rows)]

    with Cluster("local", 1) as cluster, pytest.raises(PadwiseError, match=r"a\.jsonl, rows 1 to .* raised IndexError"):
        list(cluster.map(start, Source.of([str(data / "a.jsonl")], ReadOptions()), 2**20))


@pytest.mark.slow
def test_no_result_comes_from_a_file_that_was_rewritten(data):
    def start():
        return lambda rows: rows[0].file

    with Cluster("local", 1) as cluster:
        results = cluster.map(start, Source.of([str(data)], ReadOptions()), 2**20)
        seen = [next(results)]
        write_rows(data / "b.jsonl", [{"text": "new"}])
        with pytest.raises(PadwiseError, match=r"b\.jsonl: changed during this run"):
            seen.extend(results)
    assert set(seen) == {str(data / "a.jsonl")}
