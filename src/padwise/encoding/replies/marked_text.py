"""Decode ids into a text that tells a control token from its spelling, by a mark before each token."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

from tokenizers import Tokenizer

from padwise.checkpoint.chat.matching import any_of
from padwise.encoding.detokenizer import TextStream
from padwise.encoding.replies.literals import TOKEN_MARK

_STAND_INS = range(0xDC00, 0xE000)  # halves of surrogate pairs, which no decoded text has


class MarkingDecoder:
    """`control` has the text of each control token, and `specials` the id of each special one."""

    def __init__(self, backend: Tokenizer, control: Mapping[int, str], specials: Mapping[str, int]) -> None:
        self._backend, self.control, self.specials = backend, control, specials
        self._spelling = any_of(control.values())
        self.marked_special = any_of(TOKEN_MARK + text for text in specials)

    def decode(self, ids: list[int]) -> str:
        text, marks = self._text(ids), []
        for index, token in ((index, self.control[each]) for index, each in enumerate(ids) if each in self.control):
            marks.append(self._text(ids[: index + 1]).rfind(token))
        edges = [0, *(mark for mark in marks if mark >= 0), len(text)]
        return TOKEN_MARK.join(text[start:end] for start, end in pairwise(edges))

    def marked(self, text: str) -> str:
        """Take each spelling in a text for the token."""
        return self._spelling.sub(lambda token: TOKEN_MARK + token[0], text)

    def _text(self, ids: list[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=False)
        return text


class EngineText(TextStream):
    """A marked text that ends where an engine's own text does, before a stop string.

    That text has no special tokens, so no stop string is found within one. Each is therefore one character here, until
    it is given out.
    """

    def __init__(
        self, decoder: MarkingDecoder, skipped: Collection[int], stops: Sequence[str], continued: Sequence[int]
    ) -> None:
        self._decoder, self._skipped, self._has_stops = decoder, skipped, bool(stops)
        self._stand_ins: dict[str, str] = {}
        unseen = {text: token for text, token in decoder.specials.items() if token in skipped} if stops else {}
        as_tokens = [self._folded(decoder.marked(stop)) for stop in stops]
        super().__init__(self._decode_kept, [*stops, *as_tokens], continued, unseen)

    def push(self, token: int | None, *, is_last: bool = False) -> str:
        text = super().push(token, is_last=is_last)
        return (
            text.translate({ord(each): token for token, each in self._stand_ins.items()}) if self._has_stops else text
        )

    def _decode_kept(self, ids: list[int]) -> str:
        text = self._decoder.decode([each for each in ids if each not in self._skipped])
        return self._folded(text) if self._has_stops else text

    def _folded(self, text: str) -> str:
        def stand_in(token: str) -> str:
            if token not in self._stand_ins and len(self._stand_ins) < len(_STAND_INS):
                self._stand_ins[token] = chr(_STAND_INS[len(self._stand_ins)])
            return self._stand_ins.get(token, "")

        return self._decoder.marked_special.sub(lambda token: stand_in(token[0]), text)
