"""Group a token classifier's labels into entities, as transformers' pipeline does."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from padwise.encoding.annotated_text import Span
from padwise.runtime.pooling.activations import Floats, softmax

AGGREGATIONS = ("none", "simple", "first", "max", "average")
_OUTSIDE = "O"


@dataclass(frozen=True)
class Entity:
    """A piece of a text that a token classifier marked.

    Attributes:
        label: Its kind, such as "PER". With the aggregation "none", a token's own label, such as "B-PER".
        text: Its characters, as they stand in the text.
        score: The mean probability of its tokens' or its words' labels.
        start: The index of its first character in the text.
        end: The index after its last character.
    """

    label: str
    text: str
    score: float
    start: int
    end: int


class _ScoredSpan(NamedTuple):
    """A token or a word."""

    start: int
    end: int
    scores: Floats


class EntityFinder:
    def __init__(self, backend: Tokenizer, unk_id: int | None, labels: Sequence[str], aggregation: str) -> None:
        self._backend, self._unk_id, self._labels, self._aggregation = backend, unk_id, labels, aggregation
        self._marks_subwords = bool(getattr(backend.model, "continuing_subword_prefix", None))
        processor = json.loads(backend.post_processor.__getstate__()) if backend.post_processor else {}
        self._trimmers = [each for each in processor.get("processors", [processor]) if each.get("trim_offsets")]

    def spans(self, ids: Sequence[int], offsets: Iterable[Span]) -> list[Span]:
        """Return the tokenizer's own offsets, given ones that cover the spaces in each token."""
        spans = list(offsets)
        for trimmer in self._trimmers:
            spans = [self._trimmed(token_id, span, trimmer) for token_id, span in zip(ids, spans, strict=True)]
        return spans

    def find(self, text: str, ids: Sequence[int], spans: Sequence[Span], logits: Floats) -> list[Entity]:
        """Find a text's entities. `ids`, `spans` and `logits` have an item for each token that the model saw."""
        pieces = [_ScoredSpan(*span, scores) for span, scores in zip(spans, softmax(logits), strict=True)]
        if self._aggregation not in ("none", "simple"):
            pieces = list(map(self._word, self._words(text, ids, pieces)))
        if self._aggregation == "none":
            groups = [(self._label(piece), [piece]) for piece in pieces]
        else:
            groups = [(self._label(run[0]).split("-", 1)[-1], run) for run in self._runs(pieces)]
        return [_entity(text, label, run) for label, run in groups if label != _OUTSIDE]

    def _trimmed(self, token_id: int, span: Span, trimmer: dict[str, Any]) -> Span:
        token, (start, end) = self._backend.id_to_token(token_id).replace("Ġ", " "), span
        leading, trailing = len(token) - len(token.lstrip()), len(token) - len(token.rstrip())
        if start == 0 and leading == 1 and trimmer.get("add_prefix_space"):  # that space is not in the text
            leading = 0
        start = min(start + leading, end)
        return start, max(end - trailing, start) if end >= trailing else end

    def _label(self, piece: _ScoredSpan) -> str:
        return self._labels[int(piece.scores.argmax())]

    def _words(self, text: str, ids: Sequence[int], tokens: Sequence[_ScoredSpan]) -> list[list[_ScoredSpan]]:
        words: list[list[_ScoredSpan]] = []
        for token_id, token in zip(ids, tokens, strict=True):
            if self._marks_subwords:
                goes_on = len(self._backend.id_to_token(token_id)) != token.end - token.start
            else:
                goes_on = token.start > 0 and " " not in text[token.start - 1 : token.start + 1]
            if words and goes_on and token_id != self._unk_id:
                words[-1].append(token)
            else:
                words.append([token])
        return words

    def _word(self, tokens: Sequence[_ScoredSpan]) -> _ScoredSpan:
        scores = tokens[0].scores
        if self._aggregation == "max":
            scores = max((each.scores for each in tokens), key=np.max)
        elif self._aggregation == "average":
            scores = np.mean([each.scores for each in tokens], axis=0)
        return _ScoredSpan(tokens[0].start, tokens[-1].end, scores)

    def _runs(self, pieces: Sequence[_ScoredSpan]) -> Iterator[list[_ScoredSpan]]:
        """Yield the runs of one kind, each of which goes on until a label begins another."""
        run: list[_ScoredSpan] = []
        for piece in pieces:
            label = self._label(piece)
            if run and (label.startswith("B-") or _kind(label) != _kind(self._label(run[-1]))):
                yield run
                run = []
            run.append(piece)
        if run:
            yield run


def without_overlaps(entities: Iterable[Entity]) -> list[Entity]:
    """Keep the longer of two entities that overlap across windows, or the likelier if they are equally long."""
    kept: list[Entity] = []
    for entity in sorted(entities, key=lambda each: each.start):
        if kept and entity.start < kept[-1].end:
            kept[-1] = max(kept[-1], entity, key=lambda each: (each.end - each.start, each.score))
        else:
            kept.append(entity)
    return kept


def _kind(label: str) -> str:
    return label[2:] if label.startswith(("B-", "I-")) else label


def _entity(text: str, label: str, run: Sequence[_ScoredSpan]) -> Entity:
    start, end = run[0].start, run[-1].end
    return Entity(label, text[start:end], float(np.mean([each.scores.max() for each in run])), start, end)
