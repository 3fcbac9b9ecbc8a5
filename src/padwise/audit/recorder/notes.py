"""The files through which a dry run's processes speak to padwise. All stand in one folder."""

from __future__ import annotations

import json
from pathlib import Path

STARTED = "started"  # a folder with a file for each process in which the recorder runs
INSPECTED = "inspected"  # a folder with a file for each socket whose requests the recorder reads
HELD_BACK = "held-back.jsonl"

# In a folder for each process:
RECORD, MODEL = "record.json", "model"
TRAINED = "trained"  # is made at the first backward pass
STOPPED = "stopped"  # holds the reason, if that was a failure


def note_held_back(folder: Path, action: str, target: str) -> None:
    with (folder / HELD_BACK).open("a", encoding="utf-8") as file:
        file.write(json.dumps([action, target]) + "\n")
