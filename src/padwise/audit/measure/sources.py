"""Hold a run's ids against what they were made from: its data set's rows, and the inputs of its tokenizer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from padwise.audit.measure.batch.parsed_batch import ParsedBatch
from padwise.audit.measure.data.scan import Scan
from padwise.audit.measure.data.scanner import Scanner
from padwise.audit.measure.evidence import Evidence
from padwise.audit.measure.reference.reference import Reference
from padwise.batch_keys import IGNORE_INDEX
from padwise.checkpoint.chat.matching import shared_length
from padwise.encoding.record_encoder import RecordEncoder
from padwise.errors import DroppedReplyError, PadwiseError, RecordError
from padwise.records.options import ReadOptions
from padwise.records.reader import Row, read_memory
from padwise.records.record import Chat, Exchange, Preference, Record, Text, sequences_of
from padwise.records.training import has_answer
from padwise.wording import count, printable

NO_SOURCES = "no rows, chats or texts were seen"
DATA_SET, CHATS, TEXTS = "train_dataset", "the template's chats", "the tokenizer's texts"
_AROUND = 36  # characters on each side of a difference
_LEAD = 8  # ids before a prompt's end, by which it is found again


class MergedPrompt(NamedTuple):
    """A prompt whose last token changes when its answer follows it, in a sequence whose loss starts there."""

    prompt: str
    alone: int  # its last token
    joined: int  # the token that stands there with the answer
    is_answer_cut: bool  # the loss starts after the joined token


@dataclass(frozen=True)
class Sources:
    name: str = ""  # one of DATA_SET, CHATS and TEXTS, for the rows that were scanned
    extent: str = ""
    scan: Scan | str = NO_SOURCES
    differing: Evidence = field(default_factory=Evidence)  # rows whose ids are not those of their content
    texts: Sequence[str] = ()  # that the tokenizer was given
    merged_prompts: Sequence[MergedPrompt] = ()
    is_templated: bool = False
    drops_replies: bool = False  # as the template does, if `scan` shows that it does
    keeps_text: bool = False  # each chat's ids were seen, and none has more control tokens than its template writes


def read_sources(recorded: Mapping[str, Any], reference: Reference, batches: Sequence[ParsedBatch]) -> Sources:
    """Scan the best of the recorded sources: the trainer's own rows, or else the chats, or else the texts."""
    checkpoint = reference.checkpoint
    if checkpoint.backend is None:
        return Sources()
    stored, texts = recorded.get("rows") or {}, [text for _, text in recorded.get("texts", ())]
    made_ids = {number + 1: sides for number, _, sides in stored.get("rows", ())}
    given = {
        DATA_SET: [(number, row) for number, row, _ in stored.get("rows", ())],
        CHATS: recorded.get("chats", ()),
        TEXTS: [(number, {"text": text}) for number, text in recorded.get("texts", ())],
    }
    name, rows = next(((name, rows) for name, each in given.items() if (rows := _rows(name, each))), ("", []))
    if not rows:
        return Sources()
    template = recorded.get("template") or stored.get("template")
    if isinstance(template, str) and checkpoint.given_template is None:
        checkpoint = replace(checkpoint, given_template=template)
    singles = [each for row in rows for each in sequences_of(_record(row))]
    are_chats = isinstance(singles[0], Chat)
    # A text may be rendered already, so its control tokens are meant.
    encoder = RecordEncoder(checkpoint, reference.spec, allow_control=None if are_chats else "all", use_template=False)
    comparison = _RowComparison(
        encoder, reference, max((len(ids) for each in made_ids.values() for ids in each), default=0)
    )
    if name == DATA_SET:
        rows = [comparison.add(row, made_ids[row.number]) for row in rows]
        texts += [text for each in singles if isinstance(each, Exchange) for text in _with_answer(each)]
    scan = Scan([Scanner(encoder, None)(rows)], 1, None)
    extent = f"{len(rows):,} of " + (f"{count(stored['size'], 'row')} of {name}" if name == DATA_SET else name)
    return Sources(
        name,
        extent + (f", of which padwise cannot render {scan.bad.rows:,}" if scan.bad else ""),
        scan,
        comparison.differing,
        texts,
        list(_merged_prompts(texts, encoder, batches)),
        is_templated=are_chats or bool(recorded.get("chats")),
        drops_replies=name == CHATS or comparison.drops_replies,
        keeps_text=comparison.unforged == len(rows),
    )


def _record(row: Row) -> Record:
    assert not isinstance(row.record, RecordError)
    return row.record


def _rows(name: str, numbered: Sequence[tuple[int, Any]]) -> list[Row]:
    """Read the rows that padwise knows the shape of. Among chats with an answer, those without are their prompts."""
    rows: list[Row] = []
    with suppress(PadwiseError):
        read = zip(numbered, read_memory([row for _, row in numbered], ReadOptions()), strict=False)
        rows = [row._replace(file=name, number=number + 1) for (number, _), row in read]
    rows = [row for row in rows if not isinstance(row.record, RecordError)]
    rows = [row for row in rows if not (isinstance(row.record, Text) and not row.record.text.strip())]
    answered = [row for row in rows if isinstance(row.record, Chat) and has_answer(row.record) is not None]
    return answered if name == CHATS and answered else rows


def _with_answer(exchange: Exchange) -> tuple[str, str]:
    return exchange.prompt, exchange.prompt + (exchange.answer or "")


class _RowComparison:
    """Compares chats with the ids that the run made of them. `longest` is the length at which it may have cut them."""

    def __init__(self, encoder: RecordEncoder, reference: Reference, longest: int) -> None:
        self._encoder, self._roles, self._longest = encoder, reference.roles, longest
        self._edges = self._roles.openers | self._roles.ends | self._roles.pads
        self._markers = {marker.id for marker in reference.spec.markers} - self._edges - {None}
        self.differing, self.unforged = Evidence(), 0
        self.drops_replies = False  # Where the template does, the run may have written the calls in a way of its own.

    def add(self, row: Row, sides: Sequence[list[int]]) -> Row:
        """Compare a row, and return it without the repairs that the run did not need.

        Other rules judge its start and its end, its white space, and a chat that is not in the template's format.
        """
        record = _record(row)
        chats = [each for each in sequences_of(record) if isinstance(each, Chat)]
        if not chats or len(chats) != len(sides) or (self._markers and any(map(self._markers.isdisjoint, sides))):
            return row
        try:
            rights = [self._encoder.example(self._encoder.plan(chat)).input_ids for chat in chats]
        except DroppedReplyError:
            names = (call["function"]["name"] for each in chats[0].messages for call in each.get("tool_calls", ()))
            self.drops_replies |= not all(name in self._text_of(sides[0]) for name in names)
            return row
        except (RecordError, OverflowError):
            return row
        self.unforged += sum(map(self._controls_in, sides)) <= sum(map(self._controls_in, rights))
        for chat, right, ids in zip(chats, rights, sides, strict=True):
            expected, found = self._text_of(right), self._text_of(ids)
            at = expected.replace(" ", "").find(found.replace(" ", ""))
            if at < 0 or (at and len(ids) < self._longest):
                if not chat.repairs:
                    self.differing.add(row)
                    self.differing.drawing = self.differing.drawing or _drawing(expected, found)
                return row
        sound = [replace(chat, repairs=frozenset()) for chat in chats]
        return row._replace(record=Preference(*sound[:2]) if isinstance(record, Preference) else sound[0])  # type: ignore[arg-type]

    def _controls_in(self, ids: Sequence[int]) -> int:
        return sum(each in self._roles.special for each in ids)

    def _text_of(self, ids: Sequence[int]) -> str:
        kept = [each for each in ids if each not in self._edges]
        return " ".join(self._encoder.pipeline.backend.decode(kept, skip_special_tokens=False).split())


def _drawing(expected: str, found: str) -> tuple[str, ...]:
    start = max((at := shared_length(expected, found)) - _AROUND, 0)
    lines = {"the row": expected, "its ids": found}
    drawn = [f"{name} {printable(text[start : at + _AROUND])}" for name, text in lines.items()]
    return (*drawn, " " * len(f"the row {printable(found[start:at])}") + "^")


def _merged_prompts(
    texts: Sequence[str], encoder: RecordEncoder, batches: Sequence[ParsedBatch]
) -> Iterator[MergedPrompt]:
    """Find the texts that were tokenized both alone and as the start of another, and whose ids then changed."""
    starts = set()  # the ids before each place where a loss starts
    for batch in batches:
        if batch.task == "causal" and batch.labels is not None:
            trained = batch.labels != IGNORE_INDEX
            for row, column in np.argwhere(trained[:, 1:] & ~trained[:, :-1]).tolist():
                before = batch.ids[row, : column + 1][~batch.pads[row, : column + 1]].tolist()
                starts |= {tuple(before[-size:]) for size in range(2, _LEAD + 2)}
    backend = encoder.pipeline.backend
    for prompt, whole in pairwise(sorted(set(texts)) if starts else ()):
        if prompt and whole.startswith(prompt):
            alone, joined = (backend.encode(text, add_special_tokens=False).ids for text in (prompt, whole))
            if 1 < (size := shared_length(alone, joined)) < min(len(alone), len(joined)):
                lead = tuple(joined[:size][-_LEAD:])
                is_cut = (*lead, joined[size]) in starts or (*lead, alone[size]) in starts
                if is_cut or lead in starts:
                    yield MergedPrompt(prompt, alone[size], joined[size], (*lead, joined[size]) in starts)
