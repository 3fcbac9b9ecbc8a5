"""Find where each message's text ends in a rendered chat, without assuming anything about the template.

The chat is rendered once more with a number after each text. Without the numbers the two renderings must be equal;
where a number changes what the template does, each one is tried alone and the renderings are compared.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from padwise.checkpoint.chat.matching import shared_length
from padwise.checkpoint.chat.template import unless_refused
from padwise.encoding.annotated_text import SECRET
from padwise.errors import TemplateError
from padwise.messages.message import Message, is_text_part, text_of

Render = Callable[[Sequence[Message]], str]

_PREFIX = f"{SECRET}1"
_DIGITS = 8
TAG = re.compile(f"{_PREFIX}([0-9]{{{_DIGITS}}})")


class Place(NamedTuple):
    """A message's text, or the name in its last tool call."""

    message: int
    is_call: bool

    @property
    def tag(self) -> str:
        return f"{_PREFIX}{2 * self.message + self.is_call:0{_DIGITS}}"


def places_of(messages: Sequence[Message]) -> list[Place]:
    places = []
    for index, message in enumerate(messages):
        calls = bool(message.get("tool_calls"))
        if not calls or text_of(message).strip():
            places.append(Place(index, False))
        if calls:
            places.append(Place(index, True))
    return places


def find_anchors(render: Render, messages: Sequence[Message], text: str) -> dict[Place, int]:
    """Return the offset in `text` at which each place ends. A place that the template leaves out has none."""
    places = places_of(messages)
    first, *rest = TAG.split(render_tagged(render, messages, places) or "")
    if first + "".join(rest[1::2]) == text:
        anchors: dict[Place, int] = {}
        offset = len(first)
        for number, following in zip(rest[0::2], rest[1::2], strict=True):
            anchors.setdefault(Place(int(number) // 2, int(number) % 2 == 1), offset)
            offset += len(following)
        return anchors
    found = {place: _find_alone(render, messages, place, text) for place in places}
    return {place: offset for place, offset in found.items() if offset is not None}


def _find_alone(render: Render, messages: Sequence[Message], place: Place, text: str) -> int | None:
    tagged = render_tagged(render, messages, [place])
    if tagged == text:
        return None
    before, tag, after = (tagged or "").partition(place.tag)
    if tag and text.startswith(before):
        return len(before)
    is_text = bool(text_of(messages[place.message]).strip())
    if tag and (text.endswith(after) or not is_text):
        return len(text) - shared_length(text[::-1], after[::-1])
    if place.is_call or not is_text:
        return None
    raise TemplateError(f"the chat template rewrites message {place.message + 1}, so that it cannot be found")


def render_tagged(render: Render, messages: Sequence[Message], places: Sequence[Place]) -> str | None:
    """Render the chat with a tag at each of `places`. Return None if the template refuses that."""
    tagged = list(messages)
    for place in places:
        message = tagged[place.message]
        if place.is_call:
            *earlier, last = message["tool_calls"]
            tagged[place.message] = {**message, "tool_calls": [*earlier, _tag_call(last, place.tag)]}
        else:
            tagged[place.message] = {**message, "content": _tag_content(message.get("content") or "", place.tag)}
    return unless_refused(lambda: render(tagged))


def _tag_call(call: Mapping[str, Any], tag: str) -> Mapping[str, Any]:
    if isinstance(call.get("function"), Mapping):
        return {**call, "function": _tag_call(call["function"], tag)}
    return {**call, "name": f"{call.get('name', '')}{tag}"}


def _tag_content(content: Any, tag: str) -> Any:
    if isinstance(content, str):
        end = len(content.rstrip())  # before trailing spaces, which many templates trim
        return content[:end] + tag + content[end:]
    if isinstance(content, list) and all(isinstance(part, Mapping) and "type" in part for part in content):
        last = max((index for index, part in enumerate(content) if is_text_part(part)), default=None)
        if last is None:
            return [*content, {"type": "text", "text": tag}]
        return [{**p, "text": _tag_content(p["text"], tag)} if i == last else p for i, p in enumerate(content)]
    return tag  # a tool's result, as JSON of any shape
