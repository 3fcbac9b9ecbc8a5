"""Encode one shard of rows as the model will see them, and note what the data rules need."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from padwise.audit.measure.data.row_faults import ends_in_mid_sentence, has_two_prompts, sameness
from padwise.audit.measure.data.samples import MOST_SAMPLES, Sample
from padwise.audit.measure.data.scan import ShardScan
from padwise.audit.measure.data.token_use import TokenUse
from padwise.audit.measure.evidence import Evidence, excerpt
from padwise.batch_keys import IGNORE_INDEX
from padwise.encoding.record_encoder import Form, Plan, RecordEncoder
from padwise.encoding.tokenizing.tokens import Tokens
from padwise.errors import DataError, DroppedReplyError, ImageError, PlaceholderError, RecordError, TemplateTimeoutError
from padwise.messages.images import TAG, ImageSource
from padwise.records.read_log import reading_of
from padwise.records.reader import Row
from padwise.records.record import Chat, Preference, Single, Text, Tokenized, named_sequences
from padwise.records.source import in_shards
from padwise.records.training import has_answer

_MAX_TIMEOUTS = 3
_INLINE_PATH = "</img>"  # closes a path in ms-swift's data. It stays text, since a text must not open files.
_MOST_COLUMNS = 100
_MOST_EXAMPLES_DRAWN = 16  # of one row


class _Planned(NamedTuple):
    row: Row
    record: Single
    plan: Plan
    name: str  # among the row's sequences


class Scanner:
    def __init__(self, encoder: RecordEncoder, limit: int | None) -> None:
        self._encoder, self._limit = encoder, limit
        self._timeouts = 0

    def __call__(self, rows: Iterable[Row]) -> ShardScan:
        seen = ShardScan(TokenUse(self._encoder.spec.embedding_rows or 0))
        last_line: tuple[Row, str] | None = None
        for batch, tokenized in self._tokenized(self._planned_batches(seen, rows)):
            texts = []
            for _, group in groupby(zip(batch, tokenized, strict=True), lambda each: id(each[0].row)):
                sequences = list(group)
                for planned, tokens in sequences:
                    self._observe(seen, planned, tokens)
                    texts += [(planned.row, *each) for each in zip(planned.plan.texts, tokens, strict=True)]
                self._observe_row(seen, sequences)
                last_line = _observe_line(seen, sequences[0][0], last_line)
            ready = [(row, _unsampled(plan.ready)) for row, _, plan, _ in batch if plan.ready]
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
            seen.file = shard[0].file
            seen.rows += len(shard)
            batch: list[_Planned] = []
            for row in shard:
                seen.log.add(row.notes, reading_of(row, answers_are_chats=self._encoder.answers_are_chats))
                try:
                    if isinstance(row.record, RecordError):
                        raise row.record
                    sequences = named_sequences(row.record)
                    batch += [_Planned(row, each, self._encoder.plan(each), name) for name, each in sequences]
                except RecordError as error:
                    kinds: dict[type, Evidence] = {PlaceholderError: seen.unmatched_images, ImageError: seen.bad_images}
                    kinds.get(type(error), seen.bad).add(row, str(error))
                    if isinstance(error, DroppedReplyError):
                        seen.dropped_replies.add(row, str(error))
                    self._timeouts += isinstance(error, TemplateTimeoutError)
                    if self._timeouts == _MAX_TIMEOUTS:
                        cause = f"{error}, as on {self._timeouts - 1} earlier rows"
                        raise DataError(f"{row.file}, row {row.number}: {cause}. Mend its loops.") from error
            yield batch

    def _observe_row(self, seen: ShardScan, sequences: Sequence[tuple[_Planned, Sequence[Tokens]]]) -> None:
        row, _, plan, _ = sequences[0][0]
        if len(seen.samples) < MOST_SAMPLES:
            seen.samples.append(list(islice(self._samples(sequences), _MOST_EXAMPLES_DRAWN)))
        content = row.columns.content if row.columns else {}
        for column, start in row.columns.unused.items() if row.columns and not plan.ready else ():
            if column in seen.unused_columns or len(seen.unused_columns) < _MOST_COLUMNS:
                found = seen.unused_columns.setdefault(column, Evidence())
                found.add(row, excerpt(start))
                if held := content.get(column):
                    found.counts[held.name] += 1
        if isinstance(row.record, Preference):
            chosen, rejected = (np.concatenate([each.array for each in tokens]) for _, tokens in sequences)
            one, other = (planned.plan.images.sources if planned.plan.images else () for planned, _ in sequences)
            if all(map(ImageSource.is_same, one, other)) and (kind := sameness(chosen, rejected, self._limit)):
                seen.same_sides.add(row, kind)
                seen.same_sides.counts[kind] += 1
            if has_two_prompts(row.record):
                seen.two_prompts.add(row)

    def _samples(self, sequences: Sequence[tuple[_Planned, Sequence[Tokens]]]) -> Iterator[Sample]:
        """Yield a drawing of each of a row's examples. A chat is split as `pack` would split it."""
        for (row, record, whole, name), tokens in sequences:
            plans = [(name, whole)]
            if record is row.record and whole.form is Form.CHAT:
                with suppress(RecordError):
                    plans = self._encoder.named_plans(name, record)
            for which, plan in plans:
                own_tokens = tokens if plan == whole else self._encoder.tokenize([plan])[0]
                yield Sample.of(row, which, plan, own_tokens, self._encoder)

    def _observe(self, seen: ShardScan, planned: _Planned, tokens: Sequence[Tokens]) -> None:
        row, record, plan, _ = planned
        length = self._encoder.length(plan, tokens)
        answer_length = self._encoder.answer_length(plan, tokens)
        seen.tokens += length + answer_length
        seen.lengths.append(length)
        for repair in record.repairs if isinstance(record, Chat) else ():
            seen.repairs.setdefault(repair, Evidence()).add(row)

        for annotated, each in zip(plan.texts, tokens, strict=True):
            if each.kept_as_text:
                seen.control_text.add(row, excerpt(annotated.text, annotated.spelled[0][0] if annotated.spelled else 0))
                seen.control_text.counts.update(each.kept_as_text)
            if markers := self._encoder.control.unprotected_in(annotated):
                marker, text = next(iter(markers.items()))
                seen.marker_text.add(row, excerpt(text, text.index(marker)))
                seen.marker_text.counts.update(markers.keys())
            if annotated.left_out or annotated.altered:
                seen.left_out.add(row)
                seen.left_out.counts.update(annotated.dropped)
            if annotated.has_garbled_call:
                seen.garbled_calls.add(row)
        if plan.ready and (unk_id := self._encoder.pipeline.unk_id) is not None and unk_id in _unsampled(plan.ready):
            seen.ready_unknown.add(row)
            seen.coverage.unk_tokens += _unsampled(plan.ready).count(unk_id)
        self._observe_images(seen, planned, tokens)
        self._observe_frame(seen, row, plan)
        self._observe_lesson(seen, planned)
        if self._limit is not None and max(length, answer_length) > self._limit:
            is_new = seen.over_length.add(row, f"{max(length, answer_length):,} tokens")
            if is_new and self._encoder.trains_past(plan, tokens, self._limit):
                labels = self._encoder.assemble(plan._replace(images=None), tokens, self._limit).labels or []
                seen.over_length.counts["ending"] += 1
                seen.over_length.counts["answer"] += all(label == IGNORE_INDEX for label in labels)

    def _observe_images(self, seen: ShardScan, planned: _Planned, tokens: Sequence[Tokens]) -> None:
        row, _, plan, _ = planned
        if plan.images:
            seen.images += len(plan.images.sources)
            if self._limit is not None and (end := self._encoder.image_places(plan, tokens)[-1].stop) > self._limit:
                seen.cut_images.add(row, f"its last image ends at token {end:,}")
        elif plan.form is Form.CHAT and (at := max(map(plan.texts[0].text.find, (TAG, _INLINE_PATH)))) >= 0:
            seen.bare_tags.add(row, excerpt(plan.texts[0].text, at))

    def _observe_frame(self, seen: ShardScan, row: Row, plan: Plan) -> None:
        encoder = self._encoder
        if not plan.ready and plan.form is not Form.CHAT:  # ids are held against the batch rules
            opening, closing = plan.texts[0].text, plan.texts[-1].text
            if encoder.frame.opening and opening.lstrip().startswith(encoder.frame.opening):
                seen.double_bos.add(row, excerpt(opening))
            if encoder.frame.closing and closing.rstrip().endswith(encoder.frame.closing):
                seen.double_eos.add(row, excerpt(closing, len(closing) - 40))

    def _observe_lesson(self, seen: ShardScan, planned: _Planned) -> None:
        row, record, plan, _ = planned
        answered = has_answer(record)
        if answered is None:
            seen.prompts.setdefault(row.file, Evidence()).add(row, "it has no answer")
            return
        if plan.form is Form.FRAMED or (plan.ready and plan.ready.labels is None):
            return
        seen.training_files.add(row.file)
        if plan.ready and plan.ready.rollout:  # A trainer may mask a whole sample, as one that was cut.
            return
        if plan.ready and plan.ready.labels is not None:
            start = 1 if self._encoder.spec.architecture.kind == "decoder" else 0  # nothing predicts the first token
            labels = plan.ready.labels[start:]
            is_masked = labels.count(IGNORE_INDEX) == len(labels)
        else:
            is_masked = plan.texts[0].trained == ()
        if not answered:
            seen.unsupervised.add(row, "its text is empty" if isinstance(record, Text) else "its answer is empty")
        elif is_masked:
            seen.unsupervised.add(row, "all its labels are -100")


def _unsampled(record: Tokenized) -> list[int]:
    """Give a row's ids, without those that a model sampled, which may be any."""
    if not record.rollout or record.labels is None:
        return record.input_ids
    return [each for each, label in zip(record.input_ids, record.labels, strict=True) if label == IGNORE_INDEX]


def _observe_line(seen: ShardScan, planned: _Planned, last: tuple[Row, str] | None) -> tuple[Row, str] | None:
    """Count a text file's line if it is trained as a document, and return it to be the next call's `last`."""
    row, _, plan, _ = planned
    if plan.form is not Form.DOCUMENT or row.columns or row.line is None:
        return None
    seen.text_lines[row.file] += 1
    text = plan.texts[0].text
    if last and last[0].line == row.line - 1 and ends_in_mid_sentence(last[1], text):
        seen.broken_lines.setdefault(row.file, Evidence()).add(last[0], excerpt(last[1], len(last[1]) - 40))
    return row, text
