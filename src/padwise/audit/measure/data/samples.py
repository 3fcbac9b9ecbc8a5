"""A few rows of the data, token by token, for a report to draw."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from padwise.batch_keys import IGNORE_INDEX
from padwise.encoding.record_encoder import Plan, RecordEncoder
from padwise.encoding.spelling import token_bytes
from padwise.encoding.tokenizing.tokens import MANY_TOKENS, Tokens
from padwise.records.reader import Row

MOST_SAMPLES = 4
_HALF = 200  # tokens, from each end of a long row


@dataclass(frozen=True)
class DrawnToken:
    text: str
    id: int
    kind: Literal["text", "control", "unknown", "image"]
    is_trained: bool
    part: str | None = None  # "reasoning" or "call"


@dataclass(frozen=True)
class Sample:
    file: str
    row: int
    length: int
    trained: int | None  # None if the row has no labels for its own tokens, or is too long to count them
    runs: tuple[tuple[DrawnToken, ...], ...]  # two, if its middle is left out
    which: str = ""  # of the row's examples, such as "chosen"

    @staticmethod
    def of(row: Row, which: str, plan: Plan, tokens: Sequence[Tokens], encoder: RecordEncoder) -> "Sample":
        example, parts = encoder.assemble(plan, tokens, MANY_TOKENS), encoder.parts(plan, tokens)
        ids, pipeline, control = example.input_ids, encoder.pipeline, set(encoder.control.ids.values())
        labels = None if encoder.spec.architecture.kind == "encoder-decoder" else example.labels
        decoder = codecs.getincrementaldecoder("utf-8")("replace")

        images = encoder.named_images(plan, tokens)
        pictures, hidden = (
            {place.start: name for place, name in images},
            {at for place, _ in images for at in place[1:]},
        )

        def drawn(index: int) -> DrawnToken:
            if index in pictures:
                return DrawnToken(pictures[index], ids[index], "image", False)
            # A character of several tokens is drawn in its last.
            text = decoder.decode(token_bytes(pipeline.backend, token_id := ids[index])) or "·"
            is_trained = bool(labels and index and labels[index] != IGNORE_INDEX)
            if token_id == pipeline.unk_id:
                return DrawnToken(text, token_id, "unknown", is_trained)
            return DrawnToken(
                text, token_id, "control" if token_id in control else "text", is_trained, parts.get(index)
            )

        every = [at for at in range(len(ids)) if at not in hidden] if hidden else range(len(ids))
        spans = (
            [every]
            if len(every) <= 3 * _HALF
            else [every[:_HALF], every[len(every) if example.truncated else -_HALF :]]
        )
        runs = tuple(tuple(map(drawn, span)) for span in spans)
        trained = len(labels) - labels.count(IGNORE_INDEX) - (labels[0] != IGNORE_INDEX) if labels else None
        return Sample(
            row.file, row.number, len(ids) + example.truncated, None if example.truncated else trained, runs, which
        )
