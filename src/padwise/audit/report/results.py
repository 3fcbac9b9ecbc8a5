"""What a check found, as plain values."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from padwise.audit.finding import Finding, Skipped
from padwise.audit.measure.batch.compared import Compared
from padwise.audit.measure.corpus.corpus import Corpus
from padwise.audit.measure.corpus.round_trip import WINDOW
from padwise.audit.measure.data.coverage import ScriptLoss
from padwise.audit.measure.data.samples import Sample
from padwise.audit.measure.data.scan import Scan
from padwise.audit.measure.release.comparison import Comparison
from padwise.audit.measure.run.layouts import LayoutResult
from padwise.audit.measure.run.stopping import Stopping
from padwise.audit.measure.server.served import Served
from padwise.batching.fill import Fill
from padwise.checkpoint.spec import TokenSpec
from padwise.wording import count, listed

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
    read: tuple[tuple[str, str], ...] = ()  # lines on the "files" that were read or skipped, and on their "columns"
    images: int = 0  # whose tokens are among `tokens`
    is_token_files: bool = False  # Its rows are then documents, whose characters are not known.

    @property
    def unit(self) -> str:
        return "document" if self.is_token_files else "row"

    @property
    def histogram(self) -> dict[str, int]:
        """Count the sequences in bins that double in width, as lengths have a long tail."""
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
            bad_rows=scan.bad.rows + scan.bad_images.rows + scan.unmatched_images.rows,
            tokens=scan.tokens,
            chars=coverage.characters.total(),
            unk_tokens=coverage.unk_tokens,
            lost_chars=coverage.lost.total(),
            lost_by_script=tuple(coverage.by_script(coverage.lost)),
            lengths=dict(sorted(scan.lengths.counts.items())),
            batch_size=scan.batch_size,
            max_length=scan.lengths.max_length,
            fill=scan.lengths.fill,
            read=tuple(scan.log.lines),
            images=scan.images,
        )

    @staticmethod
    def of_corpus(corpus: Corpus, notes: Sequence[str], batch_size: int) -> "DataSummary":
        kinds = Counter(f"{each.file.kind} file{{}} of {each.file.dtype.name}" for each in corpus.files)
        read = ", ".join(f"{number:,} {kind.format('s' * (number > 1))}" for kind, number in kinds.items())
        sampled = f"{count(sum(each.windows for each in corpus.files), 'window')} of up to {WINDOW} tokens"
        lines = [
            *(("files", note) for note in notes),
            ("format", read),
            ("text", f"{sampled}, decoded and encoded again"),
        ]
        return DataSummary(
            rows=corpus.lengths.total(),
            bad_rows=0,
            tokens=sum(each.file.tokens for each in corpus.files),
            chars=0,
            unk_tokens=0,
            lost_chars=0,
            lost_by_script=(),
            lengths=dict(sorted(corpus.lengths.items())),
            batch_size=batch_size,
            max_length=max(corpus.lengths, default=0),
            fill=None,
            read=tuple(lines),
            is_token_files=True,
        )


@dataclass(frozen=True)
class Results:
    """What a check found. Each renderer takes this, and `Report` adds a method for each of them."""

    model: str
    spec: TokenSpec
    findings: list[Finding]  # the worst first
    skipped: list[Skipped]
    _: KW_ONLY
    data: DataSummary | None = None
    probe: Mapping[str, LayoutResult] | None = None
    recipe: Mapping[str, str] = field(default_factory=dict)
    against: Comparison | None = None
    samples: Sequence[Sample] = ()  # the data's first rows
    compared: Compared | None = None
    stopping: Stopping | None = None
    complete: bool = True  # false if a part of the model could not be read
    server: Served | None = None
    held_back: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by a dry run: each action, and its targets

    @property
    def held_back_lines(self) -> list[tuple[str, str]]:
        return [(action, listed(targets, most=8)) for action, targets in self.held_back.items()]

    @property
    def skipped_by_reason(self) -> dict[str, list[str]]:
        by_reason: dict[str, list[str]] = {}
        for each in self.skipped:
            by_reason.setdefault(each.reason, []).append(each.rule)
        return by_reason

    @property
    def ok(self) -> bool:
        """True if no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)
