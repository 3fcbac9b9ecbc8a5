"""One report on a run: its batches, its data, its settings and its model."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from padwise.audit.checks.training.data_set import DataSetSample
from padwise.audit.finding import Location
from padwise.audit.measure.batch.comparison import Known
from padwise.audit.measure.batch.examined import Execution
from padwise.audit.measure.reference.reference import Reference
from padwise.audit.measure.sources import TEXTS, read_sources
from padwise.audit.measure.training import Training
from padwise.audit.report.report import Report
from padwise.audit.rules.batch_runner import CHAT_TEMPLATE, audit_batches
from padwise.audit.rules.rule import Stage
from padwise.audit.rules.runner import Outcome, apply_rules, without_repeats
from padwise.audit.rules.subject import NO_DATA, Needs, Subject

ROWS = 2000  # of a data set, that are checked by default
_MOST_LOST = 0.01  # of the characters


def audit_training(
    name: str,
    training: Training,
    reference: Reference,
    execution: Execution,
    ignore: Collection[str],
    recorded: Mapping[str, Any],
    *,
    has_files: bool = True,
) -> Report:
    """Apply every rule on a run. `recorded` holds its sources. A model that is plain torch has no files to check."""
    if any(batch.speech for batch in training.batches):
        return _audit_speech(name, training, reference, execution, ignore)
    settings, is_sampled = training.settings, any(batch.is_sampled for batch in training.batches)
    sample = DataSetSample(None if is_sampled or reference.problem else recorded.get("collated"), reference)
    sources = read_sources(recorded, reference, [*training.batches, *sample.batches])
    known = Known(settings.max_length, settings.teaches_preferences, sources.is_templated)
    known = replace(known, is_written_by_hand=sources.name == TEXTS and not sources.is_templated)
    of_rows = sample.audit(ignore, known)
    audit = audit_batches(
        training.batches, reference, ignore, execution, replace(known, are_windows=of_rows.are_windows)
    )
    # A fault that the data set has too is told with its count there.
    audit.faults = {fault: found for fault, found in audit.faults.items() if fault not in of_rows.faults}

    lacks = Needs.MODEL_AT_REST | Needs.DATA_AT_REST
    if not reference.problem and not audit.compared.references[CHAT_TEMPLATE]:
        lacks |= Needs.TEMPLATE_IN_USE
    if not training.trained:  # The stop ids that count are those that `generate` got.
        lacks |= Needs.GENERATING_MODEL
    training = replace(training, sources=sources, data_set=sample.batches, are_windows=audit.are_windows)
    subject = Subject(reference.checkpoint, reference.spec, _MOST_LOST, sources.scan, recorded=training, lacks=lacks)
    of_settings, of_data = (apply_rules(subject, ignore, [stage]) for stage in (Stage.TRAINING, Stage.DATA))
    of_model = apply_rules(replace(subject, scan_or_reason=NO_DATA), ignore, [Stage.FILES] if has_files else [])
    findings, skipped = audit.outcome
    told = {(each.rule, each.remedy) for each in findings}
    more = [each for each in of_rows.outcome[0] if (each.rule, each.remedy) not in told]
    outcome = without_repeats(_placed(of_settings), (findings + more, skipped), _placed(of_data), of_model)
    compared = replace(audit.compared, sources=sources.extent)
    compared.data_set_rows, compared.data_set_size = of_rows.compared.data_set_rows, of_rows.compared.data_set_size
    return Report(name, reference.spec, *outcome, compared=compared)


def _audit_speech(
    name: str, training: Training, reference: Reference, execution: Execution, ignore: Collection[str]
) -> Report:
    """Apply the rules on speech and on the model's files. The others read a run's `input_ids`."""
    audit = audit_batches([each for each in training.batches if each.speech], reference, ignore, execution)
    lacks = Needs.MODEL_AT_REST | Needs.DATA_AT_REST | Needs.TEMPLATE_IN_USE
    stages = [Stage.FILES] if reference.spec.architecture.generates else []  # CTC's letters are no model's tokens.
    of_model = apply_rules(Subject(reference.checkpoint, reference.spec, lacks=lacks), ignore, stages)
    return Report(name, reference.spec, *without_repeats(audit.outcome, of_model), compared=audit.compared)


def _placed(outcome: Outcome) -> Outcome:
    """Name each row by its index among its source's, since it stands in no file."""

    def placed(place: Location) -> Location:
        if place.file is None or place.row is None:
            return place
        text = f"{place.file}[{place.row - 1}]"
        return Location(None, None, place.row, None, f"{text}: {place.excerpt}" if place.excerpt else text)

    return [replace(each, locations=tuple(map(placed, each.locations))) for each in outcome[0]], outcome[1]
