"""Parse by the `response_template` that a model brings, with transformers' parser.

That parser closes whatever is open when the text ends, and raises on what it cannot read. Here such a call stays text.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from padwise.encoding.replies.calls import Call, Ending
from padwise.encoding.replies.literals import unmarked
from padwise.encoding.replies.parser import Prose
from padwise.encoding.replies.stream import Parser
from padwise.errors import ModelError, first_line
from padwise.messages.message import REASONING_NAMES
from padwise.messages.tools import ToolNormaliser
from padwise.transformers_compat import response_parser

_CALLS = "tool_calls"
_UNREADABLE = (ValueError, KeyError, TypeError, RecursionError)  # what transformers raises for a region
_READ_IN_PART = ("xml-inline", "kv-lines")  # which pass over an argument that is cut off


class Reading(NamedTuple):
    reasoning: str
    content: str
    calls: list[Call]


def can_parse_by(template: Mapping[str, Any]) -> bool:
    """Tell whether this transformers has response templates. Raise `ModelError` for a broken one."""
    try:
        return response_parser(template, "", None) is not None
    except _UNREADABLE as error:
        raise ModelError(f"The tokenizer's response_template is broken: {first_line(error)}. Mend it.") from error


def read_by(
    template: Mapping[str, Any], prompt: str, reply: str, tools: Any, ends: Sequence[str], *, has_stopped: bool
) -> Reading | None:
    """Return what transformers makes of a whole reply, or None if it fails or has to close a call that may be cut."""
    try:
        events = _events(template, prompt, reply, tools)
        values = (each["value"] for each in events if each["field"] == _CALLS and "value" in each)
        calls = [call for value in values for call in _calls_in(value)]
    except _UNREADABLE:
        return None
    reads_tags = template["fields"].get(_CALLS, {}).get("content") in _READ_IN_PART
    if calls and (reads_tags or not has_stopped) and _ends_within_a_call(template, prompt, reply):
        return None
    chunks = [each for each in events if each["type"] == "region_chunk" and each["field"] != _CALLS]
    reasoning = "".join(each["text"] for each in chunks if each["field"] in REASONING_NAMES).strip()
    content = "".join(each["text"] for each in chunks if each["field"] not in REASONING_NAMES).strip()
    return Reading(reasoning, min((content.removesuffix(end).rstrip() for end in ("", *ends)), key=len), calls)


def _events(template: Mapping[str, Any], prompt: str, reply: str, tools: Any) -> list[Mapping[str, Any]]:
    parser = response_parser(template, prompt, tools)
    return [*parser.feed(reply), *parser.finalize()[1]]


def _ends_within_a_call(template: Mapping[str, Any], prompt: str, reply: str) -> bool:
    """Tell whether one more character would go into a call."""
    try:
        events = _events(template, prompt, reply + "\0", None)
    except _UNREADABLE:
        return True
    return any(each["field"] == _CALLS and each.get("text", "").endswith("\0") for each in events)


class BroughtParser:
    """Parses a reply when it has ended, since a response template's patterns may look ahead as far as they like.

    The `learned` parser has the last word on the chat template's own syntax, and on what transformers fails on.
    """

    def __init__(
        self,
        template: Mapping[str, Any],
        learned: Parser,
        tools: Sequence[Any] | None,
        prompt: str,
        ends: Sequence[str],
    ) -> None:
        self.reasoning, self.content, self.calls, self.ends_in_call = Prose(), Prose(), list[Call](), False
        self._template, self._learned, self._tools, self._prompt, self._ends = template, learned, tools, prompt, ends
        self._chunks: list[str] = []

    def feed(self, text: str) -> None:
        self._chunks.append(text)
        self._learned.feed(text)

    def finish(self, ending: Ending) -> None:
        learned, reply = self._learned, unmarked("".join(self._chunks))
        learned.finish(ending)
        has_stopped = ending is Ending.STOPPED or reply.rstrip().endswith(tuple(self._ends))
        readings = (
            read_by(each, self._prompt, reply, self._tools, self._ends, has_stopped=has_stopped)
            for each in self._tried()
        )
        reading = None if learned.calls else next(filter(None, readings), None)
        if not reading or (learned.reasoning.parts and not reading.reasoning and not reading.calls):
            self.reasoning, self.content, self.calls = learned.reasoning, learned.content, learned.calls
            self.ends_in_call = learned.ends_in_call
            return
        self.reasoning.write(reading.reasoning)
        self.content.write(reading.content)
        self.calls = reading.calls

    def _tried(self) -> Iterator[Mapping[str, Any]]:
        """Yield the template, and then one under which all but the reasoning is text, if its text needs no opener."""
        if self._tools is None or self._tools:
            yield self._template
        fields = self._template["fields"]
        if not {"open", "open_pattern"} & fields.get("content", {"open": ""}).keys():
            yield {**self._template, "fields": {n: fields[n] for n in ("content", *REASONING_NAMES) if n in fields}}


def _calls_in(value: Any) -> Iterator[Call]:
    for call in ToolNormaliser().calls(value, 1):
        if not isinstance(arguments := call["function"]["arguments"], dict):
            raise ValueError
        yield Call(call["function"]["name"], arguments, call.get("id"), 0)
