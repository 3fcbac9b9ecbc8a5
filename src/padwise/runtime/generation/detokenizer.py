"""Turn tokens into text as they come, holding back half a character and whatever may become a stop string."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\ufffd"


class TextStream:
    def __init__(self, decode: Callable[[list[int]], str], stops: Sequence[str]) -> None:
        self.text = ""  # all that was given out
        self.has_stopped = False
        self._decode, self._stops = decode, stops
        self._held = ""
        # A token's text can depend on the one before it, so new tokens are decoded after the last that gave text.
        self._context: list[int] = []
        self._fresh: list[int] = []

    def push(self, token: int | None, *, is_last: bool = False) -> str:
        """The text that is now certain. After the last token, that is all of it."""
        self._fresh += [] if token is None else [token]
        new = self._decode(self._context + self._fresh)[len(self._decode(self._context)) :]
        pending = ""
        if is_last or (new and not new.endswith(_UNFINISHED)):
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
        self.text += given
        return given

    def _start_of_possible_stop(self) -> int:
        starts = range(len(self._held))
        return next((i for i in starts if any(stop.startswith(self._held[i:]) for stop in self._stops)), len(starts))
