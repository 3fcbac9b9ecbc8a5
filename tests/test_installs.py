"""padwise where people install it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tiny import save_weights

import padwise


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
