"""Carry content that spells a control token through a template, and mark it as text in the result."""

import re
from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from padwise.encoding.annotated_text import SECRET, AnnotatedText, Span
from padwise.encoding.control import ControlTokens, Spellings

_PLACEHOLDER = re.compile(f"{SECRET}0([0-9]{{8}})")


class ControlTokenEscaper:
    """Swaps the control text in one chat for placeholders before it is rendered, and back afterwards."""

    def __init__(self, control: ControlTokens) -> None:
        self._control = control
        self._escaped: list[tuple[str, bool]] = []  # the text, and whether it is a whole token
        self.content: list[str] = []

    def escape_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        trusted = message["role"] in ("assistant", "system", "developer")
        barred = self._control.barred_everywhere if trusted else self._control.barred_from_users
        return {key: value if key == "role" else self._escape(value, barred) for key, value in message.items()}

    def escape(self, value: Any) -> Any:
        """For tool schemas and template variables, which come from the developer, as a system prompt does."""
        return self._escape(value, self._control.barred_everywhere)

    def restore(self, text: str, trained: list[Span] | None, left_out: tuple[str, ...]) -> AnnotatedText:
        """The rendered chat with its own text back in place, and `trained` moved to match."""
        spelled: list[Span] = []
        fragments: list[Span] = []
        if self._escaped:
            found = [(match, *self._escaped[int(match[1])]) for match in _PLACEHOLDER.finditer(text)]
            shifts = [0, *accumulate(len(original) - len(match[0]) for match, original, _ in found)]
            for (match, original, is_token), shift in zip(found, shifts, strict=False):
                (spelled if is_token else fragments).append(
                    (match.start() + shift, match.start() + shift + len(original))
                )
            ends = [match.end() for match, _, _ in found]
            if trained is not None:
                trained = [(a + shifts[bisect_right(ends, a)], b + shifts[bisect_right(ends, b)]) for a, b in trained]
            text = _PLACEHOLDER.sub(lambda match: self._escaped[int(match[1])][0], text)
        spans = None if trained is None else tuple(trained)
        return AnnotatedText(text, tuple(spelled), tuple(fragments), spans, True, tuple(self.content), left_out)

    def _escape(self, value: Any, barred: Spellings) -> Any:
        if isinstance(value, str):
            self.content.append(value)
            return self._escape_text(value, barred)
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, Mapping):
            return {self._escape_text(str(key), barred): self._escape(item, barred) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape(item, barred) for item in value]
        return f"<{type(value).__name__}>"  # an image, say: a template must not reach a live object's methods

    def _escape_text(self, text: str, barred: Spellings) -> str:
        if barred.pattern.search(text):
            text = barred.pattern.sub(lambda match: self._placeholder(match[0], is_token=True), text)
        for start, end in reversed(barred.fragments(text)):
            text = text[:start] + self._placeholder(text[start:end], is_token=False) + text[end:]
        return text

    def _placeholder(self, text: str, *, is_token: bool) -> str:
        self._escaped.append((text, is_token))
        return f"{SECRET}0{len(self._escaped) - 1:08}"
