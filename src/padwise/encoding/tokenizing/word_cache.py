"""Tokenize each distinct word once.

A byte-level pipeline splits text at control tokens and before a word's leading space, and encodes the pieces apart.
So a text's ids are those of its words, joined, and looking a word up is several times faster than running the pipeline
on it again. Every id still comes from the pipeline; one for which this cannot be shown to hold gets no cache.
"""

import random
import re
from array import array
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain
from threading import Lock
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from padwise.checkpoint.chat.matching import any_of
from padwise.checkpoint.vocabulary import steps_of
from padwise.encoding.annotated_text import Span
from padwise.encoding.tokenizing.tokens import Tokens, locate_in

_MAX_WORDS = 2**17
_MAX_WORD_LENGTH = 64
_CUT = "\0"
_CUT_AFTER_SPACE = re.compile(rf"{_CUT} (?<=\s{_CUT} )")  # the literal comes first, so that the search can skip to it
_LOCAL_STEPS = {"ByteLevel", "Split", "Digits", "Punctuation"}
# One of each kind that a pre-tokenizer's pattern may tell apart.
_PROBE_ALPHABET = [*"   aAsz019'.,/<_-\n\n\r\t\u00a0\u3000éЖ中\u0301🙂", "'s", "the", "1234"]


class WordCache:
    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend
        self._added = re.compile(f"({any_of(t.content for t in backend.get_added_tokens_decoder().values()).pattern})")
        self._ids: dict[str, bytes] = {}  # as uint32, since bytes join fastest
        self._lock = Lock()
        self._offsets_in_word = lru_cache(maxsize=4096)(self._offsets)

    @staticmethod
    def if_exact(backend: Tokenizer) -> "WordCache | None":
        """Return a cache if the backend's steps look no further than a word, by their kind and on a random text."""
        if not _has_local_steps(backend):
            return None
        cache, text = WordCache(backend), "".join(random.Random(0).choices(_PROBE_ALPHABET, k=6000))

        def pieces(part: str) -> list[str]:
            return [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(part)]

        by_word = _split_before_spaces(text)
        return cache if pieces(text) == list(chain.from_iterable(map(pieces, by_word))) else None

    def tokenize(self, texts: Sequence[str]) -> list[Tokens]:
        with self._lock:
            if len(self._ids) > _MAX_WORDS:
                self._ids.clear()
            # Each text's words are looked up as soon as they are made, while the processor still has them at hand.
            looked_up = [(words, list(map(self._ids.get, words))) for words in map(self._words, texts)]
            gaps = [(ids, i, words[i]) for words, ids in looked_up for i in _indexes_of_none(ids)]
            new = list({word for _, _, word in gaps})
            encodings = self._backend.encode_batch_fast(new, add_special_tokens=False)
            fresh = {word: array("I", encoding.ids).tobytes() for word, encoding in zip(new, encodings, strict=True)}
            # A long one, such as a paragraph of Chinese, will not come again.
            self._ids.update((word, ids) for word, ids in fresh.items() if len(word) <= _MAX_WORD_LENGTH)
        for ids, index, word in gaps:
            ids[index] = fresh[word]
        return [_WordTokens(self, text, *found) for text, found in zip(texts, looked_up, strict=True)]

    def _words(self, text: str) -> list[str]:
        if _CUT in text:
            return [text]
        return _split_before_spaces(_CUT.join(self._added.split(text)))

    def _offsets(self, text: str) -> list[Span]:
        return list(self._backend.encode(text, add_special_tokens=False).offsets)


class _WordTokens(Tokens):
    def __init__(self, cache: WordCache, text: str, words: list[str], ids: list[Any]) -> None:
        super().__init__(np.frombuffer(b"".join(ids), np.uint32), partial(cache._offsets, text))
        self._cache, self._text, self._words, self._word_ids = cache, text, words, ids
        self._cursor = (0, 0, 0)  # the last word located, with its first character and its first token

    def locate(self, offset: int) -> tuple[int, bool]:
        words = self._words
        passed, start, first = self._cursor if self._cursor[1] <= offset else (0, 0, 0)
        # There is about a word for each space, and joining is far quicker than adding lengths up.
        word = min(passed + self._text.count(" ", start, offset), len(words))
        start += len("".join(words[passed:word]))
        while start > offset:
            word -= 1
            start -= len(words[word])
        while word < len(words) and start + len(words[word]) <= offset:
            start += len(words[word])
            word += 1
        first += len(b"".join(self._word_ids[passed:word])) // 4
        self._cursor = (word, start, first)
        if start == offset:
            return first, False
        text = self._words[word]
        offsets = self._cache._offsets_in_word if len(text) <= _MAX_WORD_LENGTH else self._cache._offsets
        index, starts_before = locate_in(offsets(text), offset - start)
        return first + index, starts_before


def _indexes_of_none(items: list[Any]) -> Iterator[int]:
    index = -1
    for _ in range(items.count(None)):
        index = items.index(None, index + 1)
        yield index


def _split_before_spaces(text: str) -> list[str]:
    """Split at `_CUT`, and before each space that follows something other than whitespace."""
    return _CUT_AFTER_SPACE.sub(" ", text.replace(" ", f"{_CUT} ")).split(_CUT)


def _has_local_steps(backend: Tokenizer) -> bool:
    if backend.pre_tokenizer is None or getattr(backend.model, "dropout", None):
        return False
    normalizers = [] if backend.normalizer is None else steps_of(backend.normalizer)
    pre_tokenizers = steps_of(backend.pre_tokenizer)
    added = backend.get_added_tokens_decoder().values()
    return (
        all(step["type"] == "NFC" for step in normalizers)
        and all(step["type"] in _LOCAL_STEPS and not step.get("add_prefix_space") for step in pre_tokenizers)
        # Added tokens must be found here just as the pipeline finds them.
        and not any(t.lstrip or t.rstrip or t.single_word or " " in t.content for t in added)
        and not _may_overlap([t.content for t in added if t.normalized], [t.content for t in added if not t.normalized])
    )


def _may_overlap(later: list[str], earlier: list[str]) -> bool:
    """Tell whether normalised tokens can overlap the others. Only then does the pipeline's second pass matter."""
    if not later or not earlier:
        return False
    return not {text[0] for text in earlier}.isdisjoint("".join(text[1:] for text in later)) or any(
        text.startswith(tuple(earlier)) for text in later
    )
