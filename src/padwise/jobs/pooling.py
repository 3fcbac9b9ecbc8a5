"""The work of `padwise embed` and `padwise classify`."""

import base64
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from padwise.errors import RecordError
from padwise.jobs.entry import Entry, error_in, facts_of
from padwise.records.reader import Row
from padwise.records.source import in_lists, size_of_row
from padwise.runtime.pooling.classifier import Classifier
from padwise.runtime.pooling.embedder import Embedder
from padwise.runtime.pooling.runner import TEXTS_AT_A_TIME, PooledOutput

_USUAL_SIZE = 2**13  # characters; of longer rows, fewer are held at a time


@dataclass(frozen=True)
class Embedding:
    embedder: Embedder
    prompt: str | None
    prompt_name: str | None
    task: str | None

    def entries(self, rows: Iterator[Row]) -> Iterator[Entry]:
        def as_text(output: PooledOutput) -> str:
            vector = np.full(self.embedder.dimension, np.nan) if output.vector is None else output.vector
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()

        run = partial(self.embedder.run, prompt=self.prompt, prompt_name=self.prompt_name, task=self.task)
        return _entries(rows, run, as_text)


@dataclass(frozen=True)
class Classifying:
    classifier: Classifier
    prompt: str | None
    prompt_name: str | None

    def entries(self, rows: Iterator[Row]) -> Iterator[Entry]:
        def as_line(output: PooledOutput) -> dict[str, Any]:
            found = self.classifier.read(output)
            if found.entities is not None:
                return {"entities": list(map(asdict, found.entities))}
            return {"label": found.label, "scores": found.scores, "logits": found.logits}

        return _entries(rows, partial(self.classifier.run, prompt=self.prompt, prompt_name=self.prompt_name), as_line)


def _entries(
    rows: Iterator[Row], run: Callable[[list[Any]], list[PooledOutput]], result: Callable[[PooledOutput], Any]
) -> Iterator[Entry]:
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
