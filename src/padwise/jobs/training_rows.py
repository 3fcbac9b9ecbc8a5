"""Encode one shard of rows as training sequences that fit a length."""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from padwise.batching.packing.rows import Overflow
from padwise.encoding.example import Example
from padwise.encoding.record_encoder import Form, Plan, RecordEncoder
from padwise.encoding.tokens import Tokens
from padwise.errors import DataError, RecordError
from padwise.records.reader import Row
from padwise.records.record import IGNORE_INDEX, Preference, sequences_of


@dataclass
class Tally:
    rows: int = 0
    over_length: int = 0
    lost_tokens: int = 0  # cut or dropped
    untrained_pieces: int = 0  # left out, because a cut left them nothing to learn
    trained_tokens: int = 0
    unk_tokens: int = 0
    control_text: int = 0  # texts that spell a control token
    left_out: Counter[str] = field(default_factory=Counter)  # what the template did not render

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{name: value + getattr(other, name) for name, value in vars(self).items()})


@dataclass(frozen=True)
class EncodedShard:
    tokens: NDArray[np.int32]  # [tokens, columns]
    lengths: list[int]
    tally: Tally


@dataclass(frozen=True)
class TrainingRows:
    encoder: RecordEncoder
    max_length: int
    overflow: Overflow

    @property
    def columns(self) -> list[str]:
        """An encoder has no labels here: the collator masks it anew in each epoch."""
        if self.encoder.spec.architecture.kind == "decoder":
            return ["input_ids", "labels"]
        return ["input_ids", "token_type_ids"] if self.encoder.takes_type_ids else ["input_ids"]

    def __call__(self, rows: Sequence[Row]) -> EncodedShard:
        """Raises `DataError` at the first row that cannot be trained on."""
        tally, planned, examples, row = Tally(rows=len(rows)), [], [], rows[0]
        try:
            for row in rows:
                planned += [(row, plan) for plan in self._plans(row)]
            tokenized = self.encoder.tokenize([plan for _, plan in planned])
            for (row, plan), tokens in zip(planned, tokenized, strict=True):  # noqa: B007 - the error names the row
                examples += self._examples(plan, tokens, tally)
        except RecordError as error:
            raise DataError(f"{row.file}, row {row.number}: {error}. Nothing was written.") from error

        lengths = [len(example.input_ids) for example in examples]
        table = np.empty((sum(lengths), len(self.columns)), np.int32)
        for index, name in enumerate(self.columns):
            values = array("i")
            for example in examples:
                values.fromlist(_column(example, name))
            table[:, index] = values
        if "labels" in self.columns:
            trained = table[:, 1] != IGNORE_INDEX
            tally.trained_tokens = int(trained.sum() - trained[np.cumsum(lengths, dtype=int) - lengths].sum())
        if (unk_id := self.encoder.pipeline.unk_id) is not None:
            tally.unk_tokens = int((table[:, 0] == unk_id).sum())
        return EncodedShard(table, lengths, tally)

    def _plans(self, row: Row) -> Iterator[Plan]:
        if isinstance(row.record, RecordError):
            raise RecordError(f"{row.record}. `padwise check` lists every such row")
        if isinstance(row.record, Preference):
            raise RecordError(
                "it is a preference pair, whose sides must stay paired. "
                "To train on one side, name it with --completion-field or --messages-field"
            )
        return map(self.encoder.plan, sequences_of(row.record))

    def _examples(self, plan: Plan, tokens: Sequence[Tokens], tally: Tally) -> list[Example]:
        whole = self.encoder.assemble(plan, tokens)
        if "labels" in self.columns and (
            _is_untrained(whole) or (whole.labels is None and plan.form is not Form.READY)
        ):
            raise RecordError("it has no answer to train on. Give it one, or remove it")
        if "labels" not in self.columns and whole.labels is not None:
            raise RecordError("it brings labels, which are not kept for an encoder. Pack it with padwise.pack_dataset")
        for annotated, each in zip(plan.texts, tokens, strict=True):
            tally.control_text += bool(each.kept_as_text)
            if annotated.left_out:
                tally.left_out.update(annotated.left_out)

        length = len(whole.input_ids)
        if length <= self.max_length:
            return [whole]
        tally.over_length += 1
        match self.overflow:
            case "error":
                raise RecordError(
                    f"it has {length:,} tokens, more than --max-length {self.max_length}. "
                    "Raise that, or pass --overflow truncate, split or drop"
                )
            case "split":
                pieces = self.encoder.split(whole, self.max_length)
            case "drop":
                pieces = []
                tally.lost_tokens += length
            case "truncate":
                pieces = [self.encoder.assemble(plan, tokens, self.max_length)]
                tally.lost_tokens += pieces[0].truncated
        # These would teach nothing, and a row of them would have a loss of NaN.
        untrained = [piece for piece in pieces if _is_untrained(piece)]
        tally.untrained_pieces += len(untrained)
        tally.lost_tokens += sum(len(piece.input_ids) for piece in untrained)
        return [piece for piece in pieces if not _is_untrained(piece)]


def _is_untrained(example: Example) -> bool:
    return example.labels is not None and example.labels.count(IGNORE_INDEX) == len(example.labels)


def _column(example: Example, name: str) -> list[int]:
    values: list[int] | None = getattr(example, name)
    return values or (example.input_ids if name == "labels" else [0] * len(example.input_ids))
