"""A few rows of the data, token by token, for a report to draw."""

import codecs
from dataclasses import dataclass
from typing import Literal

from padwise.encoding.example import Example
from padwise.encoding.record_encoder import RecordEncoder
from padwise.encoding.spelling import token_bytes
from padwise.records.reader import Row
from padwise.records.record import IGNORE_INDEX

MOST_SAMPLES = 4
_HALF = 200  # tokens, from each end of a long row


@dataclass(frozen=True)
class Piece:
    text: str
    id: int
    kind: Literal["text", "control", "unknown"]
    is_trained: bool


@dataclass(frozen=True)
class Sample:
    file: str
    row: int
    length: int
    trained: int | None  # None if the row has no labels for its own tokens
    runs: tuple[tuple[Piece, ...], ...]  # two, if its middle is left out

    @staticmethod
    def of(row: Row, example: Example, encoder: RecordEncoder) -> "Sample":
        ids, pipeline, control = example.input_ids, encoder.pipeline, set(encoder.control.ids.values())
        labels = None if encoder.spec.architecture.kind == "encoder-decoder" else example.labels
        trained = [bool(labels and index and labels[index] != IGNORE_INDEX) for index in range(len(ids))]

        decoder = codecs.getincrementaldecoder("utf-8")("replace")

        def piece(index: int) -> Piece:
            # A character of several tokens is drawn in its last.
            text = decoder.decode(token_bytes(pipeline.backend, token_id := ids[index])) or "·"
            if token_id == pipeline.unk_id:
                return Piece(text, token_id, "unknown", trained[index])
            return Piece(text, token_id, "control" if token_id in control else "text", trained[index])

        every = range(len(ids))
        spans = [every] if len(ids) <= 3 * _HALF else [every[:_HALF], every[-_HALF:]]
        runs = tuple(tuple(map(piece, span)) for span in spans)
        return Sample(row.file, row.number, len(ids), sum(trained) if labels else None, runs)
