"""What a rule is: one function that checks, with its explanation as its docstring and a fix in each problem."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

from padwise.audit.finding import Finding, Location, Severity
from padwise.audit.fixes import Fix
from padwise.audit.measure.batch.places import Places
from padwise.audit.measure.evidence import Evidence
from padwise.audit.rules.subject import Needs, Subject


class Stage(Enum):
    FILES = "From the model's files"
    WEIGHTS = "From the weights"
    DATA = "From the data"
    TOKEN_FILES = "From token files"
    RUN = "From running the model"
    SERVER = "From a running server"
    RELEASE = "From the model that it was made from"
    BATCH = "From a batch"
    SPEECH = "From a batch of speech"
    TRAINING = "From a trainer or a dry run"


@dataclass(frozen=True)
class Problem:
    """A finding before it has its rule's name. `severity` overrides the rule's usual one."""

    message: str
    remedy: str
    where: Sequence[Location] | Evidence | Places = ()
    severity: Severity | None = None
    fixes: Sequence[Fix] = ()  # the preferred first
    drawing: tuple[str, ...] = ()
    unchecked: str | None = None  # what could not be looked at, such as "the labels", for the report's last line


Check = Callable[[Subject], Iterator[Problem]]


@dataclass(frozen=True)
class Rule:
    name: str
    stage: Stage
    severities: tuple[Severity, ...]  # the usual one first
    check: Check
    needs: Needs
    explains: tuple[str, ...]
    is_mendable_later: bool
    is_slow: bool

    @property
    def summary(self) -> str:
        return self._paragraphs[0]

    @property
    def explanation(self) -> list[str]:
        return self._paragraphs[1:]

    @property
    def _paragraphs(self) -> list[str]:
        """Unwrap the docstring's paragraphs. Each item of a list keeps a line of its own."""
        paragraphs = (inspect.getdoc(self.check) or "").split("\n\n")
        return [re.sub(r"\n(?!- ) *", " ", paragraph) for paragraph in paragraphs]

    def findings(self, subject: Subject) -> Iterator[Finding]:
        """Run the rule and yield its findings. Raise `Skip` if it cannot run."""
        for problem in self.check(subject):
            where, severity = problem.where, problem.severity or self.severities[0]
            assert not isinstance(where, Places)  # those are gathered over all batches first
            locations, rows = (where.locations, where.rows) if isinstance(where, Evidence) else (where, None)
            said = (problem.message, problem.remedy)
            fixes = tuple(problem.fixes)
            yield Finding(self.name, severity, *said, tuple(locations), rows, fixes, problem.drawing, problem.unchecked)


def rule(
    name: str,
    stage: Stage,
    *severities: Severity,
    needs: Needs = Needs.NOTHING,
    explains: tuple[str, ...] = (),
    is_mendable_later: bool = False,
    is_slow: bool = False,
) -> Callable[[Check], Rule]:
    """Make a rule of a function.

    Args:
        name: What users ignore it by. Rules at two stages share a name only if they find the same fault.
        stage: What it looks at.
        severities: The usual one first.
        needs: What must hold for it to apply.
        explains: Batch rules whose warnings are left out for a row in which this one finds an error.
        is_mendable_later: Its fault does not reach the weights, so `CheckCallback` lets the training go on.
        is_slow: It has no fix, and `fix` does not apply it after each edit. Every rule on the weights is slow.
    """
    is_slow = is_slow or stage is Stage.WEIGHTS
    return lambda check: Rule(name, stage, severities, check, needs, explains, is_mendable_later, is_slow)
