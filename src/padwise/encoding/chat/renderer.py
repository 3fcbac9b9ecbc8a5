"""Render a chat into annotated text, which knows which text is the user's, and which the assistant is trained on."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from padwise.checkpoint.chat.format import ChatFormat
from padwise.checkpoint.chat.template import ChatTemplate, Message
from padwise.encoding.annotated_text import AnnotatedText, Span
from padwise.encoding.chat.anchors import Place, Render, find_anchors, places_of, text_of
from padwise.encoding.chat.escaper import ControlTokenEscaper
from padwise.encoding.chat.skeleton import TemplateSkeleton
from padwise.encoding.chat.turns import TurnFinder
from padwise.encoding.control import ControlTokens
from padwise.errors import RecordError, TemplateError
from padwise.records.record import Chat

_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_MAX_SKELETONS = 256


class ChatRenderer:
    def __init__(self, template: ChatTemplate, chat: ChatFormat, control: ControlTokens, turns: TurnFinder) -> None:
        self._template, self._format, self._control, self._turns = template, chat, control, turns
        self._skeletons: dict[tuple[object, ...], TemplateSkeleton | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_skeletons": {}}  # so that a data set's fingerprint does not depend on past use

    def render(self, chat: Chat) -> AnnotatedText:
        escaper = ControlTokenEscaper(self._control)
        messages = [escaper.escape_message(self._in_template_form(m, n)) for n, m in enumerate(chat.messages, 1)]
        render = partial(
            self._template.render,
            tools=escaper.escape(chat.tools),
            add_generation_prompt=chat.add_generation_prompt,
            variables=escaper.escape(chat.variables),
        )
        text = render(messages)
        trained: list[Span] | None
        try:
            anchors = self._anchors(chat, render, messages, text)
            turns, ending = self._turns.find(text, messages, anchors)
            left_out = _left_out(messages, anchors, must_train=not chat.add_generation_prompt)
            trained = [span for i, span in turns if i >= chat.trained_from and messages[i].get("weight") != 0]
        except TemplateError:
            if not chat.add_generation_prompt:
                raise
            trained, ending, left_out = None, "", ()  # a prompt is of use without labels
        if ending and chat.add_generation_prompt:
            trained, ending = None, ""
        return escaper.restore(text + ending, trained, left_out + self._template.never_reads(messages, chat.tools))

    def _anchors(self, chat: Chat, render: Render, messages: Sequence[Message], text: str) -> dict[Place, int]:
        roles = [m["role"] for m in messages if len(m) == 2 and type(m.get("content")) is str]
        if len(roles) == len(messages) and chat.tools is None and not chat.variables:
            key = (chat.add_generation_prompt, *roles)
            if key not in self._skeletons and len(self._skeletons) < _MAX_SKELETONS:
                self._skeletons[key] = TemplateSkeleton.of(render, roles)
            if (skeleton := self._skeletons.get(key)) and (anchors := skeleton.anchors(messages, text)):
                return anchors
        return find_anchors(render, messages, text)

    def _in_template_form(self, message: Message, number: int) -> Message:
        """The message with its content as a string or as parts, whichever the template renders."""
        role, content = message["role"], message.get("content")
        if role not in _USUAL_ROLES and not any(f"{quote}{role}{quote}" in self._template.text for quote in "'\""):
            raise RecordError(f"message {number} has the unknown role {role!r:.40}. Use {', '.join(_USUAL_ROLES)}")
        if isinstance(content, str) and not self._format.takes_text:
            return {**message, "content": [{"type": "text", "text": content}]}
        if isinstance(content, list) and (role != "tool" or _are_text_parts(content)):
            if not all(isinstance(part, Mapping) for part in content):
                raise RecordError(f"the content of message {number} should be text, or a list of typed parts")
            if not self._format.takes_parts:
                if not _are_text_parts(content):
                    raise RecordError(f"message {number} has a part that is not text, and the template takes only text")
                return {**message, "content": text_of(message)}
        return message


def _are_text_parts(content: Sequence[Any]) -> bool:
    return all(isinstance(part, Mapping) and part.get("type") == "text" and "text" in part for part in content)


def _left_out(messages: Sequence[Message], anchors: Mapping[Place, int], *, must_train: bool) -> tuple[str, ...]:
    """What the template did not render. Raises if that is a whole assistant message, which then cannot be trained."""
    if len(anchors) == len(messages) and not any("tool_calls" in message for message in messages):
        return ()
    left_out = []
    for place in places_of(messages):
        message = messages[place.message]
        if place in anchors or not (place.is_call or text_of(message).strip()):
            continue
        is_reply = message["role"] == "assistant"
        what = (
            "tool calls" if place.is_call else "text beside tool calls" if is_reply else f"{message['role']} messages"
        )
        if is_reply and must_train and Place(place.message, not place.is_call) not in anchors:
            raise TemplateError(
                f"the chat template leaves out message {place.message + 1}, the assistant's"
                + (". Use a template that supports tool calls" if place.is_call else "")
            )
        left_out.append(what)
    return tuple(dict.fromkeys(left_out))
