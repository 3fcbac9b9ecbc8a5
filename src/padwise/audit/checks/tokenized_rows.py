"""Give the tokenized rows of a data file the checks that a batch gets."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from padwise.audit.finding import Location
from padwise.audit.ignores import FileIgnores
from padwise.audit.measure.batch.examined import Execution
from padwise.audit.measure.batch.parsed_batch import ParsedBatch
from padwise.audit.measure.batch.reading import read_batch, training_task
from padwise.audit.measure.data.scan import ShardScan
from padwise.audit.measure.data.scanner import Scanner
from padwise.audit.measure.reference.reference import Reference
from padwise.audit.rules.batch_runner import BatchAudit, audit_batches
from padwise.batch_keys import filler_of
from padwise.batching.padding import Layout
from padwise.records.reader import Row
from padwise.records.record import Packed, StoredColumns, Tokenized

Arrays = dict[str, NDArray[np.int64]]


@dataclass(frozen=True)
class AuditingScanner:
    """Scans a shard, and audits those of its rows that are ids already."""

    scanner: Scanner
    reference: Reference
    ignore: Collection[str]
    max_length: int | None
    file_ignores: FileIgnores

    def __call__(self, shard: Iterable[Row]) -> tuple[ShardScan, BatchAudit]:
        seen = self.scanner(rows := list(shard))
        bad = {(place.file, place.row) for place in seen.bad.locations}
        return seen, self._audit([row for row in rows if (row.file, row.number) not in bad])

    def _audit(self, rows: Sequence[Row]) -> BatchAudit:
        """Audit the rows in batches of the same columns and about the same length, so that padding costs little."""
        groups: dict[object, list[tuple[Row, Arrays]]] = {}
        for row in rows:
            if isinstance(row.record, Tokenized | Packed) and (arrays := self._arrays(row.record.stored or {})):
                groups.setdefault((*arrays, len(arrays["input_ids"]).bit_length()), []).append((row, arrays))
        if not (members := list(groups.values())):
            return BatchAudit()

        def locate(batch: int, key: str, index: int, column: int) -> Location:
            row = members[batch][index][0]
            return Location(row.file, None, row.number, row.line, f"{key}[{column}]")

        batches = [self._batch([arrays for _, arrays in group]) for group in members]
        ignore = {*self.ignore, *self.file_ignores.rules_for(rows[0].file)}
        audit = audit_batches(batches, self.reference, ignore, Execution(), max_length=self.max_length, locate=locate)
        audit.skipped = [
            each for each in audit.skipped if each.reason == self.reference.problem or each.rule in self.ignore
        ]
        for found in audit.faults.values():
            found.locations.sort(key=lambda place: (place.file, place.row))
        return audit

    def _arrays(self, stored: StoredColumns) -> Arrays | None:
        """Turn a row's columns into arrays. Return None if the row is empty or a bad record."""
        size = len(stored.get("input_ids", ()))
        is_seq2seq = self.reference.spec.architecture.kind == "encoder-decoder"
        fits = is_seq2seq or len(stored.get("labels", range(size))) == size
        with suppress(OverflowError):
            arrays = {name: np.array(values, np.int64) for name, values in stored.items()}
            if (lengths := arrays.pop("seq_lengths", None)) is not None:
                numbers = np.repeat(np.arange(len(lengths)), lengths)[:size]
                is_real = arrays.get("attention_mask", np.arange(size) < len(numbers)) != 0
                arrays["seq_idx"] = np.full(size, -1)
                arrays["seq_idx"][is_real if is_real.sum() == len(numbers) else slice(len(numbers))] = numbers
            if "seq_idx" in arrays:
                arrays["attention_mask"] = arrays.get("attention_mask", 1) * (arrays["seq_idx"] >= 0)
            return arrays if size and fits else None
        return None

    def _batch(self, rows: Sequence[Arrays]) -> ParsedBatch:
        spec = self.reference.spec
        fillers = {name: filler_of(name) for name in rows[0]} | {"input_ids": min(self.reference.roles.pads, default=0)}
        batch = {name: _padded([row[name] for row in rows], filler) for name, filler in fillers.items()}
        present = _padded([np.ones_like(row["input_ids"]) for row in rows], 0)
        batch.setdefault("attention_mask", present)
        task = training_task(spec) if spec.architecture.kind == "decoder" else None
        return read_batch(batch, self.reference, task, absent=present == 0)


def _padded(rows: Sequence[NDArray[np.int64]], filler: int) -> NDArray[np.int64]:
    lengths = list(map(len, rows))
    return Layout.of(lengths, "right", width=max(1, *lengths)).pad(rows, filler)
