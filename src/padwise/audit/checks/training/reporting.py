"""One report on a training run: its batches, its settings and its model."""

from collections.abc import Collection

from padwise.audit.measure.batch.examined import Execution
from padwise.audit.measure.reference.reference import Reference
from padwise.audit.measure.training import Training
from padwise.audit.report.report import Report
from padwise.audit.rules.batch_runner import CHAT_TEMPLATE, audit_batches
from padwise.audit.rules.rule import Stage
from padwise.audit.rules.runner import apply_rules, without_repeats
from padwise.audit.rules.subject import Needs, Subject


def audit_training(
    name: str, training: Training, reference: Reference, execution: Execution, ignore: Collection[str]
) -> Report:
    settings = training.settings
    audit = audit_batches(
        training.batches,
        reference,
        ignore,
        execution,
        max_length=settings.max_length,
        knows_endings=settings.teaches_preferences,
    )
    lacks = Needs.MODEL_AT_REST
    if not reference.problem and not audit.compared.references[CHAT_TEMPLATE]:
        lacks |= Needs.TEMPLATE_IN_USE
    subject = Subject(reference.checkpoint, reference.spec, recorded=training, lacks=lacks)
    of_settings, of_model = (apply_rules(subject, ignore, [stage]) for stage in (Stage.TRAINING, Stage.FILES))
    outcome = without_repeats(of_settings, audit.outcome, of_model)
    return Report(name, reference.spec, *outcome, compared=audit.compared)
