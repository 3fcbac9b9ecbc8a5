"""What a check says: findings, where they are, and the rules that could not run."""

from dataclasses import dataclass, field
from typing import Literal

from padwise.audit.fixes import Fix

Severity = Literal["error", "warning", "note"]

SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


@dataclass(frozen=True)
class Location:
    file: str | None = None
    key: str | None = None
    row: int | None = None  # counts records from 1, without headers
    line: int | None = None
    excerpt: str | None = None


@dataclass(frozen=True)
class Finding:
    """One fault that a rule found.

    Attributes:
        rule: The rule's name, which `padwise rules NAME` explains.
        severity: "error", "warning" or "note".
        message: What is wrong, and what it will do.
        remedy: What to do about it.
        locations: Where it is. Each has a `file`, and may have a `key`, a `row`, a `line` and an `excerpt`.
        rows: How many rows of data have it. `locations` lists the first of them.
        drawing: For a fault in a batch or in tokenized data, lines that show the tokens around its first place.
        unchecked: If the finding is that padwise could not look at something, a few words that name it.
    """

    rule: str
    severity: Severity
    message: str
    remedy: str
    locations: tuple[Location, ...] = ()
    rows: int | None = None
    _fixes: tuple[Fix, ...] = field(default=(), repr=False, compare=False)  # the preferred first
    drawing: tuple[str, ...] = ()
    unchecked: str | None = None

    @property
    def fix(self) -> Literal["safe", "unsafe"] | None:
        """Say whether `padwise fix` can repair this finding, and whether the repair needs `--unsafe`."""
        return "safe" if any(fix.is_safe for fix in self._fixes) else "unsafe" if self._fixes else None


@dataclass(frozen=True)
class Skipped:
    rule: str
    reason: str
