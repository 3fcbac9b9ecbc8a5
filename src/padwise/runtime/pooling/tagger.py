"""Run a token classifier over texts, in one window or in several, and give each text's entities."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from padwise.encoding.tokenizing.tokens import Tokens
from padwise.errors import PadwiseError, RecordError, require_list
from padwise.records.record import Text, Tokenized
from padwise.runtime.pooling.entities import EntityFinder, without_overlaps
from padwise.runtime.pooling.input_encoder import InputEncoder, as_record
from padwise.runtime.pooling.runner import TEXTS_AT_A_TIME, PooledOutput, Runner


class _Windowed(NamedTuple):
    text: str
    tokens: Tokens
    windows: list[range]  # of its tokens


@dataclass(frozen=True)
class Tagger:
    runner: Runner
    encoder: InputEncoder
    finder: EntityFinder
    stride: int | None  # how many tokens a window shares with the one before. None cuts a text to one window

    def __post_init__(self) -> None:
        if self._room is not None and self._room <= (self.stride or 0):
            raise PadwiseError(
                f"A max_length of {self.encoder.max_length} leaves a window no room for new tokens. "
                "Raise it, or lower stride."
            )

    @property
    def _room(self) -> int | None:
        return self.encoder.max_length and self.encoder.max_length - len(self.encoder.frame.tokens)

    def run(self, texts: Iterable[Any]) -> list[PooledOutput]:
        require_list(texts, "text")
        outputs: list[PooledOutput] = []
        texts = iter(texts)
        while some := list(map(self._windowed, islice(texts, TEXTS_AT_A_TIME))):
            rows = (row for each in some if not isinstance(each, str) for row in self._rows(each))
            results = iter(self.runner.run(rows, self.encoder))
            outputs += [
                PooledOutput(None, each) if isinstance(each, str) else self._output(each, results) for each in some
            ]
        return outputs

    def _windowed(self, given: Any) -> _Windowed | str:
        """Split a text into windows, or return the reason why it cannot be run."""
        try:
            record = as_record(given)
            if not isinstance(record, Text) or record.pair is not None:
                raise RecordError("it is not one text, in which entities could have spans. Name one with --text-field")
            (tokens,) = self.encoder.tokenize([self.encoder.plan(record)])[0]
        except RecordError as error:
            return str(error)
        everything = range(len(tokens.array))
        room = self._room or len(everything) + (self.stride or 0) + 1
        starts = [0] if self.stride is None else range(0, max(len(everything) - self.stride, 1), room - self.stride)
        step = -1 if self.encoder.cuts_left else 1
        windows = [everything[::step][start : start + room][::step] for start in starts]
        return _Windowed(record.text, tokens, windows if everything else [])

    def _rows(self, text: _Windowed) -> Iterator[Tokenized]:
        for window in text.windows:
            ids, type_ids = self.encoder.frame.around([text.tokens.array[window].tolist()])
            yield Tokenized(ids, None, type_ids if self.encoder.takes_type_ids else None)

    def _output(self, text: _Windowed, results: Iterator[PooledOutput]) -> PooledOutput:
        if not text.windows:
            return PooledOutput(np.zeros((0, self.runner.shape[-1]), np.float32), entities=[])
        own, first = list(islice(results, len(text.windows))), len(self.encoder.frame.prefix)
        entities, all_logits = [], []
        for window, result in zip(text.windows, own, strict=True):
            if result.vector is None:
                return result
            ids, logits = text.tokens.array[window].tolist(), result.vector[first : first + len(window)]
            entities += self.finder.find(
                text.text, ids, self.finder.spans(ids, map(text.tokens.span_of, window)), logits
            )
            all_logits.append(result.vector)
        return PooledOutput(
            np.concatenate(all_logits),
            tokens=sum(each.tokens for each in own),
            unk_tokens=sum(each.unk_tokens for each in own),
            cut_tokens=len(text.tokens.array) - len(text.windows[0]) if self.stride is None else 0,
            entities=without_overlaps(entities) if len(own) > 1 else entities,
        )
