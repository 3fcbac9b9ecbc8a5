"""Carry a chat's content through its template, so that none of it comes out as a control token.

Content that spells one goes in as a placeholder, and so cannot steer the template either. All content is traced, which
shows the control tokens that the template makes out of it, and the pieces that it leaves out.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from padwise.checkpoint.chat.form import InlineReasoning
from padwise.checkpoint.chat.tracing import joined, traced
from padwise.encoding.annotated_text import SECRET, Span
from padwise.encoding.chat.losses import ContentPiece, PieceKind
from padwise.encoding.control import ControlTokens
from padwise.messages.message import REASONING_NAMES, Message, are_parts

_PLACEHOLDER = re.compile(f"{SECRET}0([0-9]{{8}})")
_TRUSTED_ROLES = ("assistant", "system", "developer")
_TYPES = ("text", "image", "thinking", "function")  # from which a template may build a marker
_UNCHECKED = (-1,)  # the origin of content that a template need not write, such as an id

# Where the pieces that a template must write stand in an object. How it writes the rest is its own affair.
_Layout = Mapping[str, Any] | PieceKind | None
_EACH = "each parameter"
_PART = {"text": PieceKind.TEXT, "thinking": PieceKind.REASONING}
_FLAT_CALL = {"name": PieceKind.CALL, "arguments": PieceKind.ARGUMENTS}
_CALL = {**_FLAT_CALL, "function": _FLAT_CALL}
_SCHEMA = {"properties": {_EACH: {"description": PieceKind.DESCRIPTION}}}
_FLAT_TOOL = {"name": PieceKind.TOOL, "description": PieceKind.DESCRIPTION, "parameters": _SCHEMA}
_TOOL = {**_FLAT_TOOL, "function": _FLAT_TOOL}


class _Owner(NamedTuple):
    """What some content belongs to."""

    kind: PieceKind | None = None  # None if the template may leave it out
    message: int | None = None
    is_trusted: bool = False  # it may hold markers that are not flagged special


def is_switch(variable: object) -> bool:
    return isinstance(variable, bool) or (isinstance(variable, str) and variable.isidentifier())


def trusted_markers(control: ControlTokens, messages: Sequence[Message]) -> int:
    """Count the markers that a plain chat's texts spell, and are allowed to."""
    texts = [message["content"] for message in messages if message["role"] in _TRUSTED_ROLES]
    spelled = (marker for text in texts for marker in control.barred_from_users.findall(text))
    return sum(not control.barred_everywhere.search(marker) for marker in spelled)


class ControlTokenEscaper:
    """Escapes and traces the content of one chat, and restores it after rendering."""

    def __init__(self, control: ControlTokens) -> None:
        self._control = control
        self._escaped: list[str] = []
        self.content: list[str] = []
        self.pieces: list[ContentPiece] = []  # a traced character's origin is an index into these

    def escape_message(self, message: Message, index: int) -> dict[str, Any]:
        escaped, reasoning = dict(message), None
        for key, value in message.items():
            if key == "content":
                is_parts = isinstance(value, list) and (message["role"] != "tool" or are_parts(value))
                owner = _Owner(PieceKind.TEXT, index, message["role"] in _TRUSTED_ROLES)
                escaped[key] = self._escape(value, owner, _PART if is_parts else None)
            elif key in REASONING_NAMES:  # one piece, under each of its names
                escaped[key] = reasoning = reasoning or self._escape(value, _Owner(PieceKind.REASONING, index))
            elif key != "role":
                escaped[key] = self._escape(value, _Owner(None, index), _CALL if key == "tool_calls" else None)
        return escaped

    def escape_tools(self, tools: Sequence[Any] | None) -> Any:
        return self._escape(tools, _Owner(PieceKind.TOOL), _TOOL)

    def escape_variables(self, variables: Mapping[str, Any] | None) -> dict[str, Any]:
        """Escape template variables. They are trusted as a system prompt is, and a switch is the template's own."""
        developer = _Owner(is_trusted=True)
        return {
            name: value if is_switch(value) else self._escape(value, developer)
            for name, value in (variables or {}).items()
        }

    def restore(self, text: str) -> tuple[str, list[Span], Callable[[Span], Span]]:
        """Return the text without placeholders, where they stood in it, and a function that moves a span to match."""
        if not self._escaped:
            return text, [], lambda span: span
        found = [(match, self._escaped[int(match[1])]) for match in _PLACEHOLDER.finditer(text)]
        shifts = [0, *accumulate(len(original) - len(match[0]) for match, original in found)]
        ends = [match.end() for match, _ in found]

        def moved(span: Span) -> Span:
            return span[0] + shifts[bisect_right(ends, span[0])], span[1] + shifts[bisect_right(ends, span[1])]

        restored = _PLACEHOLDER.sub(lambda match: self._escaped[int(match[1])], text)
        return restored, [moved(match.span()) for match, _ in found], moved

    def _escape(self, value: Any, owner: _Owner, layout: _Layout = None) -> Any:
        if isinstance(layout, PieceKind):
            owner, layout = _Owner(layout, owner.message, owner.is_trusted and layout is PieceKind.TEXT), None
        if isinstance(value, str):
            return self._text(value, owner)
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, InlineReasoning):
            reasoning = self._escape(value.reasoning, owner, PieceKind.REASONING)
            return joined([value.opening, reasoning, value.closing, self._text(value.answer, owner)])
        if isinstance(value, list | tuple):
            return [self._escape(item, owner, layout) for item in value]
        if not isinstance(value, Mapping):  # a template must not reach a live object's methods
            return self._key(f"<{type(value).__name__}>", _Owner())
        if layout is None:
            of_keys = owner if owner.kind is PieceKind.ARGUMENTS else _Owner()
            return {self._key(key, of_keys): self._escape(item, owner) for key, item in value.items()}
        if _EACH in layout:
            return {
                self._key(name, _Owner(PieceKind.PARAMETER)): self._escape(each, _Owner(), layout[_EACH])
                for name, each in value.items()
            }
        within = owner._replace(kind=None)
        return {
            self._key(key, _Owner()): (
                item
                if key == "type" and item in _TYPES
                else self._escape(item, within if key in layout else _Owner(), layout.get(key))
            )
            for key, item in value.items()
        }

    def _text(self, text: str, owner: _Owner) -> str:
        self.content.append(text)
        return self._key(text, owner)

    def _key(self, key: object, owner: _Owner) -> str:
        """Escape and trace a text, without counting it among the characters of the data."""
        text, pattern = str(key), self._control.barred_from_users
        markers: list[Span] = []
        if pattern.search(text):
            barred = self._control.barred_everywhere if owner.is_trusted else pattern
            text = barred.sub(self._placeholder, text)
            markers = [match.span() for match in pattern.finditer(text)] if owner.is_trusted else []
        origins = _UNCHECKED if owner.kind is None else (len(self.pieces),)
        edges = [0, *(edge for marker in markers for edge in marker), len(text)]
        text = traced(text, [(a, b, origins) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b])
        if owner.kind is not None:
            self.pieces.append(ContentPiece(owner.kind, owner.message, text))
        return text

    def _placeholder(self, match: re.Match[str]) -> str:
        self._escaped.append(match[0])
        return f"{SECRET}0{len(self._escaped) - 1:08}"
