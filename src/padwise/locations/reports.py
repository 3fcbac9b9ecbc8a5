"""Tell padwise's own reports by how they start. One that lies beside a model or its data is no input."""

import os
import re
from contextlib import suppress
from pathlib import Path

MARKDOWN_MARK = "<!-- padwise report -->"
TEXT_MARK = "padwise report"

_START = re.compile(
    "|".join(
        [
            f"({MARKDOWN_MARK}|{TEXT_MARK})\r?\n",
            r'\{\s+"schema": \d+,\s+"model": ".*",\s+"ok": (true|false),\r?\n',
            r'\{\s+"\$schema": "[^"]*sarif[^"]*",[^}]*"name": "padwise",',
            r"\s*<!doctype html>[\s\S]*<title>padwise: ",
        ]
    )
)


def is_report(file: str | Path) -> bool:
    """Tell whether padwise wrote a file as a report. A URI is not read, nor is a pipe, which that would empty."""
    if os.path.isfile(file):  # noqa: PTH113 - Path's raises on a name that is too long
        with suppress(OSError), Path(file).open("rb") as opened:
            return _START.match(opened.read(4096).decode("latin-1")) is not None
    return False
