"""Do what a finding's remedy says, to the letter."""

import contextlib
import io
import json
import re
import shlex
import tempfile
from pathlib import Path

from typer.main import get_command

from padwise.cli import app


def follow(finding, model, **names):
    """Runs the first padwise command that the remedy prints, and gives the folder that it wrote."""
    output = Path(tempfile.mkdtemp(dir=Path(model).parent), "out")
    names = {"MODEL": model, "DIR": output, **names}
    words = shlex.split(re.search(r"`padwise (.+?)`", finding.remedy)[1])
    with contextlib.redirect_stdout(io.StringIO()):
        get_command(app).main([str(names.get(word, word)) for word in words], standalone_mode=False)
    return output


def set_as_told(finding, folder):
    """For a remedy such as "Set KEY to VALUE in FILE.", whose file is otherwise each place of the finding."""
    key, value, file = re.match(r"Set ([\w.]+) to (\[.*?\]|\w+)(?: in (\S+\.json))?", finding.remedy).groups()
    for name in [file] if file else {each.file for each in finding.locations if each.key == key}:
        section = document = json.loads((folder / name).read_text("utf-8"))
        *parents, last = key.split(".")
        for parent in parents:
            section = section[parent]
        section[last] = json.loads(value)
        (folder / name).write_text(json.dumps(document), "utf-8")


def lora_arguments(advice):
    """The arguments that follow `LoraConfig(..., ` in a remedy, or in what `add-tokens` prints."""
    return eval(f"dict({re.search(r'LoraConfig[(]...,(.+?)[)]', ' '.join(advice.split()))[1]})")
