"""The work of `padwise embed` and `padwise classify`."""

import base64
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from padwise.errors import RecordError
from padwise.jobs.inference import Entry, error_in
from padwise.records.reader import Row
from padwise.runtime.pooling.classifier import Classifier
from padwise.runtime.pooling.embedder import Embedder
from padwise.runtime.pooling.runner import TEXTS_AT_A_TIME, PooledOutput


@dataclass(frozen=True)
class Embedding:
    embedder: Embedder
    prompt: str | None
    prompt_name: str | None

    def entries(self, rows: Iterator[Row]) -> Iterator[Entry]:
        def as_text(output: PooledOutput) -> str:
            vector = np.full(self.embedder.dimension, np.nan) if output.vector is None else output.vector
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()

        return _entries(
            rows, lambda texts: self.embedder.run(texts, prompt=self.prompt, prompt_name=self.prompt_name), as_text
        )


@dataclass(frozen=True)
class Classifying:
    classifier: Classifier

    def entries(self, rows: Iterator[Row]) -> Iterator[Entry]:
        def as_line(output: PooledOutput) -> dict[str, Any]:
            found = self.classifier.read(output)
            return {"label": found.label, "scores": found.scores, "logits": found.logits}

        return _entries(rows, self.classifier.run, as_line)


def _entries(
    rows: Iterator[Row], run: Callable[[list[Any]], list[PooledOutput]], result: Callable[[PooledOutput], Any]
) -> Iterator[Entry]:
    while some := list(islice(rows, TEXTS_AT_A_TIME)):
        outputs = iter(run([row.record for row in some if not isinstance(row.record, RecordError)]))
        for row in some:
            output = PooledOutput(None, str(row.record)) if isinstance(row.record, RecordError) else next(outputs)
            yield {
                "result": result(output),
                "error": error_in(row, output.error),
                "tokens": [output.tokens, 0],
                "unk_tokens": [output.unk_tokens, 0],
                "is_cut": output.cut_tokens > 0,
            }
