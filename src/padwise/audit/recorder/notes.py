"""The files through which a dry run's processes speak to padwise. All stand in one folder."""

from __future__ import annotations

import json
from pathlib import Path

STARTED = "started"  # a folder with a file for each process in which the recorder runs
INSPECTED = "inspected"  # a folder with a file for each socket whose requests the recorder reads
HELD_BACK = "held-back.jsonl"

# In a folder for each process:
TRAINED = "trained"  # is made at the first backward pass
EXPECTS_TRAINING = "expects-training"  # is made if a script that has not trained yet looks as if it will
SAMPLES = "samples.jsonl"  # each that a model drew, with its prompt
STOPPED = "stopped"  # holds the reason, if that was a failure

# In a folder within that, for each of its models:
RECORD, SOURCES, MODEL = "record.json", "sources.json", "model"
TIKTOKEN = "tiktoken.json"  # in MODEL


def note_held_back(folder: Path, action: str, target: str) -> None:
    with (folder / HELD_BACK).open("a", encoding="utf-8") as file:
        file.write(json.dumps([action, target]) + "\n")


def write_whole(path: Path, text: str) -> None:
    """Write a file whole or not at all, since the process can be ended at any time."""
    (draft := path.with_suffix(".draft")).write_text(text, "utf-8")
    draft.replace(path)
