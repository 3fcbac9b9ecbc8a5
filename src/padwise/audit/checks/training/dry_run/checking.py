"""Check what a dry run recorded."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from padwise.audit.checks.training.dry_run.recorded_model import reference_for
from padwise.audit.checks.training.reporting import audit_training
from padwise.audit.ignores import for_a_copy
from padwise.audit.measure.batch.examined import Execution
from padwise.audit.measure.batch.reading import read_recorded
from padwise.audit.measure.batch.rollouts.runs import read_samples, with_samples
from padwise.audit.measure.training import FrozenRows, TrainerSettings, Training
from padwise.audit.recorder.notes import MODEL, RECORD, SAMPLES, SOURCES
from padwise.audit.report.report import Report
from padwise.audit.rules.runner import without_repeats
from padwise.options import ModelOptions

Batch = dict[str, Any]


@dataclass(frozen=True)
class RecordedModel:
    """One model of the command's, with a record from each process that called it."""

    records: dict[Path, dict[str, Any]]
    samples: Sequence[dict[str, Any]] = ()  # all that the command drew, from any model and in any process

    @property
    def first(self) -> tuple[Path, dict[str, Any]]:
        """The record that says what the model is: one that was trained and finished, if there is one."""
        return max(self.records.items(), key=lambda each: (bool(_used(each[1], "train")), (each[0] / SOURCES).exists()))

    def batches_for(self, use: str) -> list[Batch]:
        return [batch for record in self.records.values() for batch in _used(record, use)]


def _used(record: dict[str, Any], use: str) -> list[Batch]:
    return [batch for batch in record["batches"] if batch["seen"]["use"] == use]


def recorded_models(folder: Path) -> list[RecordedModel]:
    """Read the records. The model that the report is about comes first: a trained one, or else one that generates."""
    models: dict[object, RecordedModel] = {}
    # A process may have been ended in the middle of its last line.
    lines = (line for path in sorted(folder.glob(f"*/{SAMPLES}")) for line in path.read_bytes().split(b"\n")[:-1])
    samples = list(map(json.loads, lines))
    for path in sorted(folder.glob(f"*/*/{RECORD}")):
        if (record := json.loads(path.read_bytes()))["batches"]:
            key = path.parent.name, record["name"], record["kind"]
            models.setdefault(key, RecordedModel({}, samples)).records[path.parent] = record

    def rank(model: RecordedModel) -> tuple[int, ...]:
        return len(model.batches_for("train")), bool(model.batches_for("generate")), not model.first[1]["is_plain"]

    return sorted(models.values(), key=rank, reverse=True)


def check_records(
    models: Sequence[RecordedModel],
    ignore: Collection[str],
    options: ModelOptions,
    *,
    has_failed: bool = False,
    is_cut_short: bool = False,
) -> Report:
    """Report on the first model, with the findings on each other one. The options are for the first."""
    main, *others = models
    trained = main.batches_for("train")
    report = _check(main, list(_batches(main, trained, has_failed=has_failed)), ignore, options, is_cut_short)
    assert report.compared is not None
    for model in others:
        batches = list(_batches(model, trained, has_failed=False))
        is_model = model.batches_for("train") or model.first[1]["is_language_model"] or not model.first[1]["is_plain"]
        if batches and is_model:
            other = _check(model, batches, ignore, {}, False)
            named = [
                replace(each, message=f"In {other.model}: {each.message}")
                for each in other.findings
                if each.severity != "note"
            ]
            findings, _ = without_repeats((report.findings + named, []))
            report = replace(report, findings=findings)
            report.compared.other_models.append(other.model)  # type: ignore[union-attr]
    return report


def _batches(model: RecordedModel, trained: Sequence[Batch], *, has_failed: bool) -> Iterator[Batch]:
    """Yield the batches to check. After a failure, yield the latest too, which may be its cause.

    Beside a training, a forward pass counts only in a model that scores or embeds something else, such as a reward
    model. A reference model or a teacher gets the batches that are trained.
    """
    own = model.batches_for("train")
    # One batch may have no gradient, by a reward or a margin. If none has, then no token is trained.
    yield from [each for each in own if each["seen"].get("has_gradient", True)] or own
    for batch in model.batches_for("generate"):
        yield batch | {"seen": batch["seen"] | {"is_beside_training": bool(trained)}}
    runs, latest = model.batches_for("run"), model.first[1]["latest"]
    is_apart = not own and not model.first[1]["is_language_model"]
    given = [each["input_ids"] for each in trained]
    yield from runs if not trained else (each for each in runs if is_apart and each["input_ids"] not in given)
    if has_failed and latest["seen"]["use"] == "run" and (trained or latest not in runs):
        yield latest


def _check(
    model: RecordedModel, batches: list[Batch], ignore: Collection[str], options: ModelOptions, is_cut_short: bool
) -> Report:
    folder, record = model.first
    reference = reference_for(folder / MODEL, record, batches, options)
    frozen = {name: FrozenRows(ids, np.load(folder / f"{name}.npy")) for name, ids in record.get("frozen", {}).items()}
    settings = TrainerSettings(**record["settings"] or {})
    parsed = with_samples(
        [read_recorded(batch, reference) for batch in batches],
        read_samples(model.samples, record["name"], reference),
        reference,
        has_trainer=bool(record["settings"]),
        teaches_preferences=settings.teaches_preferences,
    )
    unseen: Any = "after the time limit" if is_cut_short else record.get("unseen_training")
    training = Training(parsed, settings, frozen, record["origin"], record["is_adapter"], unseen_training=unseen)
    is_finished = (folder / SOURCES).exists()
    training = replace(training, sample_row=record["sample_row"], has_lost_sources=not is_finished)
    sources = json.loads((folder / SOURCES).read_bytes()) if is_finished else {}
    ignore, execution = for_a_copy(ignore, record["origin"] or ""), Execution(**record["execution"])
    return audit_training(
        record["name"], training, reference, execution, ignore, sources, has_files=not record["is_plain"]
    )
