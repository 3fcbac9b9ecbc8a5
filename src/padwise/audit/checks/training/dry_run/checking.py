"""Check what a dry run recorded."""

import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from padwise.audit.checks.training.reporting import audit_training
from padwise.audit.ignores import for_a_copy
from padwise.audit.measure.batch.examined import Execution
from padwise.audit.measure.batch.parsed_batch import ParsedBatch
from padwise.audit.measure.batch.reading import read_batch, training_task
from padwise.audit.measure.reference.reference import Reference
from padwise.audit.measure.training import FrozenRows, TrainerSettings, Training
from padwise.audit.recorder.notes import MODEL
from padwise.audit.report.report import Report
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.files import TOKENIZER_CONFIG, TOKENIZER_JSON
from padwise.checkpoint.reading import read_checkpoint


def check_records(
    records: dict[Path, dict[str, Any]], ignore: Collection[str], tokenizer: str | None, *, has_failed: bool = False
) -> Report:
    """Check the records: one for each process that called a model, by its folder. The first says what the model is."""
    records = {folder: record for folder, record in records.items() if record["trained"]} or records
    folder, first = next(iter(records.items()))
    checkpoint = _checkpoint(folder / MODEL, tokenizer, first["origin"])
    reference = Reference(checkpoint)
    batches = list(_batches(records.values(), reference, has_failed))
    frozen = {name: FrozenRows(ids, np.load(folder / f"{name}.npy")) for name, ids in first.get("frozen", {}).items()}
    settings = TrainerSettings(**first["settings"] or {})
    training = Training(batches, settings, frozen, first["origin"], first["is_adapter"])
    ignore = for_a_copy(ignore, first["origin"] or "")
    return audit_training(first["name"], training, reference, Execution(**first["execution"]), ignore)


def _batches(records: Iterable[dict[str, Any]], reference: Reference, has_failed: bool) -> Iterator[ParsedBatch]:
    """Yield the batches that were trained on. After a failure, yield any later ones too, which may be its cause."""
    given = [
        batch
        for record in records
        for index, batch in enumerate(record["batches"])
        if index in record["trained"] or (has_failed and index > max(record["trained"], default=-1))
    ]
    # One batch may have no gradient, by a reward or a margin. If none has, then no token is trained.
    for batch in [each for each in given if each.get("has_gradient", True)] or given:
        known = {"predicts_tokens": not has_failed} | batch  # a loss that was not reached shows nothing
        yield read_batch(known, reference, training_task(reference.spec), is_sampled=batch.get("is_sampled"))


def _checkpoint(folder: Path, tokenizer: str | None, origin: str) -> Checkpoint:
    """Read the model, with its tokenizer as the script had it, and not as this transformers would rebuild it."""
    if (folder / TOKENIZER_JSON).exists():
        settings = json.loads((folder / TOKENIZER_CONFIG).read_bytes())
        settings = {key: value for key, value in settings.items() if key != "auto_map"}
        (folder / TOKENIZER_CONFIG).write_text(json.dumps(settings | {"tokenizer_class": "TokenizersBackend"}), "utf-8")
    has_own = (folder / TOKENIZER_CONFIG).exists()
    return read_checkpoint(folder, tokenizer=tokenizer or (None if has_own else origin or None))
