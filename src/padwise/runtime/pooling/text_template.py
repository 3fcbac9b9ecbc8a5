"""Put a text, a pair or a chat through a chat template, as sentence-transformers does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from padwise.checkpoint.chat.template import ChatTemplate
from padwise.encoding.annotated_text import SECRET, AnnotatedText
from padwise.encoding.chat.escaper import ControlTokenEscaper
from padwise.encoding.chat.rendering import forged_in
from padwise.encoding.control import ControlTokens
from padwise.errors import TemplateError
from padwise.messages.message import Message
from padwise.records.record import Chat, Text
from padwise.runtime.pooling.text_settings import TemplateSettings

TEXT_ROLES, PAIR_ROLES = ("user",), ("query", "document")


def as_chat(record: Text | Chat, prompt: str) -> Chat:
    opening: list[Message] = [{"role": "system", "content": prompt}] if prompt else []
    if isinstance(record, Chat):
        return replace(record, messages=[*opening, *record.messages])
    texts = zip(roles_of(record), (record.text, record.pair), strict=False)
    return Chat([*opening, *({"role": role, "content": text} for role, text in texts)])


def roles_of(text: Text) -> tuple[str, ...]:
    return TEXT_ROLES if text.pair is None else PAIR_ROLES


@dataclass(frozen=True)
class TextTemplate:
    template: ChatTemplate
    settings: TemplateSettings
    control: ControlTokens
    task: str | None = None

    def render(self, chat: Chat) -> AnnotatedText:
        """Render a chat. Content that spells a control token, or helps to make one, stays text."""
        escaper, settings = ControlTokenEscaper(self.control), self.settings
        messages = [escaper.escape_message(self._shaped(each), index) for index, each in enumerate(chat.messages)]
        variables = {"task": self.task} if self.task else {}
        variables |= {**settings.variables, **escaper.escape_variables(chat.variables)}
        tools = settings.tools if chat.tools is None else escaper.escape_tools(chat.tools)
        rendered = self.template.render(messages, tools, settings.add_generation_prompt, variables, trace=True)
        text, spelled, moved = escaper.restore(str.__str__(rendered))
        spelled += map(moved, forged_in(rendered, self.control))
        return AnnotatedText(text, tuple(sorted(spelled)), is_chat=True, content=tuple(escaper.content))

    def with_filler(self, chat: Chat, filler: str) -> AnnotatedText:
        """Render what the template writes around other texts of the same roles."""
        messages = [each if each["role"] == "system" else {**each, "content": filler} for each in chat.messages]
        return self.render(replace(chat, messages=messages))

    def writes(self, roles: Sequence[str]) -> bool:
        try:
            self.require_written(roles)
        except TemplateError:
            return False
        return True

    def require_written(self, roles: Sequence[str]) -> None:
        """Raise if the template leaves out a role's text, as some silently do with a query and a document."""
        marks = {role: f"{SECRET}3{index}" for index, role in enumerate(roles)}
        text = self.render(Chat([{"role": role, "content": mark} for role, mark in marks.items()])).text
        if lost := [role for role, mark in marks.items() if mark not in text]:
            raise TemplateError(
                f"the chat template leaves out the text of the role {lost[0]!r}. Give it one that does not"
            )

    def _shaped(self, message: Message) -> Mapping[str, Any]:
        if self.settings.has_parts and isinstance(content := message.get("content"), str):
            return {**message, "content": [{"type": "text", "text": content}]}
        return message
