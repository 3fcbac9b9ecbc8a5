"""Every rule, in the order in which the manual lists them."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from difflib import get_close_matches

from padwise.audit.file_ignores import IGNORED_IN_SOME_FILES, FileIgnores
from padwise.audit.finding import SEVERITIES, Finding, Skipped
from padwise.audit.model_paths import ModelPaths
from padwise.audit.rules import data, running, served, trainer, training_data
from padwise.audit.rules.batch import endings, formats, heads, labels, layout, media, unchecked
from padwise.audit.rules.batch import ids as batch_ids
from padwise.audit.rules.model import adapter, chat, files, gguf, ids, pad, pipeline, pooling, stops, template, weights
from padwise.audit.rules.ownership import with_owner
from padwise.audit.rules.release import settings, tokens
from padwise.audit.rules.release import weights as release_weights
from padwise.audit.rules.rule import Rule, Stage
from padwise.audit.rules.subject import Skip, Subject
from padwise.errors import PadwiseError

_MODULES = (
    *(files, ids, pad, chat, stops, template, pipeline, pooling, gguf, weights, adapter),
    *(data, training_data, running),
    *(tokens, settings, release_weights),
    served,
    *(endings, labels, formats, layout, heads, batch_ids, media, unchecked),
    trainer,
)
RULES = tuple(value for module in _MODULES for value in vars(module).values() if isinstance(value, Rule))


MODEL_STAGES = (Stage.FILES, Stage.WEIGHTS, Stage.DATA, Stage.RUN)
Outcome = tuple[list[Finding], list[Skipped]]


def apply_rules(subject: Subject, ignore: Collection[str], stages: Collection[Stage] = MODEL_STAGES) -> Outcome:
    """For any stage but that of batches, which `audit_batches` takes together."""
    findings: list[Finding] = []
    skipped: list[Skipped] = []
    file_ignores = FileIgnores.of(ignore)
    for rule in RULES:
        if rule.stage not in stages:
            continue
        try:
            if rule.name in ignore:
                raise Skip("ignored")
            # One at a time: a rule can find something, and then lack what it needs.
            for finding in _outside_ignored_files(rule, subject, file_ignores):
                findings.append(
                    with_owner(finding, subject.checkpoint, subject.base if rule.stage is Stage.RELEASE else None)
                )
        except Skip as reason:
            skipped.append(Skipped(rule.name, str(reason)))
    return joined((_told_once(findings), skipped))


def _told_once(findings: Iterable[Finding]) -> list[Finding]:
    """Findings that say the same become one, with the places of all."""
    merged: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        first = merged.setdefault(key := (finding.rule, finding.message), finding)
        if first is not finding:
            merged[key] = replace(first, locations=tuple(dict.fromkeys(first.locations + finding.locations)))
    return list(merged.values())


def _outside_ignored_files(rule: Rule, subject: Subject, ignores: FileIgnores) -> Iterator[Finding]:
    if rule.name not in ignores.rules or rule.stage is Stage.TRAINING:
        yield from rule.findings(subject)
        return
    scan, checkpoint = subject.scan_or_reason, subject.checkpoint
    seen = scan if isinstance(scan, str) else scan.seen_by(rule.name)
    has_left_out = seen is not scan
    for finding in rule.findings(replace(subject, scan_or_reason=seen)):
        if rule.stage is not Stage.DATA and ignores.hides(finding, ModelPaths.of(checkpoint), checkpoint.name):
            has_left_out = True
        else:
            yield finding
    if has_left_out:
        raise Skip(IGNORED_IN_SOME_FILES)


def joined(*outcomes: Outcome) -> Outcome:
    """With the worst finding first. A rule that found something does not count as skipped.

    Where a rule has a check at two stages, a finding is left out if an earlier outcome has one as bad from that rule.
    """
    findings: list[Finding] = []
    for found, _ in outcomes:
        told = {
            (each.rule, severity) for each in findings for severity in SEVERITIES[SEVERITIES.index(each.severity) :]
        }
        findings += [each for each in found if (each.rule, each.severity) not in told]
    skipped = [each for _, left_out in outcomes for each in left_out]
    raised = {finding.rule for finding in findings}
    findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    return findings, [each for each in dict.fromkeys(skipped) if each.rule not in raised]


def require_known(entries: Collection[str]) -> None:
    """An entry is a rule's name, or `RULE:FILES`."""
    FileIgnores.of(entries)
    known = {rule.name for rule in RULES}
    for name in sorted({entry.partition(":")[0] for entry in entries} - known):
        guess = "".join(f" Did you mean {match}?" for match in get_close_matches(name, known, n=1))
        raise PadwiseError(f"There is no rule {name!r}.{guess} `padwise rules` lists them.")
