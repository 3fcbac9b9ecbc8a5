"""Every rule, in the order in which the manual lists them."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

from padwise.audit.finding import SEVERITIES, Finding, Skipped
from padwise.audit.rules import data, running, training_data
from padwise.audit.rules.batch import ids as batch_ids
from padwise.audit.rules.batch import labels as batch_labels
from padwise.audit.rules.batch import layout as batch_layout
from padwise.audit.rules.model import chat, files, gguf, ids, pad, pipeline, weights
from padwise.audit.rules.rule import Rule, Stage
from padwise.audit.rules.subject import Skip, Subject
from padwise.errors import PadwiseError

_MODULES = (
    *(files, ids, pad, chat, pipeline, gguf, weights),
    *(data, training_data, running),
    *(batch_labels, batch_layout, batch_ids),
)
RULES = tuple(value for module in _MODULES for value in vars(module).values() if isinstance(value, Rule))


def apply_rules(subject: Subject, ignore: Collection[str]) -> tuple[list[Finding], list[Skipped]]:
    """The rules on a batch if the subject has one, and else all the others. Findings come with the worst first."""
    findings: list[Finding] = []
    skipped: list[Skipped] = []
    for rule in RULES:
        if (rule.stage is Stage.BATCH) != (subject.parsed_batch is not None):
            continue
        try:
            if rule.name in ignore:
                raise Skip("ignored")
            for finding in rule.findings(subject):
                findings.append(finding)  # one at a time: a rule can find something and then lack what it needs
        except Skip as reason:
            skipped.append(Skipped(rule.name, str(reason)))
    raised = {finding.rule for finding in findings}
    findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    return findings, [each for each in dict.fromkeys(skipped) if each.rule not in raised]


def require_known(names: Iterable[str]) -> None:
    known = {rule.name for rule in RULES}
    for name in sorted(set(names) - known):
        guess = "".join(f" Did you mean {match}?" for match in get_close_matches(name, known, n=1))
        raise PadwiseError(f"There is no rule {name!r}.{guess} `padwise rules` lists them.")
