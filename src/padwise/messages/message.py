"""The one form of a message that the rest of padwise reads. It is OpenAI's, with arguments as an object.

    role               "system", "developer", "user", "assistant", "tool", or one that the template names
    content            A text, a list of text and image parts, or any JSON from a tool. Absent if there are only calls
    reasoning_content  What the assistant thought first. Reasoning that was written inline stays in `content`
    tool_calls         Each {"type": "function", "function": {"name": ..., "arguments": {...}}}, perhaps with an "id"
    weight             0 if the assistant's turn is not to be trained, or a scale for its loss. Absent if it is 1

Any other key is passed on to the template.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

from padwise.errors import RecordError

Message = Mapping[str, Any]

REASONING = "reasoning_content"
REASONING_NAMES = (REASONING, "thinking", "reasoning", "thought")


class Repair(Enum):
    """Something in a chat that padwise fits to the template, and that other tools pass to it as it stands."""

    STRING_ARGUMENTS = auto()
    OBJECT_ARGUMENTS = auto()  # which a few templates cannot take
    EMPTY_TOOL_CALLS = auto()
    FILLED_NULLS = auto()


def text_of(message: Message) -> str:
    """Return the message's content as one text. Parts are joined with a newline, as vLLM joins them."""
    content = message.get("content")
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if is_text_part(part))
    return content if isinstance(content, str) else ""


def texts_of(message: Message) -> list[str]:
    """List all that a message says: its reasoning, its text or a tool's result, and its calls."""
    calls = (call["function"] for call in message.get("tool_calls", ()))
    content = message.get("content")
    said = text_of(message) or (
        str(content) if content and message["role"] == "tool" and not are_parts(content) else ""
    )
    return [message.get(REASONING, ""), said, *(f"{call['name']} {call['arguments']}" for call in calls)]


def call_ids_in(messages: Sequence[Message]) -> frozenset[str]:
    return frozenset(str(call["id"]) for message in messages for call in message.get("tool_calls", ()) if "id" in call)


def is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "image"


def are_parts(content: object) -> bool:
    """Tell a list of text and image parts from the JSON that a tool may return."""
    return isinstance(content, list) and bool(content) and all(is_text_part(x) or is_image_part(x) for x in content)


def is_excluded(message: Message) -> bool:
    return message.get("weight") == 0


def require_unscaled(messages: Sequence[Message]) -> None:
    """Raise `RecordError` for a turn whose loss is to be scaled, since labels can only train it or leave it out."""
    for number, message in enumerate(messages, 1):
        if message.get("weight"):
            raise RecordError(
                f"message {number} has the loss weight {message['weight']!r:.20}, which labels cannot express. "
                "Make it 0 or 1"
            )
