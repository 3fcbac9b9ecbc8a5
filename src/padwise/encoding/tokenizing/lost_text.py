"""Find the characters that a tokenizer loses."""

import unicodedata
from collections.abc import Iterator
from enum import Enum

import numpy as np
from tokenizers import Tokenizer

from padwise.encoding.tokenizing.tokens import Tokens


class CharacterFate(Enum):
    KEPT = "kept"  # as a token, or as UNK
    REMOVED = "removed"  # on purpose, before the vocabulary is asked
    DROPPED = "dropped"  # the vocabulary lacks it, and gives no UNK either


class CharacterFates:
    """What a pipeline does with each character, worked out once for each."""

    def __init__(self, backend: Tokenizer) -> None:
        self._normalizer, self._pre_tokenizer, self._model = backend.normalizer, backend.pre_tokenizer, backend.model
        self._added = {token.content for token in backend.get_added_tokens_decoder().values()}
        self._known: dict[str, CharacterFate] = {}

    def __getitem__(self, character: str) -> CharacterFate:
        if character not in self._known:
            self._known[character] = self._work_out(character)
        return self._known[character]

    def _work_out(self, character: str) -> CharacterFate:
        if character in self._added:
            return CharacterFate.KEPT
        # Between digits: pipelines treat the edges of a text apart, and an accent would compose with a letter.
        symbols, around = self._symbols(f"0{character}0"), self._symbols("00")
        if len(symbols) <= len(around):
            is_accent = unicodedata.category(character) == "Mn" and "\u0300" <= character <= "\u036f"
            return CharacterFate.KEPT if character.isspace() or is_accent else CharacterFate.REMOVED
        return CharacterFate.DROPPED if any(map(self._vanishes, set(symbols) - set(around))) else CharacterFate.KEPT

    def _symbols(self, text: str) -> str:
        """Return what reaches the vocabulary: for a byte-level pipeline, one symbol a byte."""
        if self._normalizer is not None:
            text = self._normalizer.normalize_str(text)
        if self._pre_tokenizer is not None:
            text = "".join(piece for piece, _ in self._pre_tokenizer.pre_tokenize_str(text))
        return text

    def _vanishes(self, symbol: str) -> bool:
        try:
            return not self._model.tokenize(symbol)
        except Exception:  # a vocabulary that lacks its own UNK raises, which loses nothing silently
            return False


def unknown_runs(text: str, tokens: Tokens, unk_id: int | None, unk_text: str) -> Iterator[tuple[int, str]]:
    """Return the stretches of `text` that became UNK, without their spaces, each with its offset."""
    done = 0
    for index in np.flatnonzero(tokens.array == unk_id):
        start, end = tokens.span_of(int(index))
        run = "".join(text[max(start, done) : end].split())  # one character can become several UNKs
        done = max(done, end)
        if run and run != unk_text:
            yield start, run
