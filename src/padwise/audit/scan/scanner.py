"""Encode one shard of rows as the model will see them, and note what the data rules need."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from padwise.audit.scan.evidence import Evidence, excerpt
from padwise.audit.scan.samples import MOST_SAMPLES, Sample
from padwise.audit.scan.scan import ShardScan
from padwise.audit.scan.token_use import TokenUse
from padwise.encoding.chat.anchors import text_of
from padwise.encoding.record_encoder import Form, Plan, RecordEncoder
from padwise.encoding.tokens import Tokens
from padwise.errors import DataError, RecordError, TemplateTimeoutError
from padwise.records.reader import Row, in_shards
from padwise.records.record import IGNORE_INDEX, Chat, Exchange, Single, Text, sequences_of

_MAX_TIMEOUTS = 3


class _Planned(NamedTuple):
    row: Row
    record: Single
    plan: Plan


class Scanner:
    def __init__(self, encoder: RecordEncoder, limit: int | None) -> None:
        self._encoder, self._limit, self._timeouts = encoder, limit, 0

    def __call__(self, rows: Iterable[Row]) -> ShardScan:
        seen = ShardScan(TokenUse(self._encoder.spec.embedding_rows or 0))
        for batch, tokenized in self._tokenized(self._planned_batches(seen, rows)):
            texts = []
            for planned, tokens in zip(batch, tokenized, strict=True):
                self._observe(seen, planned, tokens)
                texts += [
                    (planned.row, annotated, each) for annotated, each in zip(planned.plan.texts, tokens, strict=True)
                ]
            ready = [(row, plan.ready.input_ids) for row, _, plan in batch if plan.ready]
            seen.use.add([*((row, each.array) for row, _, each in texts), *ready])
            seen.coverage.add(texts, self._encoder.pipeline)
        return seen

    def _tokenized(self, batches: Iterable[list[_Planned]]) -> Iterator[tuple[list[_Planned], list[list[Tokens]]]]:
        """Tokenize one batch on other cores while this one reads and renders the next."""
        running: deque[tuple[list[_Planned], Future[list[list[Tokens]]]]] = deque()
        with ThreadPoolExecutor(1) as pool:
            for batch in batches:
                running.append((batch, pool.submit(self._encoder.tokenize, [planned.plan for planned in batch])))
                if len(running) > 1:
                    earlier, tokens = running.popleft()
                    yield earlier, tokens.result()
            yield from ((batch, tokens.result()) for batch, tokens in running)

    def _planned_batches(self, seen: ShardScan, rows: Iterable[Row]) -> Iterator[list[_Planned]]:
        for shard in in_shards(rows):
            seen.rows += len(shard)
            batch: list[_Planned] = []
            for row in shard:
                try:
                    if isinstance(row.record, RecordError):
                        raise row.record
                    batch += [_Planned(row, record, self._encoder.plan(record)) for record in sequences_of(row.record)]
                except RecordError as error:
                    seen.bad.add(row, str(error))
                    self._timeouts += isinstance(error, TemplateTimeoutError)
                    if self._timeouts == _MAX_TIMEOUTS:
                        cause = f"{error}, as on {self._timeouts - 1} earlier rows"
                        raise DataError(f"{row.file}, row {row.number}: {cause}. Mend its loops.") from error
            yield batch

    def _observe(self, seen: ShardScan, planned: _Planned, tokens: Sequence[Tokens]) -> None:
        row, _, plan = planned
        length = self._encoder.length(plan, tokens)
        answer_length = len(tokens[1].ids) + len(self._encoder.frame.tokens) if plan.form is Form.TRANSLATION else 0
        seen.tokens += length + answer_length
        seen.lengths.append(length)
        if len(seen.samples) < MOST_SAMPLES:
            seen.samples.append(Sample.of(row, self._encoder.assemble(plan, tokens), self._encoder))

        for annotated, each in zip(plan.texts, tokens, strict=True):
            if each.kept_as_text:
                seen.control_text.add(row, excerpt(annotated.text, annotated.spelled[0][0] if annotated.spelled else 0))
                seen.control_text.counts.update(each.kept_as_text)
            if annotated.left_out:
                seen.left_out.add(row)
                seen.left_out.counts.update(annotated.left_out)
        if plan.ready and (unk_id := self._encoder.pipeline.unk_id) is not None and unk_id in plan.ready.input_ids:
            seen.ready_unknown.add(row)
            seen.coverage.unk_tokens += plan.ready.input_ids.count(unk_id)
        self._observe_frame(seen, row, plan)
        self._observe_lesson(seen, planned)
        if self._limit is not None and max(length, answer_length) > self._limit:
            is_new = seen.over_length.add(row, f"{max(length, answer_length):,} tokens")
            labels = self._encoder.assemble(plan, tokens).labels or []
            if is_new and any(label != IGNORE_INDEX for label in labels[self._limit :]):
                seen.over_length.counts["ending"] += 1
                seen.over_length.counts["answer"] += all(label == IGNORE_INDEX for label in labels[: self._limit])

    def _observe_frame(self, seen: ShardScan, row: Row, plan: Plan) -> None:
        encoder = self._encoder
        if plan.ready:
            ids = plan.ready.input_ids
            first, last = encoder.spec.bos or encoder.spec.cls, encoder.spec.eos or encoder.spec.sep
            if first and ids[:2] == [first.id] * 2:
                seen.double_bos.add(row, f"input_ids starts with {ids[:4]}")
            if last and ids[-2:] == [last.id] * 2:
                seen.double_eos.add(row, f"input_ids ends with {ids[-4:]}")
        elif plan.form is not Form.CHAT:
            opening, closing = plan.texts[0].text, plan.texts[-1].text
            if encoder.frame.opening and opening.lstrip().startswith(encoder.frame.opening):
                seen.double_bos.add(row, excerpt(opening))
            if encoder.frame.closing and closing.rstrip().endswith(encoder.frame.closing):
                seen.double_eos.add(row, excerpt(closing, len(closing) - 40))

    def _observe_lesson(self, seen: ShardScan, planned: _Planned) -> None:
        row, record, plan = planned
        answered = _has_answer(record)
        if answered is None:
            seen.prompts.setdefault(row.file, Evidence()).add(row, "it has no answer")
            return
        if plan.form is Form.FRAMED or (plan.ready and plan.ready.labels is None):
            return
        seen.training_files.add(row.file)
        if plan.ready and plan.ready.labels is not None:
            labels = plan.ready.labels[
                self._encoder.spec.architecture.kind == "decoder" :
            ]  # nothing predicts the first
            is_masked = labels.count(IGNORE_INDEX) == len(labels)
        else:
            is_masked = plan.texts[0].trained == ()
        if not answered:
            seen.unsupervised.add(row, "its text is empty" if isinstance(record, Text) else "its answer is empty")
        elif is_masked:
            seen.unsupervised.add(row, "all its labels are -100")


def _has_answer(record: Single) -> bool | None:
    """Whether the part to be learned holds anything; None if the row is only a prompt."""
    match record:
        case Chat(messages, _, _, trained_from):
            replies = [message for message in messages[trained_from:] if message["role"] == "assistant"]
            return any(text_of(reply).strip() or reply.get("tool_calls") for reply in replies) if replies else None
        case Exchange(_, text) | Text(text):
            return None if text is None else bool(text.strip())
    return True
