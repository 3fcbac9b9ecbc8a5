"""Give the tokenized rows of a data file or a data set the checks that a batch gets."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from padwise.audit.finding import Location
from padwise.audit.ignores import FileIgnores
from padwise.audit.measure.batch.comparison import Known
from padwise.audit.measure.batch.examined import Execution
from padwise.audit.measure.batch.parsed_batch import ParsedBatch
from padwise.audit.measure.batch.reading import read_batch, training_task
from padwise.audit.measure.batch.rollouts.masks import by_loss_mask, sequences_of
from padwise.audit.measure.batch.rollouts.prompts import prompts_of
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
        records = [(row, row.record) for row in rows if isinstance(row.record, Tokenized | Packed)]
        rollouts = {
            at: each.rollout for at, (_, each) in enumerate(records) if isinstance(each, Tokenized) and each.rollout
        }
        reply_columns = {at: each.prompt_width for at, each in rollouts.items()}
        tokenized = TokenizedRows([each.stored or {} for _, each in records], self.reference, reply_columns)
        if not tokenized.batches:
            return BatchAudit()

        def locate(index: int, key: str, column: int) -> Location:
            row = records[index][0]
            if rollout := rollouts.get(index):
                width = rollout.prompt_width
                key, column = (rollout.prompt, column) if column < width else (rollout.response, column - width)
            return Location(row.file, None, row.number, row.line, f"{key}[{column}]")

        ignore = {*self.ignore, *self.file_ignores.rules_for(rows[0].file)}
        audit = tokenized.audit(ignore, Known(self.max_length), locate)
        audit.skipped = [
            each for each in audit.skipped if each.reason == self.reference.problem or each.rule in self.ignore
        ]
        return audit


class TokenizedRows:
    """Rows of ids, in batches of the same columns and about the same length, so that padding costs little."""

    def __init__(
        self, rows: Sequence[StoredColumns], reference: Reference, reply_columns: Mapping[int, int] | None = None
    ) -> None:
        """`reply_columns` says, for the index of each row that is a rollout, where its first sample starts."""
        self._reference, self._reply_columns = reference, reply_columns or {}
        groups: dict[object, list[tuple[int, Arrays]]] = {}
        for index, row in enumerate(rows):
            if arrays := self._arrays(row):
                kind = *arrays, len(arrays["input_ids"]).bit_length(), index in self._reply_columns
                groups.setdefault(kind, []).append((index, arrays))
        self._members = list(groups.values())
        self.batches = [self._batch(group) for group in self._members]

    def audit(self, ignore: Collection[str], known: Known, locate: Callable[[int, str, int], Location]) -> BatchAudit:
        """Apply the batch rules. `locate` gets the index of a row, the name of an array and a column."""

        def in_rows(batch: int, key: str, row: int, column: int) -> Location:
            return locate(self._members[batch][row][0], key, column)

        audit = audit_batches(self.batches, self._reference, ignore, Execution(), known, locate=in_rows)
        for found in audit.faults.values():
            found.locations.sort(key=lambda place: (place.file or "", place.row))
        return audit

    def _arrays(self, stored: StoredColumns) -> Arrays | None:
        """Turn a row's columns into arrays. Return None if the row is empty or a bad record."""
        size = len(stored.get("input_ids", ()))
        is_seq2seq = self._reference.spec.architecture.kind == "encoder-decoder"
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

    def _batch(self, members: Sequence[tuple[int, Arrays]]) -> ParsedBatch:
        spec, rows = self._reference.spec, [arrays for _, arrays in members]
        fillers = {name: filler_of(name) for name in rows[0]} | {
            "input_ids": min(self._reference.roles.pads, default=0)
        }
        batch = {name: _padded([row[name] for row in rows], filler) for name, filler in fillers.items()}
        present = _padded([np.ones_like(row["input_ids"]) for row in rows], 0)
        batch.setdefault("attention_mask", present)
        task = training_task(spec) if spec.architecture.kind == "decoder" else None
        parsed = read_batch(batch, self._reference, task, absent=present == 0)
        if members[0][0] not in self._reply_columns or task != "causal":
            return parsed
        columns = [self._reply_columns[index] for index, _ in members]
        return prompts_of(parsed, by_loss_mask(parsed, sequences_of(parsed), columns))


def _padded(rows: Sequence[NDArray[np.int64]], filler: int) -> NDArray[np.int64]:
    lengths = list(map(len, rows))
    return Layout.of(lengths, "right", width=max(1, *lengths)).pad(rows, filler)
