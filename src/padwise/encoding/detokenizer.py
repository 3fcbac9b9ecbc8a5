"""Turn tokens into text as they come, holding back half a character and whatever may become a stop string."""

from collections.abc import Callable, Mapping, Sequence

_UNFINISHED = "\ufffd"
_MOST_CONTEXT = 8  # tokens, which is more than the bytes of a character
_SURROGATES = range(0xD800, 0xE000)  # which no decoded text has, so that they can stand for special tokens


class TextStream:
    """One request's text.

    Args:
        decode: Leaves special tokens out.
        stops: The text ends before the first of these.
        continued: The tokens that the text goes on from, if any. They decide whether it opens with a space.
        specials: The ids of the special tokens, by the text with which a stop string may spell them.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        stops: Sequence[str],
        continued: Sequence[int] = (),
        specials: Mapping[str, int] | None = None,
    ) -> None:
        self.text = ""  # all that was given out
        self.has_stopped = False
        self._decode, self._stops = decode, list(stops)
        self._marks: dict[int, str] = {}  # what stands for a special token in the text that is held
        spelled = [each for each in (specials or {}).items() if any(each[0] in stop for stop in stops)]
        for code, (text, token) in zip(_SURROGATES, spelled, strict=False):
            self._marks[token] = chr(code)
            stops = [stop.replace(text, chr(code)) for stop in stops]
        self._stops += stops if spelled else []
        self._held = ""
        # A token's text can depend on the one before it, so new tokens are decoded after the last that gave text.
        self._context = _last_characters(decode, continued)
        self._fresh: list[int] = []

    def push(self, token: int | None, *, is_last: bool = False) -> str:
        """Add a token, and return the text that is now certain. After the last token, that is all of it."""
        self._fresh += [] if token is None else [token]
        if len(self._fresh) > 2 * _MOST_CONTEXT:
            self._settle()
        new = self._decode(self._context + self._fresh)[len(self._decode(self._context)) :]
        pending = ""
        if token in self._marks:
            self._held += new + self._marks[token]
            self._context, self._fresh = self._fresh if new else self._context, []
        elif is_last or (new and not new.endswith(_UNFINISHED)):
            self._held += new
            self._context, self._fresh = self._fresh, []
        else:
            pending = new.rstrip(_UNFINISHED)  # one token can end a stop string and start a character

        whole = self._held + pending
        if found := [whole.index(stop) for stop in self._stops if stop in whole]:
            self.has_stopped, given = True, whole[: min(found)]
        else:
            given = self._held[: len(self._held) if is_last else self._start_of_possible_stop()]
        self._held = "" if self.has_stopped else self._held[len(given) :]
        for mark in self._marks.values():
            given = given.replace(mark, "")
        self.text += given
        return given

    def _settle(self) -> None:
        """Take the start of a long run of broken characters as final, or each token would decode it all again."""
        known, whole = len(self._decode(self._context)), self._decode(self._context + self._fresh)
        for cut in range(_MOST_CONTEXT, _MOST_CONTEXT + 4):
            start = self._decode(self._context + self._fresh[:cut])
            if start + self._decode(self._fresh[cut:]) == whole and len(start) > known:
                self._held, self._context, self._fresh = self._held + start[known:], [], self._fresh[cut:]
                return

    def _start_of_possible_stop(self) -> int:
        starts = range(len(self._held))
        return next((i for i in starts if any(stop.startswith(self._held[i:]) for stop in self._stops)), len(starts))


def _last_characters(decode: Callable[[list[int]], str], tokens: Sequence[int]) -> list[int]:
    """Return the fewest of the last tokens that give some whole characters."""
    for count in range(1, min(len(tokens), _MOST_CONTEXT) + 1):
        if (text := decode(list(tokens[-count:]))) and _UNFINISHED not in text:
            return list(tokens[-count:])
    return []
