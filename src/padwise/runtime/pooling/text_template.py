"""Put a text, a pair or a chat through a chat template, as sentence-transformers does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from padwise.checkpoint.chat.template import ChatTemplate
from padwise.encoding.annotated_text import SECRET, AnnotatedText
from padwise.encoding.chat.escaper import ControlTokenEscaper
from padwise.encoding.control import ControlTokens
from padwise.errors import TemplateError
from padwise.messages.message import Message
from padwise.records.record import Chat, Text
from padwise.runtime.pooling.text_settings import TemplateSettings


@dataclass(frozen=True)
class TextTemplate:
    template: ChatTemplate
    settings: TemplateSettings
    control: ControlTokens
    task: str | None = None

    @staticmethod
    def messages(record: Text | Chat, prompt: str) -> list[Message]:
        opening: list[Message] = [{"role": "system", "content": prompt}] if prompt else []
        if isinstance(record, Chat):
            return [*opening, *record.messages]
        texts = {"user": record.text} if record.pair is None else {"query": record.text, "document": record.pair}
        return [*opening, *({"role": role, "content": text} for role, text in texts.items())]

    def render(self, messages: Sequence[Message], tools: Sequence[Any] | None = None) -> AnnotatedText:
        """Content that spells a control token stays text."""
        escaper, settings = ControlTokenEscaper(self.control), self.settings
        escaped = [escaper.escape_message(self._shaped(message), index) for index, message in enumerate(messages)]
        variables = {**({"task": self.task} if self.task else {}), **settings.variables}
        tools = settings.tools if tools is None else escaper.escape_tools(tools)
        rendered = self.template.render(escaped, tools, settings.add_generation_prompt, variables)
        text, spelled, _ = escaper.restore(rendered)
        return AnnotatedText(text, tuple(spelled), is_chat=True, content=tuple(escaper.content))

    def with_filler(self, messages: Sequence[Message], filler: str) -> AnnotatedText:
        """What the template writes around other texts of the same roles."""
        return self.render([each if each["role"] == "system" else {**each, "content": filler} for each in messages])

    def require_written(self, roles: Sequence[str]) -> None:
        """Most chat templates know nothing of a query and a document, and some leave them out without a word."""
        marks = {role: f"{SECRET}3{index}" for index, role in enumerate(roles)}
        text = self.render([{"role": role, "content": mark} for role, mark in marks.items()]).text
        if lost := [role for role, mark in marks.items() if mark not in text]:
            raise TemplateError(
                f"the chat template leaves out the text of the role {lost[0]!r}. Give it one that does not"
            )

    def _shaped(self, message: Message) -> Mapping[str, Any]:
        if self.settings.has_parts and isinstance(content := message.get("content"), str):
            return {**message, "content": [{"type": "text", "text": content}]}
        return message
