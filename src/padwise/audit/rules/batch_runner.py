"""Apply the batch rules to several batches, and make one finding of each fault that they share."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from padwise.audit.finding import Finding, Location, Severity, Skipped
from padwise.audit.measure.batch.compared import USES, Compared
from padwise.audit.measure.batch.comparison import BatchComparison, Known, compare_batches
from padwise.audit.measure.batch.dependence import Leak, dependence_of
from padwise.audit.measure.batch.examined import AloneResult, ExaminedBatch, Execution
from padwise.audit.measure.batch.images import ImageReference
from padwise.audit.measure.batch.parsed_batch import ParsedBatch
from padwise.audit.measure.batch.places import Places
from padwise.audit.measure.batch.speech import PaddingEffect
from padwise.audit.measure.evidence import MAX_LOCATIONS, Evidence
from padwise.audit.measure.reference.reference import Reference
from padwise.audit.rules.rule import Rule, Stage
from padwise.audit.rules.runner import Outcome, run_rules, without_repeats
from padwise.audit.rules.subject import Needs, Subject
from padwise.batching.tolerance import tolerance_at
from padwise.checkpoint.heads import is_ctc
from padwise.checkpoint.settings import image_id
from padwise.wording import count

CHAT_TEMPLATE = "the chat template"
_MOST_FINDINGS = 5  # of one rule

Locate = Callable[[int, str, int, int], Location]  # from the index of a batch, an array's name, a row and a column


class Fault(NamedTuple):
    rule: str
    severity: Severity
    message: str
    remedy: str
    unchecked: str | None


@dataclass
class BatchAudit:
    faults: dict[Fault, Evidence] = field(default_factory=dict)
    skipped: list[Skipped] = field(default_factory=list)
    compared: Compared = field(default_factory=Compared)
    has_endings: bool = False
    are_windows: bool = False

    def absorb(self, other: "BatchAudit") -> None:
        for fault, evidence in other.faults.items():
            self.faults.setdefault(fault, Evidence()).absorb(evidence)
        self.skipped = list(dict.fromkeys(self.skipped + other.skipped))
        self.compared.absorb(other.compared)

    @property
    def outcome(self) -> Outcome:
        """Make findings of each rule's commonest faults. The last finding says how many others there are."""
        findings = []
        for name, severity in dict.fromkeys(fault[:2] for fault in self.faults):
            faults = [fault for fault in self.faults if fault[:2] == (name, severity)]
            faults.sort(key=lambda fault: -self.faults[fault].rows)
            findings += [self._finding(fault) for fault in faults[:_MOST_FINDINGS]]
            if rest := len(faults[_MOST_FINDINGS:]):
                message = f"{findings[-1].message} This rule also found {count(rest, 'rarer fault')}."
                findings[-1] = replace(findings[-1], message=message)
        return without_repeats((findings, self.skipped))

    def _finding(self, fault: Fault) -> Finding:
        found = self.faults[fault]
        message = f"{fault.message} That is so in {found.rows:,} of {count(self.compared.rows, 'row')}."
        said = fault.rule, fault.severity, message, fault.remedy
        drawing = () if fault.unchecked else found.drawing
        return Finding(*said, tuple(found.locations), found.rows, drawing=drawing, unchecked=fault.unchecked)


def audit_batches(
    batches: Sequence[ParsedBatch],
    reference: Reference,
    ignore: Collection[str],
    execution: Execution,
    known: Known | None = None,
    *,
    alone: AloneResult | None = None,
    locate: Locate | None = None,
) -> BatchAudit:
    """Apply the batch rules. `alone` is for a single batch that was run."""
    texts = [batch for batch in batches if not batch.speech]
    obstacle = reference.problem or ("" if any(batch.sequences for batch in texts) else "the rows hold only pads")
    comparison = None if obstacle else compare_batches(batches, reference, known or Known())
    audit = BatchAudit(compared=_compared(batches, reference, comparison))
    takes_images = image_id(reference.checkpoint) is not None
    images = ImageReference(reference.checkpoint, reference.spec) if takes_images and texts else None
    audit.has_endings = bool(comparison and comparison.has_endings)
    audit.are_windows = bool(comparison and comparison.are_windows)
    dependences = list(map(dependence_of, batches))
    tried = [leak for leak in Leak if any(leak in each.tried for each in dependences)]
    is_exact = all(
        each.tolerance == tolerance_at(0) for batch in batches if (each := batch.observed.reruns) and not each.problem
    )
    ruled_out = [leak for leak in tried if is_exact and all(each.places(leak) is None for each in dependences)]
    audit.compared.rerun_with = [leak.value for leak in tried]
    audit.compared.run_alone = (
        alone.sequences
        if alone
        else sum(isinstance(each.speech and each.speech.padding, PaddingEffect) for each in batches)
    )
    holds_chats = bool(audit.compared.references[CHAT_TEMPLATE])
    locate = locate or partial(_in_batch, is_numbered=len(batches) > 1)
    for index, batch in enumerate(batches):
        differences = comparison.differences[index] if comparison else obstacle
        examined = ExaminedBatch(
            batch, execution, differences, audit.has_endings, holds_chats, alone, dependences[index], ruled_out
        )
        if images:
            found_in_images = images.compare(
                batch.whole or batch, execution.token_types, is_unpadded=execution.is_unpadded
            )
            examined = replace(examined, images=found_in_images)
        lacks = Needs.COLLATED_BATCH if batch.is_from_file else Needs.NOTHING
        subject = Subject(reference.checkpoint, reference.spec, examined_batch=examined, lacks=lacks)
        for fault, places in _faults(subject, ignore, audit.skipped):
            found = audit.faults.setdefault(fault, Evidence())
            found.drawing = found.drawing or places.drawing(batch, reference.checkpoint)
            found.rows += len(firsts := places.firsts)
            room = MAX_LOCATIONS - len(found.locations)
            found.locations += [locate(index, places.key, row, column) for row, column in firsts[:room]]
    return audit


def _faults(subject: Subject, ignore: Collection[str], skipped: list[Skipped]) -> Iterator[tuple[Fault, Places]]:
    def faults_of(rule: Rule) -> Iterator[tuple[Fault, Places, tuple[str, ...]]]:
        for problem in rule.check(subject):
            assert isinstance(problem.where, Places)
            severity = problem.severity or rule.severities[0]
            fault = Fault(rule.name, severity, problem.message, problem.remedy, problem.unchecked)
            yield fault, problem.where, rule.explains if severity == "error" else ()

    found, left_out = run_rules(subject, ignore, [Stage.SPEECH if subject.batch.speech else Stage.BATCH], faults_of)
    skipped += left_out
    for fault, places, _ in found:
        flags = places.flags
        for _, cause, explained in found:
            if fault.rule in explained and fault.severity != "error":
                flags = flags & ~cause.flags.any(1, keepdims=True)
        if flags.any():
            yield fault, replace(places, flags=flags)


def _in_batch(index: int, key: str, row: int, column: int, *, is_numbered: bool) -> Location:
    place = f"{key}[{row}, {column}]"
    return Location(None, key, row + 1, None, f"{place} of batch {index + 1}" if is_numbered else place)


def _compared(batches: Sequence[ParsedBatch], reference: Reference, comparison: BatchComparison | None) -> Compared:
    verdicts = comparison.verdicts if comparison else []
    is_decoder = reference.spec.architecture.kind == "decoder"
    other = (
        ("a document that ends in EOS" if any(each.is_trained for each in batches) else "a plain text")
        if is_decoder
        else "the tokenizer's frame"
    )
    sounds = [batch for batch in batches if batch.speech]
    references = Counter(CHAT_TEMPLATE if each.is_chat else other for each in verdicts)
    has_decoder = reference.spec.architecture.kind == "encoder-decoder"
    transcripts = sum(len(batch.ids) for batch in sounds if batch.labels is not None)
    if transcripts and (has_decoder or is_ctc(reference.checkpoint)):
        references["the tokenizer's frame" if has_decoder else "the model's blank and vocabulary"] = transcripts
    return Compared(
        batches=sum(not batch.is_from_file for batch in batches),
        rows=sum(len(batch.ids) for batch in batches),
        sequences=sum(len(batch.ids if batch.speech else batch.sequences) for batch in batches),
        references=references,
        losses=Counter(each.loss.value for each in verdicts if each.loss),
        cut=sum(each.is_cut for each in verdicts),
        uses=Counter(USES[batch.observed.use] for batch in batches if not batch.is_from_file),
        sampled=sum(len(batch.sequences) for batch in batches if batch.is_sampled),
        seen_sampling=sum(
            each.is_seen and each.trained is not None
            for batch in batches
            if batch.is_sampled
            for each in batch.rollouts
        ),
    )
