"""Read a sequence's ids as a grammar's atoms, with text between them."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from padwise.checkpoint.chat.matching import any_of
from padwise.encoding.chat.grammar.graph import START, Atom, Grammar
from padwise.encoding.spelling import token_bytes

SPACES = " \t\n\r\f\v"
_FIRST_CONTROL = 0x100
_CONTROL = "[^\0-\xff]"


class Symbol(NamedTuple):
    atom: Atom | None  # None for text
    start: int
    end: int


@dataclass(frozen=True)
class Spelled:
    """A sequence as one string, with a character for each byte of text and one for each control token."""

    pieces: list[str]
    text: str

    @cached_property
    def ends(self) -> NDArray[np.int64]:
        return np.fromiter(map(len, self.pieces), np.int64, len(self.pieces)).cumsum()

    def token_at(self, offset: int) -> int:
        """Return the index of the token that holds this character; past the end, the number of tokens."""
        return int(self.ends.searchsorted(offset, "right"))

    def start_of(self, index: int) -> int:
        return int(self.ends[index - 1]) if index else 0


def as_bytes(text: str) -> str:
    return text.encode().decode("latin-1")


class _Pieces(dict[int, str]):
    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend

    def __missing__(self, token_id: int) -> str:
        is_id = 0 <= token_id < 2**32
        self[token_id] = (token_bytes(self._backend, token_id).decode("latin-1") if is_id else "") or "\0"
        return self[token_id]


class Lexer:
    def __init__(self, backend: Tokenizer, grammar: Grammar) -> None:
        ids = list(grammar.control)
        self._pieces = _Pieces(backend)
        self._pieces.update({token_id: chr(_FIRST_CONTROL + index) for index, token_id in enumerate(ids)})
        words = {
            as_bytes(atom): atom for segment in grammar.segments for atom in segment.atoms if isinstance(atom, str)
        }
        self._atoms: dict[str, Atom] = {self._pieces[token_id]: token_id for token_id in ids} | words
        # A word is looked for after another atom. Only one that can end a content is looked for within text.
        enders = {segment.atoms[0] for segment in grammar.segments if segment.atoms and segment.source != START}
        anywhere = any_of(spelling for spelling, word in words.items() if word in enders)
        self._next = re.compile(f"[{SPACES}]*({_CONTROL}|{any_of(words).pattern})")
        self._later = re.compile(f"({_CONTROL}|{anywhere.pattern})")

    def spell(self, ids: NDArray[np.int64]) -> Spelled:
        pieces = list(map(self._pieces.__getitem__, ids.tolist()))
        return Spelled(pieces, "".join(pieces))

    def symbols(self, spelled: Spelled) -> list[Symbol]:
        text, at, symbols = spelled.text, 0, []
        while True:
            match = self._next.match(text, at) or self._later.search(text, at)
            stretch = text[at : match.start(1) if match else len(text)]
            if content := stretch.strip(SPACES):
                start = at + len(stretch) - len(stretch.lstrip(SPACES))
                symbols.append(Symbol(None, start, start + len(content)))
            if not match:
                return symbols
            symbols.append(Symbol(self._atoms[match[1]], *match.span(1)))
            at = match.end()
