import json
import sys

import pytest
from dry_runs import running_in
from tiny import contents, save_weights


@pytest.fixture
def project(folder):
    save_weights(folder)
    return folder.parent


@pytest.fixture
def dry_run(project, padwise):
    """Gives the status, the report and the messages. It also holds that no file and no process is left."""

    def run(script, *options, command=(sys.executable, "train.py"), **environment):
        (project / "train.py").write_text(script)
        before = (contents(project), set(project.rglob("*")))
        status, out, messages = padwise("dry-run", "--format=json", *options, "--", *command, **environment)
        assert not running_in(project)
        assert (contents(project), set(project.rglob("*"))) == before
        return status, out and json.loads(out), messages

    return run
