"""Run every row of some files through a model, into one output in the same order, resuming an unfinished run."""

import base64
import json
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice, takewhile
from typing import IO, Any, NamedTuple, Protocol, TypedDict

import numpy as np
from tqdm.auto import tqdm

from padwise.audit.scan.read_log import ReadLog, reading_of
from padwise.errors import PadwiseWarning
from padwise.jobs.cluster import Cluster
from padwise.jobs.journal import Journal, open_journal
from padwise.records.outputs.file import atomic_file
from padwise.records.reader import Row
from padwise.records.record import Exchange, Text
from padwise.records.source import Source
from padwise.wording import count, listed

STATIC_BATCH = 32  # the batch size that padding is worked out for


_MOST_LISTED = 10


class RowFacts(TypedDict, total=False):
    """What an entry says of its row, where there is anything to say."""

    reading: str
    notes: list[str]
    is_empty: bool


class Entry(RowFacts):
    """One row's result, as the journal keeps it."""

    result: Any
    error: str | None
    tokens: list[int]  # in and out
    unk_tokens: list[int]  # in and out
    is_cut: bool


class Work(Protocol):
    def entries(self, rows: Iterator[Row]) -> Iterator[Entry]:
        """One for each row, in order."""


class Job(NamedTuple):
    start: Callable[[], Work]  # loads the model, where the work is done
    write: Callable[[IO[bytes], Iterator[Entry], int], None]  # takes the entries, and their number
    shard: int  # characters for a cluster's worker at a time: enough for full batches, and little to lose


@dataclass
class Summary:
    rows: int = 0
    resumed: int = 0  # rows from an earlier run
    failed: int = 0
    first_error: str | None = None
    cut: int = 0
    first_cut: list[int] = field(default_factory=list)  # their indexes in the output
    empty: int = 0
    first_empty: list[int] = field(default_factory=list)
    log: ReadLog = field(default_factory=ReadLog)
    tokens: list[int] = field(default_factory=lambda: [0, 0])
    unk_tokens: list[int] = field(default_factory=lambda: [0, 0])
    static_slots: int = 0  # in padded batches of `STATIC_BATCH`, in the data's order
    new_tokens: list[int] = field(default_factory=lambda: [0, 0])  # of this run alone
    seconds: float = 0.0

    def count(self, entries: Iterator[Any]) -> Iterator[Entry]:
        """Passes the entries on."""
        while batch := list(islice(entries, STATIC_BATCH)):
            ran = [entry["tokens"] for entry in batch if not entry["error"]]
            self.static_slots += len(ran) * sum(map(max, zip(*ran, strict=True)))
            for entry in batch:
                self.first_error = self.first_error or entry["error"]
                self.failed += bool(entry["error"])
                self.cut += entry["is_cut"]
                self.empty += entry.get("is_empty", False)
                for key, indexes in (("is_cut", self.first_cut), ("is_empty", self.first_empty)):
                    if entry.get(key) and len(indexes) < _MOST_LISTED:
                        indexes.append(self.rows)
                self.log.add(entry.get("notes", ()), entry.get("reading"))
                for side in (0, 1) if not entry["error"] else ():
                    self.tokens[side] += entry["tokens"][side]
                    self.unk_tokens[side] += entry["unk_tokens"][side]
                    if self.rows >= self.resumed:
                        self.new_tokens[side] += entry["tokens"][side]
                self.rows += 1
            yield from batch


def run_job(
    job: Job,
    source: Source,
    output: str,
    header: Mapping[str, Any] | None,
    *,
    restart: bool,
    overwrite: bool,
    cluster: Cluster | None,
) -> Summary:
    """`header` is all that results depend on."""

    def start_worker() -> Callable[[list[Row]], list[Entry]]:
        work = job.start()
        return lambda shard: list(work.entries(iter(shard)))

    with open_journal(output, header, restart=restart) as journal:
        journal.migrate(lambda rows: sum(1 for _ in takewhile(_was_read_alike, islice(source.rows(), rows))))
        summary, rest = Summary(resumed=journal.rows), source.after(journal.rows) if journal.rows else source
        if cluster:
            entries: Iterator[Entry] = chain.from_iterable(cluster.map(start_worker, rest, job.shard, runs_model=True))
        else:
            entries = job.start().entries(rest.rows())
        began = time.perf_counter()
        _fill(journal, entries)
        summary.seconds = time.perf_counter() - began
        with atomic_file(output, overwrite=overwrite) as file:
            job.write(file, summary.count(journal.entries()), journal.rows)
    if summary.empty:
        where = at_indexes(summary.first_empty, summary.empty)
        message = f"{count(summary.empty, 'row')} had no text, {where}. Each keeps its place in the output."
        warnings.warn(message, PadwiseWarning, stacklevel=1)
    return summary


def at_indexes(first: list[int], total: int) -> str:
    more = [f"{total - len(first):,} more"] if total > len(first) else []
    return f"at index {listed([*first, *more], most=_MOST_LISTED + 1)}"


def facts_of(row: Row, *, answers_are_chats: bool) -> RowFacts:
    facts = RowFacts(notes=list(row.notes)) if row.notes else RowFacts()
    if _is_empty(row):
        facts["is_empty"] = True
    elif reading := reading_of(row, answers_are_chats=answers_are_chats):
        facts["reading"] = reading
    return facts


def _is_empty(row: Row) -> bool:
    match row.record:
        case Text(text) | Exchange(text):
            return not text or text.isspace()
    return False


def _was_read_alike(row: Row) -> bool:
    """The first release passed over an empty row, and ended a line at a lone CR."""
    return not _is_empty(row) and not (isinstance(row.record, Text) and "\r" in row.record.text)


def _fill(journal: Journal, entries: Iterable[Entry]) -> None:
    for entry in tqdm(entries, initial=journal.rows, unit=" rows", leave=False, smoothing=0, disable=None):
        journal.append(entry)


def error_in(row: Row, cause: object) -> str | None:
    return None if cause is None else f"{row.file}, row {row.number}: {cause}."


def write_array(file: IO[bytes], entries: Iterator[Entry], rows: int) -> None:
    """Each result is float32, in base64."""
    for index, entry in enumerate(entries):
        vector = base64.b64decode(entry["result"])
        if index == 0:
            header = {"descr": "<f4", "fortran_order": False, "shape": (rows, len(vector) // 4)}
            np.lib.format.write_array_header_1_0(file, header)
        file.write(vector)


def write_lines(file: IO[bytes], entries: Iterator[Entry], rows: int) -> None:
    for index, entry in enumerate(entries):
        line = {"index": index, **entry["result"], **({"error": entry["error"]} if entry["error"] else {})}
        file.write(json.dumps(line).encode() + b"\n")
