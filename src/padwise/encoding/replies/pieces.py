"""Part a template's text into pieces, so that two texts can be compared without cutting through a marker."""

import re
from collections.abc import Collection

from padwise.checkpoint.chat.matching import any_of, shared_length

# A tag may have attributes, and may still be open where a key follows it, as in <parameter=.
TAG = r"<[^<>\n]{1,80}>|\[/?[A-Z][A-Z_0-9]+\]"
_OPEN_TAG = r"<[^<>\n]*\Z"


class Pieces:
    """A piece is a control token, a tag, a word, or any other single character."""

    def __init__(self, control_tokens: Collection[str]) -> None:
        self.control = any_of(control_tokens)
        self.marker = re.compile(f"{self.control.pattern}|{TAG}")
        self._piece = re.compile(rf"{self.marker.pattern}|{_OPEN_TAG}|\w+|.", re.DOTALL)

    def split(self, text: str) -> list[str]:
        return self._piece.findall(text)

    def common_start(self, *texts: str) -> str:
        split = list(map(self.split, texts))
        return "".join(split[0][: shared_length(*split)])

    def common_end(self, *texts: str) -> str:
        backwards = [self.split(text)[::-1] for text in texts]
        return "".join(backwards[0][: shared_length(*backwards)][::-1])

    def from_last_marker(self, text: str) -> str:
        """Return the text from the start of its last marker, or all of it if it has none."""
        return text[max((found.start() for found in self.marker.finditer(text)), default=0) :]

    def through_first_marker(self, text: str) -> str:
        """Return the text up to the end of its first marker, or all of it if it has none."""
        return text[: found.end()] if (found := self.marker.search(text)) else text.rstrip()


def leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]
