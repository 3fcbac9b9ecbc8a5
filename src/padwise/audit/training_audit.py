"""One report on a training run: its batches, its settings and its model."""

from collections.abc import Collection

from padwise.audit.batch.execution import Execution
from padwise.audit.batch.training import Training
from padwise.audit.batch_audit import CHAT_TEMPLATE, audit_batches
from padwise.audit.reference.reference import Reference
from padwise.audit.report.report import Report
from padwise.audit.rules.registry import Outcome, apply_rules, joined
from padwise.audit.rules.rule import Stage
from padwise.audit.rules.subject import Subject

# A model in memory has no files yet. `padwise check` on what it saves finds these.
_ON_SAVED_FILES = {
    *("saved-padding", "loaders-disagree", "stale-token-map", "flag-ignored"),
    *("token-not-in-vocabulary", "gguf-token-type"),
}
_ON_THE_TEMPLATE = {
    *("template-fails", "turn-end-not-stop", "double-bos", "marker-splits"),
    *("generation-prompt-differs", "generation-block-wrong", "decoding-hides-marker"),
}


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
    subject = Subject(reference.checkpoint, reference.spec, recorded=training)
    is_template_unused = not reference.problem and not audit.compared.references[CHAT_TEMPLATE]
    beside_the_point = {"missing-pad"}  # since the run has its batches
    beside_the_point |= _ON_SAVED_FILES | (_ON_THE_TEMPLATE if is_template_unused else set())
    of_model = _without(apply_rules(subject, {*ignore, *beside_the_point}, [Stage.FILES]), beside_the_point)
    outcome = joined(apply_rules(subject, ignore, [Stage.TRAINING]), audit.outcome, of_model)
    return Report(name, reference.spec, *outcome, None, None, {}, compared=audit.compared)


def _without(outcome: Outcome, rules: Collection[str]) -> Outcome:
    findings, skipped = outcome
    return findings, [each for each in skipped if each.rule not in rules]
