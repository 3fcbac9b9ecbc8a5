"""Encode one shard of rows as training sequences that fit a length."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from padwise.batch_keys import IGNORE_INDEX
from padwise.batching.packing.rows import Overflow
from padwise.encoding.example import Example
from padwise.encoding.record_encoder import Form, Plan, RecordEncoder, count_skipped_turns
from padwise.encoding.tokenizing.tokens import Tokens
from padwise.errors import DataError, RecordError
from padwise.messages.values import plain_name
from padwise.records.read_log import ReadLog, reading_of
from padwise.records.reader import Row
from padwise.records.record import Chat, Exchange, Group, Preference, Text, sequences_of, without_other_answers
from padwise.records.training import has_answer, require_trainable


@dataclass
class PackTally:
    rows: int = 0
    over_length: int = 0
    lost_tokens: int = 0  # cut or dropped
    skipped_turns: int = 0  # of split chats. They start past the limit, and their tokens are not counted
    untrained_pieces: int = 0  # left out, because a cut left them nothing to learn
    trained_tokens: int = 0
    unk_tokens: int = 0
    control_text: int = 0  # texts that spell a control token
    other_answers: int = 0  # rejected or sampled ones beside a row's own, which are left out
    labelled_bad: int = 0  # rows, which are left out too
    other_labels: int = 0  # rows whose label is no verdict
    too_short: int = 0  # sequences of one token or of no text, which have nothing to learn
    split_chats: int = 0
    split_examples: int = 0  # that those became
    faults: Counter[str] = field(default_factory=Counter)  # of the template, by rows

    def __add__(self, other: "PackTally") -> "PackTally":
        return PackTally(**{name: value + getattr(other, name) for name, value in vars(self).items()})


@dataclass(frozen=True)
class EncodedShard:
    tokens: NDArray[np.int32]  # [tokens, columns]
    lengths: list[int]
    tally: PackTally
    log: ReadLog


@dataclass(frozen=True)
class TrainingRows:
    encoder: RecordEncoder
    max_length: int
    overflow: Overflow
    allow_dropped: bool = False

    @cached_property
    def _has_labels(self) -> bool:
        """Tell whether rows get labels. An encoder's get none, since the collator masks them anew in each epoch."""
        return self.encoder.spec.architecture.kind == "decoder"

    @property
    def columns(self) -> list[str]:
        if self._has_labels:
            return ["input_ids", "labels"]
        return ["input_ids", "token_type_ids"] if self.encoder.takes_type_ids else ["input_ids"]

    def __call__(self, rows: Sequence[Row]) -> EncodedShard:
        """Encode a shard, and raise `DataError` at the first row that cannot be trained on."""
        tally, log, planned, row = PackTally(rows=len(rows)), ReadLog(), [], rows[0]
        columns, lengths = {name: array("i") for name in self.columns}, []
        try:
            for row in rows:
                log.add(row.notes, reading_of(row, answers_are_chats=self.encoder.answers_are_chats))
                planned += [(row, plan) for plan in self._plans(row, tally)]
            tokenized = self.encoder.tokenize([plan for _, plan in planned])
            for (row, plan), tokens in zip(planned, tokenized, strict=True):  # noqa: B007 - the error names the row
                for example in self._examples(plan, tokens, tally):
                    lengths.append(len(example.input_ids))
                    for name, values in columns.items():
                        values.fromlist(_column(example, name))
        except RecordError as error:
            raise DataError(f"{row.file}, row {row.number}: {error}. Nothing was written.") from error

        table = np.stack([np.asarray(values, np.int32) for values in columns.values()], axis=1)
        if self._has_labels and lengths:
            trained = table[:, 1] != IGNORE_INDEX
            tally.trained_tokens = int(trained.sum() - trained[np.cumsum(lengths, dtype=int) - lengths].sum())
        if (unk_id := self.encoder.pipeline.unk_id) is not None:
            tally.unk_tokens = int((table[:, 0] == unk_id).sum())
        return EncodedShard(table, lengths, tally, log)

    def _plans(self, row: Row, tally: PackTally) -> list[Plan]:
        record = row.record
        if isinstance(record, RecordError):
            raise RecordError(f"{record}. `padwise check` lists every such row")
        if (own := without_other_answers(record)) is not record:
            tally.other_answers += len(sequences_of(record)) - 1
            record = own
        if isinstance(record, Preference):
            raise RecordError(
                "it is a preference pair, whose sides must stay paired. "
                "To train on one side, name it with --completion-field or --messages-field"
            )
        if isinstance(record, Group):
            raise RecordError(
                "it is a group of answers, of which some may be bad. "
                "To train on one, name it as in --completion-field completions.0"
            )
        if isinstance(record, Exchange | Chat) and record.is_rejected and self._has_labels:
            tally.labelled_bad += 1
            return []
        if self._has_labels:
            require_trainable(record, row.columns)
            if isinstance(record, Text) and record.pair is None and not has_answer(record):
                tally.too_short += 1
                return []
        sequences = sequences_of(record)
        limit = None if self.overflow == "split" else self.max_length
        plans = [plan for sequence in sequences for plan in self.encoder.training_plans(sequence, limit)]
        if len(plans) > len(sequences):
            tally.split_chats += 1
            tally.split_examples += len(plans)
        tally.skipped_turns += count_skipped_turns(plans)
        faults: set[str] = set()
        for annotated in (annotated for plan in plans for annotated in plan.texts):
            if annotated.has_faults:
                if not self.allow_dropped:
                    annotated.require_whole(", or pass --allow-dropped")
                faults.update(annotated.faults)
        if faults:
            tally.faults.update(sorted(faults))
        if row.columns and plans[0].texts:
            tally.other_labels += "label" in map(plain_name, row.columns.unused)
        return plans

    def _examples(self, plan: Plan, tokens: Sequence[Tokens], tally: PackTally) -> Iterator[Example]:
        # Only a split needs the tokens past the limit.
        whole = self.encoder.assemble(plan, tokens, None if self.overflow == "split" else self.max_length)
        length = len(whole.input_ids) + whole.truncated
        if self._has_labels and length == 1:
            tally.too_short += 1
            return
        is_trained_later = whole.truncated and self.encoder.trains_past(plan, tokens, self.max_length)
        lacks_labels = self._has_labels and whole.labels is None and plan.form is not Form.READY
        if lacks_labels or (self._is_untrained(whole) and not is_trained_later):
            raise RecordError("it has no answer to train on. Give it one, or remove it")
        if not self._has_labels and whole.labels is not None:
            raise RecordError("it brings labels, which are not kept for an encoder. Pack it with padwise.pack_dataset")
        tally.control_text += sum([bool(each.kept_as_text) for each in tokens])

        if length <= self.max_length:
            yield whole
            return
        tally.over_length += 1
        pieces: Iterable[Example]
        match self.overflow:
            case "error":
                raise RecordError(
                    f"it has {length:,} tokens, more than --max-length {self.max_length}. "
                    "Raise that, or pass --overflow truncate, split or drop"
                )
            case "split":
                if whole.labels == whole.input_ids:  # a document, which may be long enough for a copy to matter
                    whole = replace(whole, labels=whole.input_ids)
                pieces = self.encoder.split(whole, self.max_length)
            case "drop":
                pieces = []
                tally.lost_tokens += length
            case "truncate":
                pieces = [whole]
                tally.lost_tokens += whole.truncated
        for piece in pieces:
            if self._is_untrained(piece):  # it would teach nothing, and a row of such would have a loss of NaN
                tally.untrained_pieces += 1
                tally.lost_tokens += len(piece.input_ids)
            else:
                yield piece

    def _is_untrained(self, example: Example) -> bool:
        """Tell whether an example has no target. Nothing predicts its first token, so that label does not count."""
        labels = _column(example, "labels")
        return self._has_labels and labels.count(IGNORE_INDEX) + (labels[0] != IGNORE_INDEX) == len(labels)


def _column(example: Example, name: str) -> list[int]:
    values: list[int] | None = getattr(example, name)
    return values or (example.input_ids if name == "labels" else [0] * len(example.input_ids))
