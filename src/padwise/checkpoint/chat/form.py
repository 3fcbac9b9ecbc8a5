"""The form in which one template wants its messages, and putting a chat into that form."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from padwise.errors import RecordError
from padwise.messages.message import REASONING, Message, are_parts, is_image_part, text_of

USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
ABSENT = "absent"  # a content that is left out, and so is neither "" nor None

_INLINE = re.compile(r"(\s*<think>\s*)(.*?)(\s*</think>\s*)(.*)", re.DOTALL)
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


class InlineReasoning(NamedTuple):
    """A content of reasoning in its tags, and then the answer. The tags count as the template's own text."""

    opening: str
    reasoning: str
    closing: str
    answer: str


class ReasoningForm(Enum):
    FIELD = auto()  # `reasoning_content`, and `thinking` beside it, as transformers passes them
    REASONING_FIELD = auto()
    PART = auto()
    INLINE = auto()
    INLINE_UNOPENED = auto()  # the template writes <think> itself


@dataclass(frozen=True)
class CallForm:
    is_flat: bool = False  # the name and the arguments stand in the call, and not under "function"
    wants_json: bool = False  # the arguments as a string
    blanks: tuple[str | None, ...] = (ABSENT, "")  # the contents that it takes beside calls when there is no text
    writes_json: bool = False  # and not, say, a tag for each argument
    takes_raw_arguments: bool = True  # text that is not JSON
    wants_flat_tools: bool = False
    wants_ids: bool = False
    wants_short_ids: bool = False  # of nine letters and digits
    result_role: str = "tool"
    wants_result_names: bool = False
    takes_object_results: bool = True


@dataclass(frozen=True)
class MessageForm:
    takes_text: bool = True
    takes_parts: bool = False
    quoted_words: frozenset[str] = frozenset()  # among which are any roles of its own
    calls: CallForm = CallForm()
    # These two are by whether the turn calls a tool.
    reasoning: Mapping[bool, ReasoningForm] = field(default_factory=dict)
    takes_inline: frozenset[bool] = frozenset()  # it reads <think> tags in the content, or has no better way

    def fit(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """Put the messages into the template's form. Raise `RecordError` at one that it has no form for."""
        fitted = [self._message(message, number) for number, message in enumerate(messages, 1)]
        if any("tool_calls" in message for message in messages):
            self._link_results(fitted)
        return fitted

    def takes_as_they_are(self, messages: Sequence[Message]) -> bool:
        """Tell whether each message is only a role and a text, which `fit` would leave alone."""
        for message in messages:
            role, content = message["role"], message.get("content")
            if len(message) != 2 or type(content) is not str or role not in ("user", "assistant", "system"):
                return False
            if (
                role == "assistant"
                and "</think>" in content
                and _INLINE.match(content)
                and (self.reasoning or self.takes_inline)
            ):
                return False
        return self.takes_text

    def fit_tools(self, tools: Sequence[Any] | None) -> Sequence[Any] | None:
        if tools and self.calls.wants_flat_tools:
            return [tool.get("function", tool) if isinstance(tool, Mapping) else tool for tool in tools]
        return tools

    def _message(self, given: Message, number: int) -> dict[str, Any]:
        message, role = dict(given), given["role"]
        message.pop("weight", None)
        if role not in USUAL_ROLES and role not in self.quoted_words:
            raise RecordError(f"message {number} has the unknown role {role!r:.40}. Use {', '.join(USUAL_ROLES)}")
        if role == "developer" and role not in self.quoted_words:
            message["role"] = "system"
        if type(message.get("content", "")) is not str:
            message["content"] = self._content(message)
        if role == "tool":
            message["role"] = self.calls.result_role
        elif role == "assistant":
            self._place_reasoning(message)
        if "tool_calls" in message:
            message["tool_calls"] = [self._call(call, number) for call in message["tool_calls"]]
            if not message.get("content") and message.get("content", ABSENT) not in self.calls.blanks:
                message.pop("content", None)
                if self.calls.blanks[0] != ABSENT:
                    message["content"] = self.calls.blanks[0]
        if not self.takes_text and isinstance(message.get("content"), str | InlineReasoning):
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def _content(self, message: Message) -> Any:
        """Fit a content that is not one text: several parts, or the JSON that a tool returned."""
        content = message["content"]
        if are_parts(content) and any(map(is_image_part, content)):
            return [{"type": "image"} if is_image_part(part) else part for part in content]
        if are_parts(content):
            is_as_probed = message["role"] in ("user", "assistant") and len(message) == 2
            return content if self.takes_parts and (is_as_probed or not self.takes_text) else text_of(message)
        return content if self.calls.takes_object_results else json.dumps(content, ensure_ascii=False, default=str)

    def _place_reasoning(self, message: dict[str, Any]) -> None:
        is_call, content = "tool_calls" in message, message.get("content", "")
        form, reasoning = self.reasoning.get(is_call), message.pop(REASONING, None)
        if not reasoning and isinstance(content, str) and (inline := _INLINE.match(content)):
            if is_call in self.takes_inline:
                message["content"] = InlineReasoning(*inline.groups())
                return
            if form:
                reasoning, message["content"] = inline[2], inline[4]
        if reasoning is None:
            return
        if form is ReasoningForm.REASONING_FIELD:
            message["reasoning"] = reasoning
        elif form in (None, ReasoningForm.FIELD) or not reasoning:
            message[REASONING] = message["thinking"] = reasoning
        elif form is ReasoningForm.PART:
            text = [{"type": "text", "text": text_of(message)}] if text_of(message) else []
            message["content"] = [{"type": "thinking", "thinking": reasoning}, *text]
        else:
            opening = "<think>\n" if form is ReasoningForm.INLINE else ""
            message["content"] = InlineReasoning(opening, reasoning, "\n</think>\n\n", text_of(message))

    def _call(self, call: Mapping[str, Any], number: int) -> dict[str, Any]:
        function = dict(call["function"])
        if isinstance(function["arguments"], str):
            if not self.calls.takes_raw_arguments:
                raise RecordError(
                    f"the arguments of the call in message {number} are not a JSON object "
                    f"({function['arguments']!r:.40}), and the chat template takes no other. Mend them"
                )
        elif self.calls.wants_json:
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False, default=str)
        others = {key: value for key, value in call.items() if key != "function"}
        return others | (function if self.calls.is_flat else {"function": function})

    def _link_results(self, messages: list[dict[str, Any]]) -> None:
        """Give calls and their results the ids and names that the template needs. Without ids, they go by order."""
        form, count = self.calls, 0
        waiting: list[tuple[Any, dict[str, Any]]] = []  # each call with the id that it came with
        for message in messages:
            if "tool_calls" in message:
                waiting = [(call.get("id"), call) for call in message["tool_calls"]]
                for given_id, call in waiting:
                    is_unfit = form.wants_short_ids and not _SHORT_ID.fullmatch(str(given_id))
                    if is_unfit or (form.wants_ids and given_id is None):
                        call["id"] = f"call{count:05}"
                    count += 1
            elif message["role"] == form.result_role and waiting:
                ids, wanted = [given_id for given_id, _ in waiting], message.get("tool_call_id")
                if wanted is not None and wanted not in ids and any(ids):
                    continue
                _, call = waiting.pop(ids.index(wanted) if wanted in ids else 0)
                if form.wants_ids and "id" in call:
                    message["tool_call_id"] = call["id"]
                if form.wants_result_names:
                    message.setdefault("name", call.get("function", call)["name"])
