"""Find the pieces of a chat that its template did not write, and where it wrote the others."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from padwise.checkpoint.chat.tracing import runs_of
from padwise.encoding.annotated_text import Span
from padwise.messages.message import Message

EARLIER_REASONING = "the reasoning of earlier turns"

_SPACE = re.compile(r"\s+")


class PieceKind(Enum):
    TEXT = "text"
    REASONING = "reasoning"
    CALL = "tool calls"
    ARGUMENTS = "arguments of tool calls"
    HEADER = "the marker that opens the assistant's turn"
    TOOL = "tools"
    PARAMETER = "parameters of tools"
    DESCRIPTION = "descriptions in tools"


_PART_OF = {
    PieceKind.ARGUMENTS: PieceKind.CALL,
    PieceKind.PARAMETER: PieceKind.TOOL,
    PieceKind.DESCRIPTION: PieceKind.TOOL,
}
_DRAWN_AS = {PieceKind.REASONING: "reasoning", PieceKind.CALL: "call", PieceKind.ARGUMENTS: "call"}


class ContentPiece(NamedTuple):
    kind: PieceKind
    message: int | None
    text: str  # traced


class Dropped(NamedTuple):
    kind: PieceKind
    message: int | None
    is_whole: bool

    def named(self, messages: Sequence[Message]) -> str:
        if self.kind is not PieceKind.TEXT or self.message is None:
            return self.kind.value
        message = messages[self.message]
        return "text beside tool calls" if "tool_calls" in message else f"{message['role']} messages"


def losses_in(rendered: str, pieces: Sequence[ContentPiece], message_count: int) -> set[Dropped]:
    """Find what a traced rendering of the first `message_count` messages lacks. Whitespace is no loss."""
    written: dict[int, list[Span]] = defaultdict(list)
    for start, end, origins in runs_of(rendered):
        for origin in origins:
            written[origin].append((start, end))
    losses = set(_losses(str.__str__(rendered), written, pieces, message_count))
    implied = {(part, loss.message) for loss in losses for part, whole in _PART_OF.items() if loss.kind is whole}
    return {loss for loss in losses if (loss.kind, loss.message) not in implied}


def parts_in(rendered: str, pieces: Sequence[ContentPiece]) -> list[tuple[Span, str]]:
    kinds = (
        ((start, end), pieces[max(origins)].kind) for start, end, origins in runs_of(rendered) if max(origins) >= 0
    )
    return [(span, _DRAWN_AS[kind]) for span, kind in kinds if kind in _DRAWN_AS]


def thoughts_in(rendered: str, pieces: Sequence[ContentPiece]) -> dict[int, int]:
    """Find where each message's reasoning starts."""
    starts = ((pieces[origins[0]], start) for start, _, origins in reversed(runs_of(rendered)) if origins[0] >= 0)
    return {piece.message or 0: start for piece, start in starts if piece.kind is PieceKind.REASONING}


def _losses(
    text: str, written: dict[int, list[Span]], pieces: Sequence[ContentPiece], message_count: int
) -> Iterator[Dropped]:
    for origin, piece in enumerate(pieces):
        spans = written.get(origin, [])
        if (piece.message or 0) >= message_count or any(end - start >= len(piece.text) for start, end in spans):
            continue
        given = _visible(str.__str__(piece.text), [run[:2] for run in runs_of(piece.text)])
        if (kept := _visible(text, spans)) < given:
            yield Dropped(piece.kind, piece.message, is_whole=not kept)


def _visible(text: str, spans: Sequence[Span]) -> int:
    """Count the characters in these spans that are not whitespace."""
    return sum(len(_SPACE.sub("", text[start:end])) for start, end in spans)
