"""The part of a sequence's text that survives when it is decoded, trimmed, rendered and tokenized again."""

import codecs
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from tokenizers import Tokenizer

from padwise.encoding.spelling import token_bytes

_REPLACEMENT = "\ufffd"


class Letters(NamedTuple):
    text: str
    tokens: list[range]  # for each letter, the indexes of the tokens that spell it


class Speller:
    """Spells ids without white space and special tokens. A run of broken bytes is one replacement character."""

    def __init__(self, backend: Tokenizer | None, special: frozenset[int]) -> None:
        def bytes_of(token_id: int) -> bytes:
            is_text = 0 <= token_id < 2**32 and token_id not in special
            return token_bytes(backend, token_id) if backend is not None and is_text else b""

        self._bytes_of = cache(bytes_of)

    def is_blank(self, token_id: int) -> bool:
        return not self._bytes_of(token_id).strip()

    def letters(self, ids: Iterable[int]) -> Letters:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        letters: list[str] = []
        tokens: list[range] = []

        def add(text: str, first: int, last: int) -> None:
            for at, letter in enumerate(text):
                if letter == _REPLACEMENT and letters[-1:] == [letter]:
                    tokens[-1] = range(tokens[-1].start, last + 1)
                elif not letter.isspace():
                    letters.append(letter)
                    tokens.append(range(last if at else first, last + 1))

        first = last = 0  # the token at which an unfinished character began, and the latest token that has bytes
        for index, token_id in enumerate(ids):
            if piece := self._bytes_of(token_id):
                if not 0x80 <= piece[0] < 0xC0:  # It continues no character, so an unfinished one stays broken.
                    add(decoder.decode(b"", final=True), first, last)
                first, last = first if decoder.getstate()[0] else index, index
                if text := decoder.decode(piece):
                    add(text, first, last)
                    first = index
        add(decoder.decode(b"", final=True), first, last)
        return Letters("".join(letters), tokens)
