"""Tokenize texts, so that control ids come from the template and never from content.

Clean text goes through the model's own pipeline, and so gets transformers' ids. Text that spells a control token, as
it stands or once normalised, goes through a copy in which the control tokens have secret names.
"""

import json
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from padwise.checkpoint.copying import fresh_backend
from padwise.encoding.annotated_text import SECRET, AnnotatedText, Span
from padwise.encoding.control import ControlTokens
from padwise.encoding.tokenizing.lost_text import CharacterFates
from padwise.encoding.tokenizing.tokens import Segment, SegmentedTokens, Tokens
from padwise.encoding.tokenizing.windows import LONG_TEXT, segments_of
from padwise.encoding.tokenizing.word_cache import WordCache

_WORTH_A_CACHE = 2**13  # characters at once; for fewer, setting it up costs more than it saves


def bare_copy(backend: Tokenizer) -> Tokenizer:
    """Return a pipeline that only tokenizes: no frame, padding or truncation, and offsets that cover spaces."""
    bare = fresh_backend(backend)
    bare.post_processor = None
    return bare


def unknown_id(backend: Tokenizer) -> int | None:
    """Return the id that the vocabulary gives to what it lacks. A byte-level model has none, despite its UNK role."""
    model = backend.model
    if hasattr(model, "unk_token"):
        return None if model.unk_token is None else model.token_to_id(model.unk_token)
    unk_id: int | None = json.loads(model.__getstate__())["unk_id"]
    return unk_id


class Pipeline:
    def __init__(self, backend: Tokenizer, control: ControlTokens) -> None:
        self.backend = bare_copy(backend)
        self.unk_id = unknown_id(backend)
        self._control = control
        # The last entry stands for all higher ids.
        self._is_control = np.zeros(max(control.ids.values(), default=0) + 2, bool)
        self._is_control[list(control.ids.values())] = True

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key not in ("_renamed", "_word_cache", "fates")}

    def tokenize(self, texts: Sequence[AnnotatedText]) -> list[Tokens]:
        strings = [annotated.text if len(annotated.text) <= LONG_TEXT else "" for annotated in texts]
        if sum(map(len, strings)) >= _WORTH_A_CACHE and self._word_cache:
            results = self._word_cache.tokenize(strings)
        else:
            encodings = self.backend.encode_batch(strings, add_special_tokens=False)
            results = [Tokens(encoding.ids, partial(getattr, encoding, "offsets")) for encoding in encodings]
        for index, annotated in enumerate(texts):
            spelled = tuple([annotated.text[start:end] for start, end in annotated.spelled])
            if len(annotated.text) > LONG_TEXT and not spelled:
                results[index] = SegmentedTokens(segments_of(self.backend, annotated.text))
            if forged := spelled or self._forged(annotated, results[index]):
                results[index] = self._tokenize_guarded(annotated, forged)
        return results

    def _forged(self, annotated: AnnotatedText, tokens: Tokens) -> tuple[str, ...]:
        """Return the control tokens that nobody wrote: the normaliser made them, or two texts did together."""
        found = tokens.array[self._is_control.take(tokens.array, mode="clip")].tolist()
        if not found:
            return ()
        written = self._control.ids_written_in(annotated)
        if found == written:
            return ()
        forged = {i: self.backend.id_to_token(i) for i in set(found) if found.count(i) > written.count(i)}
        # UNK is right for unknown characters, and wrong for its own name.
        if self.unk_id is not None and self.unk_id in forged:
            normalizer = self.backend.normalizer
            parts = (annotated.text[at : at + LONG_TEXT] for at in range(0, len(annotated.text), LONG_TEXT))
            normalized = "".join(map(normalizer.normalize_str, parts)) if normalizer else annotated.text
            if normalized.count(forged[self.unk_id]) <= written.count(self.unk_id):
                del forged[self.unk_id]
        return tuple(sorted(forged.values()))

    def _tokenize_guarded(self, annotated: AnnotatedText, kept_as_text: tuple[str, ...]) -> Tokens:
        # In a chat, transformers' `sanitize_control_tokens` encodes each spelling apart from its neighbours, after a
        # newline that takes any space that a text's start would get. Doing the same gives the same ids.
        newline = self._renamed.encode("\n").ids
        edges = [edge for span in annotated.spelled for edge in span] if annotated.is_chat and newline else []
        written = self._control.written_in(annotated)[::-1]
        segments: list[Segment] = []
        for start, end in pairwise(dict.fromkeys([0, *edges, len(annotated.text)])):
            piece, marks, origins = "", [0], [start]  # offset marks[i] of the piece is offset origins[i] of the text
            while written and written[-1].start() < end:
                token = written.pop()
                piece += annotated.text[origins[-1] : token.start()] + _secret_name(self._control.ids[token[0]])
                marks.append(len(piece))
                origins.append(token.end())
            piece += annotated.text[origins[-1] : end]

            found = segments_of(self._renamed, "\n" + piece) if start else []
            lead, skip = 1, len(newline)
            if not found or found[0].ids[:skip].tolist() != newline:
                found, lead, skip = segments_of(self._renamed, piece), 0, 0
            back = partial(_back, lead=lead, marks=marks, origins=origins)
            segments += [_moved(segment, 0 if index else skip, back) for index, segment in enumerate(found)]
        return SegmentedTokens(segments, kept_as_text)

    @cached_property
    def fates(self) -> CharacterFates:
        return CharacterFates(self.backend)

    @cached_property
    def _word_cache(self) -> WordCache | None:
        return WordCache.if_exact(self.backend)

    @cached_property
    def _renamed(self) -> Tokenizer:
        names = {text: _secret_name(token_id) for text, token_id in self._control.ids.items()}
        description = json.loads(self.backend.to_str())
        for token in description["added_tokens"]:
            if token["content"] in names:
                token.update(content=names[token["content"]], normalized=False, single_word=False)
        _rename_in_vocabulary(description["model"], names)
        return Tokenizer.from_str(json.dumps(description))


def _secret_name(token_id: int) -> str:
    return f"<{SECRET}2{token_id}>"


def _moved(segment: Segment, skip: int, back: Callable[[int], int]) -> Segment:
    """Drop a segment's first tokens, and move its offsets to the text that the piece was made from."""

    def offsets() -> list[Span]:
        return [(back(start), back(end)) for start, end in segment.offsets()[skip:]]

    return Segment(segment.ids[skip:], back(segment.end), offsets)


def _back(offset: int, lead: int, marks: list[int], origins: list[int]) -> int:
    offset -= lead
    index = max(bisect_right(marks, offset) - 1, 0)
    return origins[index] + max(offset - marks[index], 0)


def _rename_in_vocabulary(model: dict[str, Any], names: Mapping[str, str]) -> None:
    """Rename control tokens in the vocabulary too, since Unigram and some BPE can reach them from plain text."""
    if isinstance(model["vocab"], list):
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
        return
    model["vocab"] = {names.get(piece, piece): token_id for piece, token_id in model["vocab"].items()}
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        prefix = model.get("continuing_subword_prefix") or ""
        model["merges"] = [
            (left, right)
            for left, right in model["merges"]
            if not (left in names or right in names or left + right.removeprefix(prefix) in names)
        ]
