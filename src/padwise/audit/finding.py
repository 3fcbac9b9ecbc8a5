"""What a check says: findings, where they are, and the rules that could not run."""

from dataclasses import dataclass
from typing import Literal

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
    rule: str
    severity: Severity
    message: str  # what is wrong, and what it will do
    remedy: str
    locations: tuple[Location, ...] = ()
    rows: int | None = None  # how many rows of data have it; `locations` lists the first of them


@dataclass(frozen=True)
class Skipped:
    rule: str
    reason: str
