"""The commands, which choose the GPU by themselves."""

import json
import re
import subprocess
import sys

import pytest
import torch
from dry_runs import LOAD, LOOP, RIGHT, TRAINER, needs_linux, serious
from tiny import NEEDS_CUDA, chat, contents, save_weights, write_rows

pytestmark = NEEDS_CUDA
WITH_TRAINER = LOAD + "model.float()" + TRAINER.replace("use_cpu=True", "bf16=True")


def loop(loss):
    return LOAD + "model.to('cuda')" + LOOP.format(loss=loss).replace('"pt")', '"pt").to("cuda")')


@pytest.fixture
def project(folder):
    save_weights(folder, torch.float16, num_attention_heads=2)
    return folder.parent


@pytest.mark.parametrize(
    ("command", "options"), [("generate", ["--max-new-tokens=2"]), ("score", []), ("embed", ["--pooling=mean"])]
)
def test_a_job(command, options, project, padwise):
    write_rows(project / "rows.jsonl", [{"text": "the user asks " * n} for n in range(1, 6)])
    for device in ([], ["--device=cpu"]):
        status, _, messages = padwise(command, "model", "rows.jsonl", "-o", f"{len(device)}.jsonl", *options, *device)
        assert status == 0, messages
    found, expected = ([json.loads(line) for line in (project / f"{n}.jsonl").read_text().splitlines()] for n in (0, 1))
    assert len(found) == 5
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for name in {"logprob", "embedding"} & set(ours):
            assert ours[name] == pytest.approx(theirs[name], rel=0.02, abs=0.05)


def test_the_server(project):
    pytest.importorskip("openai")
    from serving import serving

    with serving(project / "model", "--cache-gb", 0.1, fork=False) as server:
        reply = server.client.chat.completions.create(model="m", messages=chat("Hi"), max_tokens=3)
    assert 0 < reply.usage.completion_tokens <= 3


@needs_linux
@pytest.mark.parametrize(
    ("script", "is_healthy"),
    [
        pytest.param(WITH_TRAINER, True, id="trainer"),
        pytest.param(loop(RIGHT), True, id="loop"),
        pytest.param(loop("model(**batch, labels=batch.input_ids).loss"), False, id="pads trained"),
    ],
)
def test_a_dry_run(script, is_healthy, project, padwise):
    (project / "train.py").write_text(script)
    before = contents(project)
    status, output, messages = padwise("dry-run", "--format=json", "--", sys.executable, "train.py")
    assert status in (0, 1), messages
    assert (serious(json.loads(output)) == []) == is_healthy, output
    assert contents(project) == before


def test_an_unpadded_command(project):
    script = loop(f"print('loss', (loss := {RIGHT}).item()) or loss").replace("optimizer.step()", "")
    plain, ours = (
        subprocess.run([*before, sys.executable, "-c", script], cwd=project, capture_output=True, text=True, check=True)
        for before in ([], [sys.executable, "-m", "padwise", "unpad", "--"])
    )
    found, expected = ([*map(float, re.findall(r"loss (\S+)", each.stdout))] for each in (ours, plain))
    assert len(found) == 8
    assert found == pytest.approx(expected, rel=0.01)
    assert "computed" in ours.stderr
