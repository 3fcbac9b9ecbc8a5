"""A sample of the rows that a run will train on, as its own collator prepares them."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from padwise.audit.checks.tokenized_rows import TokenizedRows
from padwise.audit.finding import Location
from padwise.audit.measure.batch.comparison import Known
from padwise.audit.measure.batch.parsed_batch import ParsedBatch
from padwise.audit.measure.batch.reading import read_batch, training_task
from padwise.audit.measure.reference.reference import Reference
from padwise.audit.rules.batch_runner import BatchAudit
from padwise.batch_keys import IGNORE_INDEX, TOKEN_TARGETS
from padwise.errors import PadwiseError
from padwise.records.record import StoredColumns


class DataSetSample:
    """Reads what the recorder's `collated_sample` gave."""

    def __init__(self, collated: Mapping[str, Any] | None, reference: Reference) -> None:
        self._size = collated["size"] if collated else 0
        numbered = list(_rows(collated, reference)) if collated else []
        self._numbers = [number for number, _ in numbered]
        self._rows = TokenizedRows([row for _, row in numbered], reference)

    @property
    def batches(self) -> list[ParsedBatch]:
        return self._rows.batches

    def audit(self, ignore: Collection[str], known: Known) -> BatchAudit:
        def locate(index: int, key: str, column: int) -> Location:
            number = self._numbers[index]
            return Location(None, key, number + 1, None, f"{key}[{column}] of the data set's row {number}")

        if not self.batches:
            return BatchAudit()
        audit = self._rows.audit(ignore, known, locate)
        audit.compared.data_set_rows, audit.compared.data_set_size = len(set(self._numbers)), self._size
        return audit


def _rows(collated: Mapping[str, Any], reference: Reference) -> Iterator[tuple[int, StoredColumns]]:
    """Yield the collated rows, without their labels if the script changes those. Random masks are left out too."""
    first, given, task = collated["first"], collated["given"], training_task(reference.spec)
    if any(key in given and key not in first for key in ("attention_mask", "position_ids")):
        return  # The script lays its batches out itself, so a row's pads and boundaries are not known.
    try:
        own, used = (read_batch(each, reference, task, is_sampled=False) for each in (first, given))
    except PadwiseError:
        return
    keeps_labels = task != "mlm" and own.labels is not None and used.labels is not None
    keeps_labels = keeps_labels and np.array_equal(_trained(own), _trained(used))
    if task == "causal" and not keeps_labels and used.last_targets is not None:
        return  # A row's last token is only among its labels.
    for number, arrays in collated["rows"]:
        kept = {key: rows for key, rows in arrays.items() if keeps_labels or key not in TOKEN_TARGETS}
        if own.label_shifts.any() and not used.label_shifts.any() and "labels" in kept:
            kept["shift_labels"] = kept.pop("labels")
        if all(np.ndim(rows) == 2 and len(rows) == len(kept["input_ids"]) for rows in kept.values()):
            yield from ((number, dict(zip(kept, row, strict=True))) for row in zip(*kept.values(), strict=True))


def _trained(batch: ParsedBatch) -> Any:
    """Give the labels that count. Nothing predicts a decoder's first token."""
    assert batch.labels is not None
    return np.where(batch.firsts, IGNORE_INDEX, batch.labels) if batch.task == "causal" else batch.labels
