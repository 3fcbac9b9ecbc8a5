"""Run every row of some files through a model, into one output in the same order, resuming an unfinished run."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, tee
from typing import Any

from tqdm.auto import tqdm

from padwise.errors import PadwiseWarning
from padwise.jobs.cluster import Cluster
from padwise.jobs.entry import JournalEntry, is_empty, was_read_alike
from padwise.jobs.journal import Journal, open_journal
from padwise.jobs.keeping import require_kept_in_files, stored, with_kept_required
from padwise.jobs.output import Output
from padwise.jobs.summary import Summary, at_indexes
from padwise.records.outputs.file import atomic_file
from padwise.records.reader import Row
from padwise.records.record import Text
from padwise.records.source import Source
from padwise.wording import count

Work = Callable[[Iterator[Row]], Iterator[JournalEntry]]  # one entry for each row, in order


def run_job(
    start: Callable[[], Work],
    source: Source,
    output: Output,
    header: Mapping[str, Any] | None,
    *,
    restart: bool,
    overwrite: bool,
    cluster: Cluster | None,
) -> Summary:
    """Write each row's result. Each worker calls `start`. `header` is all that results depend on; a pipe has none."""

    def start_worker() -> Callable[[list[Row]], list[JournalEntry]]:
        work = start()
        return lambda shard: list(_with_kept_values(work, shard))

    if header:
        require_kept_in_files(source)
    with open_journal(output.name, header, restart=restart) as journal:
        if journal.rows:
            journal.keep_first(_rows_read_alike(journal, source))
        summary, rest = Summary(resumed=journal.rows), source.after(journal.rows) if journal.rows else source
        if cluster:
            shards = cluster.map(start_worker, rest, output.kind.shard, runs_model=True)
            entries: Iterator[JournalEntry] = chain.from_iterable(shards)
        else:
            rows = rest.rows() if header else with_kept_required(rest.rows(), source.options.kept)
            entries = _with_kept_values(start(), rows)
        began = time.perf_counter()
        for entry in tqdm(entries, initial=journal.rows, unit=" rows", leave=False, smoothing=0, disable=None):
            journal.append(entry)
        summary.seconds = time.perf_counter() - began
        summary.count(journal.entries())
        summary.totals += output.kind.totals(journal.entries())
        with atomic_file(output.name, overwrite=overwrite) as file:
            output.write(file, journal.entries, journal.rows)
    if summary.empty:
        where = at_indexes(summary.first_empty, summary.empty)
        message = f"{count(summary.empty, 'row')} had no text, {where}. Each keeps its place in the output."
        warnings.warn(message, PadwiseWarning, stacklevel=1)
    return summary


def _with_kept_values(work: Work, rows: Iterable[Row]) -> Iterator[JournalEntry]:
    for_work, waiting = tee(rows)
    for entry, row in zip(work(for_work), waiting, strict=True):
        if row.kept:
            entry["kept"] = {column: stored(value) for column, value in row.kept.items()}
        yield entry


def _rows_read_alike(journal: Journal, source: Source) -> int:
    """Count the journal's first entries whose rows this run reads the same way. The rest must be done again."""
    for index, (entry, row) in enumerate(zip(journal.entries(), source.rows(), strict=False)):
        # A journal without empty rows passed over those, and ended a line at a lone CR.
        has_lone_cr = isinstance(row.record, Text) and "\r" in row.record.text
        is_shifted = not journal.keeps_empty_rows and (has_lone_cr or is_empty(row, reads_answer=False))
        if is_shifted or not was_read_alike(entry, row):
            return index
    return journal.rows
