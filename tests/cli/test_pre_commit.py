import re
import subprocess
from pathlib import Path

import pytest
import yaml
from tiny import edit, write_chat_model

ROOT = Path(__file__).parents[2]


@pytest.fixture
def checked(run, tmp_path):
    """In a repository with two models, gives the hook's status and the models that it reported on."""
    write_chat_model(tmp_path / "good")
    edit(write_chat_model(tmp_path / "no pad") / "tokenizer_config.json", pad_token=None)
    Path("config.json").write_text('{"another": "program"}')
    subprocess.run("git init -q && git add .", shell=True, check=True)

    def checked(*words):
        status, out, _ = run("pre-commit", "--format", "markdown", *words)
        return status, re.findall("^## padwise: `(.*)`", out, re.MULTILINE)

    return checked


def test_each_changed_model_is_checked_once(checked):
    assert checked("--strict", "good/config.json", "good/tokenizer.json") == (0, ["good"])
    assert checked("--strict", "no pad/tokenizer.json", "good/config.json") == (1, ["no pad", "good"])
    assert checked("config.json") == (0, [])


def test_no_files_mean_every_model(checked):
    assert checked() == (0, ["good", "no pad"])


def test_changed_data_checks_the_configured_model(checked):
    Path("pyproject.toml").write_text('[tool.padwise]\nmodel = "good"\ndata = ["rows.jsonl"]')
    Path("rows.jsonl").write_text('{"text": "a"}\n{\n')
    assert checked("rows.jsonl") == (1, ["good"])


def test_a_model_that_cannot_be_read_fails_and_stops_no_other(checked):
    assert checked("./absent", "good/config.json") == (2, ["good"])


def test_the_hook_is_given_a_models_files(folder):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    assert all(re.search(hook["files"], str(path)) for path in [*folder.iterdir(), "pyproject.toml"])
    assert not re.search(hook["files"], "train.py")
