"""The result of a check, and its JSON form."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from padwise.audit.finding import Finding, Skipped
from padwise.audit.probe import LayoutResult
from padwise.audit.release.comparison import Comparison
from padwise.audit.scan.coverage import ScriptLoss
from padwise.audit.scan.samples import Sample
from padwise.audit.scan.scan import Scan
from padwise.batching.fill import Fill
from padwise.checkpoint.spec import TokenSpec

SCHEMA = 1
_MAX_BINS = 8


@dataclass(frozen=True)
class DataSummary:
    rows: int  # bad rows included
    bad_rows: int
    tokens: int  # with framing, before truncation
    chars: int
    unk_tokens: int
    lost_chars: int  # to UNK, or dropped
    lost_by_script: tuple[ScriptLoss, ...]
    lengths: Mapping[int, int]  # how many sequences have each length
    batch_size: int
    max_length: int
    fill: Fill | None

    @property
    def histogram(self) -> dict[str, int]:
        """Counts in bins that double in width, as lengths have a long tail."""
        powers = {length: max(length - 1, 0).bit_length() for length in self.lengths}
        top = max(powers.values(), default=-1)
        bottom = max(min(powers.values(), default=0), top - _MAX_BINS + 1)
        counts: Counter[int] = Counter()
        for length, number in self.lengths.items():
            counts[max(powers[length], bottom)] += number
        starts = {n: "up to " if n == bottom else f"{2 ** (n - 1) + 1:,}-" for n in range(bottom, top + 1)}
        return {f"{start}{2**n:,}": counts[n] for n, start in starts.items()}

    @staticmethod
    def of(scan: Scan) -> "DataSummary":
        coverage = scan.coverage
        return DataSummary(
            rows=scan.rows,
            bad_rows=scan.bad.rows,
            tokens=scan.tokens,
            chars=coverage.characters.total(),
            unk_tokens=coverage.unk_tokens,
            lost_chars=coverage.lost.total(),
            lost_by_script=tuple(coverage.by_script(coverage.lost)),
            lengths=dict(sorted(scan.lengths.counts.items())),
            batch_size=scan.batch_size,
            max_length=scan.lengths.max_length,
            fill=scan.lengths.fill,
        )


@dataclass(frozen=True)
class Report:
    """What `padwise.check` found. Printing it gives the command's text report."""

    model: str
    spec: TokenSpec
    findings: list[Finding]  # the worst first
    skipped: list[Skipped]
    data: DataSummary | None
    probe: Mapping[str, LayoutResult] | None
    recipe: Mapping[str, str]
    against: Comparison | None = None
    samples: Sequence[Sample] = ()  # the data's first rows

    @property
    def ok(self) -> bool:
        """True if no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        """The report as `--format json` writes it."""
        spec = self.spec
        data = self.data and asdict(self.data) | {"lengths": list(self.data.lengths.items())}
        probe = {name: asdict(result) | {"ok": result.ok} for name, result in (self.probe or {}).items()}
        report = {
            "schema": SCHEMA,
            "model": self.model,
            "ok": self.ok,
            "stop_ids": spec.stop_ids,
            "roles": {role: token and asdict(token) for role, token in spec.roles.items()},
            "markers": [asdict(marker) for marker in spec.markers],
            "padding_side": spec.padding_side,
            "position_offset": spec.position_offset,
            "embedding_rows": spec.embedding_rows,
            "context_length": spec.context_length,
            "sources": spec.sources,
            "findings": [_finding(finding) for finding in self.findings],
            "skipped": [asdict(skipped) for skipped in self.skipped],
            "data": data,
            "probe": probe or None,
            "recipe": self.recipe,
            "against": self.against and asdict(self.against),
        }
        return {key: _as_json(value) for key, value in report.items()}

    def to_sarif(self) -> dict[str, Any]:
        from padwise.audit.report.sarif import as_sarif

        return as_sarif(self)

    def to_html(self) -> str:
        from padwise.audit.report.html import as_html

        return as_html(self)

    def __str__(self) -> str:
        from padwise.audit.report.text import as_plain_text

        return as_plain_text(self)


def _finding(finding: Finding) -> dict[str, Any]:
    public = {key: value for key, value in vars(finding).items() if not key.startswith("_")}
    return public | {"locations": list(map(asdict, finding.locations)), "fix": finding.fix}


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    return [_as_json(item) for item in value] if isinstance(value, list | tuple) else value
