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
from padwise.errors import PadwiseError, RecordError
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
    differing = Evidence()
    if name == DATA_SET:
        rows = [_compared(row, made_ids[row.number], encoder, reference, differing) for row in rows]
        texts += [text for each in singles if isinstance(each, Exchange) for text in _with_answer(each)]
    extent = (
        f"{len(rows):,} of {count(stored['size'], 'row')} of {name}" if name == DATA_SET else f"{len(rows):,} of {name}"
    )
    scan = Scan([Scanner(encoder, None)(rows)], 1, None)
    merged = list(_merged_prompts(texts, encoder, batches))
    return Sources(name, extent, scan, differing, texts, merged, are_chats or bool(recorded.get("chats")))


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


def _compared(
    row: Row, sides: Sequence[list[int]], encoder: RecordEncoder, reference: Reference, differing: Evidence
) -> Row:
    """Compare a chat with the ids that the run made of it. Return it without the repairs that the run did not need.

    Other rules judge its start and its end, its white space, and a chat that is not in the template's format at all.
    """
    record, backend = _record(row), encoder.pipeline.backend
    chats = [each for each in sequences_of(record) if isinstance(each, Chat)]
    markers = {marker.id for marker in reference.spec.markers} - reference.roles.ends - reference.roles.openers
    if len(chats) != len(sides) or (markers - {None} and any(markers.isdisjoint(ids) for ids in sides)):
        return row
    edges = reference.roles.openers | reference.roles.ends | reference.roles.pads

    def text_of(ids: Sequence[int]) -> str:
        return " ".join(backend.decode([each for each in ids if each not in edges], skip_special_tokens=False).split())

    for chat, ids in zip(chats, sides, strict=True):
        try:
            expected, found = text_of(encoder.example(encoder.plan(chat)).input_ids), text_of(ids)
        except (RecordError, OverflowError):
            return row
        if found.replace(" ", "") not in expected.replace(" ", ""):
            if not chat.repairs:
                differing.add(row)
                differing.drawing = differing.drawing or _drawing(expected, found)
            return row
    sound = [replace(chat, repairs=frozenset()) for chat in chats]
    return row._replace(record=Preference(*sound[:2]) if isinstance(record, Preference) else sound[0]) if sound else row  # type: ignore[arg-type]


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
