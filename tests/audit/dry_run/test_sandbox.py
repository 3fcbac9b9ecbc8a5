"""The sandbox, against the same steps run for real."""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import file_steps
import pytest
from dry_runs import needs_linux
from hypothesis import given, settings
from hypothesis import strategies as st

from padwise import PadwiseError
from padwise.audit.checks.training.dry_run.sandbox.sandbox import Sandbox

pytestmark = needs_linux

FILES = ["last.pt", "best/model.pt", "best/config.json", "runs/1/model.pt"]
PATHS = st.sampled_from([*FILES, "best", "runs", "runs/1", "latest", "latest/model.pt", "empty", "new", "new/model.pt"])
STEPS = st.lists(st.tuples(st.sampled_from(list(file_steps.STEPS)), PATHS, PATHS), min_size=20, max_size=40)


def make_project(folder):
    for name in FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"old {name}")
    (folder / "empty").mkdir()
    (folder / "latest").symlink_to("best")
    with closing(sqlite3.connect(folder / "runs.db")) as database:
        database.execute("create table runs (id)")
    return folder


def fingerprint(folder):
    """The time of a file's last change shows a write, a move or a new mode even if it was undone."""
    return file_steps.state_of(folder), {path: path.lstat().st_ctime_ns for path in [folder, *folder.rglob("*")]}


def command_for(steps, output):
    return [sys.executable, "-I", "-S", file_steps.__file__, json.dumps(steps), str(output)]


def run_for_real(steps, home):
    subprocess.run(command_for(steps, home / "out.json"), cwd=make_project(home / "real"), check=True)
    return json.loads((home / "out.json").read_text())


def check_sandbox(steps):
    with tempfile.TemporaryDirectory() as name, ExitStack() as cleanup:
        (own := (home := Path(name).resolve()) / "sandbox").mkdir()
        before, sandbox = fingerprint(project := make_project(home / "project")), Sandbox(own, (), cleanup)
        command = ["env", "-C", str(project), *command_for(steps, output := sandbox.records / "out.json")]
        with sandbox.running(command, os.environ):
            while sandbox.tracer.status is None:
                sandbox.tracer.raise_failure()
                time.sleep(0.01)
        assert fingerprint(project) == before
        assert json.loads(output.read_text()) == run_for_real(steps, home)


@settings(max_examples=4)
@given(STEPS)
def test_a_script_sees_its_changes_and_the_disk_does_not(steps):
    check_sandbox(steps)


@pytest.mark.slow
@settings(max_examples=100)
@given(STEPS)
def test_that_holds_for_many_scripts(steps):
    check_sandbox(steps)


@pytest.mark.slow
@settings(max_examples=5)
@given(STEPS)
def test_that_holds_under_the_command(steps):
    with tempfile.TemporaryDirectory() as name:
        before = fingerprint(project := make_project((home := Path(name).resolve()) / "project"))
        command = [sys.executable, "-m", "padwise", "dry-run", "--", *command_for(steps, "/dev/stderr")]
        messages = subprocess.run(command, cwd=project, capture_output=True, text=True, check=False).stderr
        assert fingerprint(project) == before
        assert json.JSONDecoder().raw_decode(messages)[0] == run_for_real(steps, home)


def test_a_sandbox_that_does_not_hold_starts_nothing(tmp_path):
    (tmp_path / "sandbox").mkdir()
    with ExitStack() as cleanup:
        sandbox = Sandbox(tmp_path / "sandbox", (), cleanup)
        sandbox.tracer.handlers = dict.fromkeys(sandbox.tracer.handlers, lambda call: None)
        with sandbox.running(["touch", str(tmp_path / "started")], os.environ):
            sandbox.tracer.join()
        with pytest.raises(PadwiseError, match=r"was not started.*a trial write was not held back"):
            sandbox.tracer.raise_failure()
    assert not (tmp_path / "started").exists()


def test_a_file_that_the_user_may_not_write_does_not_open(tmp_path, monkeypatch):
    (theirs := tmp_path / "theirs").touch()
    (tmp_path / "sandbox").mkdir()
    monkeypatch.setattr(os, "access", lambda path, mode: path != str(theirs))  # since root may write any file
    with ExitStack() as cleanup:
        sandbox = Sandbox(tmp_path / "sandbox", (), cleanup)
        with sandbox.running(["sh", "-c", f"echo more >> {theirs}"], os.environ):
            sandbox.tracer.join()
        assert (sandbox.tracer.status != 0, list(sandbox.held_back())) == (True, [])
