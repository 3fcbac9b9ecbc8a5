"""The work of `padwise embed` and `padwise classify`."""

import base64
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from padwise.errors import RecordError
from padwise.jobs.entry import JournalEntry, error_in, facts_of
from padwise.records.reader import Row
from padwise.records.source import in_lists, size_of_row
from padwise.runtime.pooling.classifier import Classifier
from padwise.runtime.pooling.embedder import Embedder
from padwise.runtime.pooling.runner import TEXTS_AT_A_TIME, PooledOutput

_USUAL_SIZE = 2**13  # characters; of longer rows, fewer are held at a time


def embed_rows(embedder: Embedder, rows: Iterator[Row], **prompting: Any) -> Iterator[JournalEntry]:
    def as_text(output: PooledOutput) -> str:
        vector = np.full(embedder.dimension, np.nan) if output.vector is None else output.vector
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()

    return _entries(rows, partial(embedder.run, **prompting), as_text)


def classify_rows(classifier: Classifier, rows: Iterator[Row], **prompting: Any) -> Iterator[JournalEntry]:
    def as_line(output: PooledOutput) -> dict[str, Any]:
        found = classifier.read(output)
        if found.entities is not None:
            return {"entities": list(map(asdict, found.entities))}
        return {"label": found.label, "scores": found.scores, "logits": found.logits}

    return _entries(rows, partial(classifier.run, **prompting), as_line)


def _entries(
    rows: Iterator[Row], run: Callable[[list[Any]], list[PooledOutput]], result: Callable[[PooledOutput], Any]
) -> Iterator[JournalEntry]:
    for some in in_lists(rows, lambda row: max(size_of_row(row), _USUAL_SIZE), TEXTS_AT_A_TIME * _USUAL_SIZE):
        outputs = iter(run([row.record for row in some if not isinstance(row.record, RecordError)]))
        for row in some:
            output = PooledOutput(None, str(row.record)) if isinstance(row.record, RecordError) else next(outputs)
            yield {
                **facts_of(row, answers_are_chats=False),
                "result": result(output),
                "error": error_in(row, output.error),
                "tokens": [output.tokens, 0],
                "unk_tokens": [output.unk_tokens, 0],
                "is_cut": output.cut_tokens > 0,
            }
