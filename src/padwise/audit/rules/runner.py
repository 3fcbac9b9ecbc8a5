"""Apply the rules to a subject, and tell each fault once."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from padwise.audit.finding import SEVERITIES, Finding, Severity, Skipped
from padwise.audit.ignores import IGNORED_IN_SOME_FILES, FileIgnores
from padwise.audit.model_paths import ModelPaths
from padwise.audit.rules.ownership import with_owner
from padwise.audit.rules.registry import RULES
from padwise.audit.rules.rule import Rule, Stage
from padwise.audit.rules.subject import Skip, Subject

MODEL_STAGES = (Stage.FILES, Stage.WEIGHTS, Stage.DATA, Stage.RUN)
Outcome = tuple[list[Finding], list[Skipped]]


_Result = TypeVar("_Result")


def run_rules(
    subject: Subject, ignore: Collection[str], stages: Collection[Stage], apply: Callable[[Rule], Iterable[_Result]]
) -> tuple[list[_Result], list[Skipped]]:
    """Gather what `apply` gives for each rule that applies to the subject, and list the rules that could not run."""
    results: list[_Result] = []
    skipped: list[Skipped] = []
    for rule in RULES:
        if rule.stage not in stages or not subject.has(rule.needs):
            continue
        try:
            if rule.name in ignore:
                raise Skip("ignored")
            # One at a time: a rule can find something, and then lack what it needs.
            for result in apply(rule):
                results.append(result)
        except Skip as reason:
            skipped.append(Skipped(rule.name, str(reason)))
    return results, skipped


def apply_rules(subject: Subject, ignore: Collection[str], stages: Collection[Stage]) -> Outcome:
    """Give the findings of any stage but that of batches, whose problems `audit_batches` gathers first."""
    file_ignores = FileIgnores.of(ignore)

    def findings_of(rule: Rule) -> Iterator[Finding]:
        base = subject.base if rule.stage is Stage.RELEASE else None
        for finding in _outside_ignored_files(rule, subject, file_ignores):
            yield with_owner(finding, subject.checkpoint, base)

    return without_repeats(run_rules(subject, ignore, stages, findings_of))


def _outside_ignored_files(rule: Rule, subject: Subject, ignores: FileIgnores) -> Iterator[Finding]:
    if rule.name not in ignores.rules or rule.stage is Stage.TRAINING:
        yield from rule.findings(subject)
        return
    scan, checkpoint = subject.scan_or_reason, subject.checkpoint
    seen = scan if isinstance(scan, str) else scan.seen_by(rule.name)
    files = subject.token_files
    kept = files if isinstance(files, str) else files.without(lambda file: rule.name in ignores.rules_for(file))
    has_left_out = seen is not scan or kept is not files
    for finding in rule.findings(replace(subject, scan_or_reason=seen, token_files=kept)):
        if rule.stage not in (Stage.DATA, Stage.TOKEN_FILES) and ignores.hides(
            finding, ModelPaths.of(checkpoint), checkpoint.name
        ):
            has_left_out = True
        else:
            yield finding
    if has_left_out:
        raise Skip(IGNORED_IN_SOME_FILES)


def without_repeats(*outcomes: Outcome) -> Outcome:
    """Join outcomes so that each fault is told once, with the worst first.

    Findings that say the same become one, with the places of all. A finding is left out if an earlier outcome has one
    as bad from the same rule. A rule that found something is not listed as skipped.
    """
    kept: dict[tuple[str, Severity, str], Finding] = {}
    for found, _ in outcomes:
        told = {(name, lesser) for name, severity, _ in kept for lesser in SEVERITIES[SEVERITIES.index(severity) :]}
        for finding in (each for each in found if (each.rule, each.severity) not in told):
            first = kept.setdefault(key := (finding.rule, finding.severity, finding.message), finding)
            if first is not finding:
                kept[key] = replace(first, locations=tuple(dict.fromkeys(first.locations + finding.locations)))
    raised = {finding.rule for finding in kept.values()}
    skipped = [each for _, left_out in outcomes for each in left_out if each.rule not in raised]
    return sorted(kept.values(), key=lambda each: SEVERITIES.index(each.severity)), list(dict.fromkeys(skipped))
