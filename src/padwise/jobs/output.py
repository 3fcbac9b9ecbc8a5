"""Write a finished journal as the output, in the format that the output's name gives."""

import base64
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import IO, Any

import numpy as np

from padwise.errors import PadwiseError
from padwise.jobs.entry import JournalEntry
from padwise.jobs.keeping import restored
from padwise.jobs.kinds import JobKind
from padwise.records.kept import kept_columns
from padwise.records.outputs.table import OutputTable
from padwise.records.outputs.text_tables import write_csv, write_jsonl


def _write_parquet(file: IO[bytes], table: OutputTable) -> None:
    from padwise.records.outputs.parquet_table import write_parquet  # pyarrow takes 30 MB

    write_parquet(file, table)


_WRITERS: dict[str, Callable[[IO[bytes], OutputTable], None]] = {
    ".jsonl": write_jsonl,
    ".parquet": _write_parquet,
    ".csv": write_csv,
    ".tsv": partial(write_csv, separator="\t"),
}
# Readers of these would fail on what is written. Any other name is the user's own affair.
_OTHER_FORMATS = frozenset(
    {".npy", ".npz", ".arrow", ".feather", ".pq", ".xlsx", ".pkl", ".gz", ".bz2", ".xz", ".zst", ".zip"}
)


@dataclass(frozen=True)
class Output:
    name: str  # a path or a URI
    kind: JobKind
    kept: Mapping[str, str]  # the data's column for each name

    @staticmethod
    def of(name: str, kind: JobKind, keep: Sequence[str]) -> "Output":
        output = Output(name, kind, kept_columns(keep, kind.output_keys))
        if output.kept and output._is_array:
            raise PadwiseError(
                f"{name}: would be an array, with no columns for --keep. Write .parquet, .jsonl or .csv."
            )
        usual = ".npy" if output._is_array else ".jsonl"
        if output._suffix in _OTHER_FORMATS - {usual}:
            raise PadwiseError(
                f"{name}: padwise does not write that format. End the name in {usual}, .parquet, .csv or .tsv."
            )
        return output

    @property
    def _suffix(self) -> str:
        return PurePath(self.name).suffix.lower()

    @property
    def _is_array(self) -> bool:
        return self.kind.gives_vectors and self._suffix not in _WRITERS

    def write(self, file: IO[bytes], entries: Callable[[], Iterator[JournalEntry]], rows: int) -> None:
        if self._is_array:
            _write_array(file, entries(), rows)
            return
        types = {"index": "int64", **dict.fromkeys(self.kept), **self.kind.columns, "error": "string"}
        table = OutputTable(lambda: self._rows(entries()), types, optional=frozenset(self.kind.columns))
        _WRITERS.get(self._suffix, write_jsonl)(file, table)

    def _rows(self, entries: Iterator[JournalEntry]) -> Iterator[dict[str, Any]]:
        for index, entry in enumerate(entries):
            values = {column: restored(value) for column, value in entry.get("kept", {}).items()}
            kept = {name: values.get(column) for name, column in self.kept.items()}
            error = {"error": entry["error"]} if entry["error"] else {}
            yield {"index": index, **kept, **self.kind.values(entry), **error}


def _write_array(file: IO[bytes], entries: Iterator[JournalEntry], rows: int) -> None:
    for index, entry in enumerate(entries):
        vector = base64.b64decode(entry["result"])
        if index == 0:
            header = {"descr": "<f4", "fortran_order": False, "shape": (rows, len(vector) // 4)}
            np.lib.format.write_array_header_1_0(file, header)
        file.write(vector)
