import sys

import pytest

from padwise.cli import app
from padwise.errors import PadwiseError


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, and gives its status, output and messages."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        try:
            app(list(map(str, arguments)), prog_name="padwise")
        except SystemExit as ending:
            status = ending.code
        except PadwiseError as error:
            status = 2
            print(error, file=sys.stderr)
        return status, *capsys.readouterr()

    return run
