"""padwise where people install it."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from tiny import save_weights

import padwise

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_a_read_only_install_with_no_writable_cache(folder, tmp_path):
    """A file stands where each cache's folder would be made, since permissions do not stop root."""
    package = shutil.copytree(
        Path(padwise.__file__).parent, tmp_path / "site/padwise", ignore=shutil.ignore_patterns("__pycache__")
    )
    for inner in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        (inner / "__pycache__").touch()
    (tmp_path / "home").touch()
    inherited = {key: value for key, value in os.environ.items() if key not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
    environment = inherited | {"PYTHONPATH": str(package.parent), "HOME": str(tmp_path / "home")}
    save_weights(folder)
    (tmp_path / "texts.txt").write_text("the user asks\n")

    for command in (["embed", "--pooling", "mean"], ["generate", "--max-new-tokens", "2"]):
        arguments = [sys.executable, "-m", "padwise", *command, folder, "texts.txt", "-o", command[0]]
        done = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert (done.returncode, done.stderr) == (0, "")
    expected = padwise.Embedder(folder, "mean", tuned=False).embed(["the user asks"])
    assert np.allclose(np.load(tmp_path / "embed"), expected, atol=1e-5)


@pytest.mark.slow
def test_the_plain_install_works_without_torch(folder, tmp_path):
    """From a wheel, in a new environment: so the package holds all its files, and names all that it imports."""
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env/bin"
    subprocess.run([programs / "pip", "install", "--quiet", ROOT], check=True)
    assert "torch" not in subprocess.check_output([programs / "pip", "freeze"], text=True)

    def run(*arguments):
        command = [programs / "padwise", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    chats = ROOT / "examples/chats.jsonl"
    assert run("check", folder, chats, "--max-length", "2048", "--format", "html", "-o", "report.html").returncode == 0
    assert run("pack", folder, chats, "--max-length", "2048", "-o", "packed.parquet").returncode == 0
    refused = run("generate", folder, chats, "-o", "replies.jsonl")
    assert (refused.returncode, "needs the torch extra" in refused.stderr) == (2, True)


def test_no_extra_for_users_holds_back_their_trainer():
    requirements = [Requirement(text) for text in importlib.metadata.requires("padwise")]
    for_users = [
        each
        for each in requirements
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("torch", "serve", "ray", "all"))
    ]
    bounds = {each.name: each.specifier for each in for_users}
    assert not any(bounds.get(name) for name in ("trl", "peft", "datasets", "accelerate"))
    assert "5.5.0" in bounds["transformers"]
