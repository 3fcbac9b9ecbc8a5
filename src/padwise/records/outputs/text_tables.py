"""Write a table as JSONL, CSV or TSV."""

import json
import re
import warnings
from collections.abc import Iterable
from decimal import Decimal
from typing import IO, Any

from padwise.errors import PadwiseWarning
from padwise.records.outputs.json_values import as_json, as_plain_text
from padwise.records.outputs.table import OutputTable
from padwise.wording import count

# What a spreadsheet would run. It also matches after apostrophes, so that taking one off always gives the text back.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@＝＋－＠])")
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")


def write_jsonl(file: IO[bytes], table: OutputTable) -> None:
    for row in table.rows():
        file.write(as_json(row).encode() + b"\n")


def write_csv(file: IO[bytes], table: OutputTable, separator: str = ",") -> None:
    """Write a table with every text quoted, which tells a text from a number and an empty one from null."""
    unseen = set(table.optional)
    for row in table.rows():
        unseen -= row.keys()
    names = [name for name in table.types if name not in unseen]

    def write(values: Iterable[Any]) -> int:
        """Write one line, and return how many of its values looked like formulas."""
        cells = [(value, _is_formula(value)) for value in values]
        line = separator.join(_cell(f"'{value}" if is_formula else value) for value, is_formula in cells)
        file.write(f"{line}\r\n".encode(errors="backslashreplace"))
        return sum(is_formula for _, is_formula in cells)

    if formulas := write(names) + sum(write(map(row.get, names)) for row in table.rows()):
        message = (
            f"{count(formulas, 'text')} began as a spreadsheet's formula does, and got an apostrophe in front. "
            "For texts as they are, write .jsonl or .parquet."
        )
        warnings.warn(message, PadwiseWarning, stacklevel=1)


def _is_formula(value: Any) -> bool:
    return isinstance(value, str) and bool(_FORMULA.match(value)) and not _NUMBER.fullmatch(value)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, int | float | Decimal):
        return str(value) if isinstance(value, Decimal) else json.dumps(value)
    text = as_json(value, ensure_ascii=False) if isinstance(value, list | dict) else as_plain_text(value)
    return '"' + text.replace('"', '""') + '"'
