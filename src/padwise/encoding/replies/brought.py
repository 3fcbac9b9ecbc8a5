"""Parse by the `response_template` that a model brings, with transformers' parser.

That parser closes whatever is open when the text ends, and raises on what it cannot read. Here such a call stays text.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from padwise.encoding.replies.calls import Call, Ending
from padwise.encoding.replies.learning import Sample
from padwise.encoding.replies.literals import unmarked
from padwise.encoding.replies.parser import Prose
from padwise.encoding.replies.stream import Parser
from padwise.errors import ModelError, RecordError, first_line
from padwise.messages.message import REASONING_NAMES
from padwise.messages.tools import ToolNormaliser
from padwise.transformers_compat import response_parser

_CALLS = "tool_calls"
_UNREADABLE = (ValueError, KeyError, TypeError, RecursionError)  # what transformers raises for a region
_READ_IN_PART = ("xml-inline", "kv-lines")  # which pass over an argument that is cut off
_SIMPLEST = {"start_anchor": "\0", "fields": {"content": {}}}


class BroughtParser:
    """Has the same face as `ReplyParser`.

    So that chunks make no difference, transformers gets the prose a character at a time, and then the rest at once.
    """

    def __init__(
        self, template: Mapping[str, Any], tools: Sequence[Any] | None, prompt: str | None, ends: Sequence[str]
    ) -> None:
        self.reasoning, self.content, self.calls = Prose(), Prose(), list[Call]()
        self._takes_calls, self._ends = tools is None or bool(tools), ends
        try:
            self._parser = response_parser(template, prompt or "", tools)
        except _UNREADABLE as error:
            raise ModelError(f"The tokenizer's response_template is broken: {first_line(error)}. Mend it.") from error
        self._reads_tags = template["fields"].get(_CALLS, {}).get("content") in _READ_IN_PART
        self.ends_in_call = self._has_failed = False
        self._unsettled = ""  # what transformers has been given since it last gave prose
        self._held: list[str] | None = None  # what it has not been given, once a call has begun
        self._events: list[Mapping[str, Any]] = []  # from that call on

    @staticmethod
    def is_available() -> bool:
        return response_parser(_SIMPLEST, "", None) is not None

    def feed(self, text: str) -> None:
        for character in unmarked(text):
            if self._held is not None:
                self._held.append(character)
                continue
            self._unsettled += character
            try:
                events = self._parser.feed(character)
            except _UNREADABLE:
                events, self._held, self._has_failed = [], [], True
            for event in events:
                if event["field"] == _CALLS or self._held is not None:
                    self._held, self._events = [], [*self._events, event]
                elif event["type"] == "region_chunk":
                    self._write(event)
                    self._unsettled = self._unsettled.partition(event["text"])[2]

    def finish(self, ending: Ending) -> None:
        held = "".join(self._held or ())
        rest = self._unsettled + held
        end = next((each for each in self._ends if rest.rstrip().endswith(each)), "")
        has_stopped = bool(end) or ending is Ending.STOPPED
        try:
            if self._has_failed:
                raise ValueError
            events = [*self._events, *self._parser.feed(held)]
            last_events = self._parser.finalize()[1]
            calls = [each for each in (*events, *last_events) if each["field"] == _CALLS and "value" in each]
            is_unclosed = any(each["field"] == _CALLS for each in last_events)
            if calls and (not self._takes_calls or (is_unclosed and (self._reads_tags or not has_stopped))):
                raise ValueError
            self.calls = [call for each in calls for call in _calls_in(each["value"])]
        except (*_UNREADABLE, RecordError):
            self.content.write(rest.rstrip().removesuffix(end))
            return
        for event in (*events, *last_events):
            if event["field"] == _CALLS:
                self.ends_in_call = True
            elif event["type"] == "region_chunk":
                self._write(event)
                self.ends_in_call &= not event["text"].strip()

    def _write(self, event: Mapping[str, Any]) -> None:
        prose = self.reasoning if event["field"] in REASONING_NAMES else self.content
        prose.write(event["text"] if prose.parts else event["text"].lstrip())


def _calls_in(value: Any) -> Iterator[Call]:
    for call in ToolNormaliser().calls(value, 1):
        if not isinstance(arguments := call["function"]["arguments"], dict):
            raise ValueError
        yield Call(call["function"]["name"], arguments, call.get("id"), 0)


def read_alike(template: Mapping[str, Any], sample: Sample, learned: Parser, ends: Sequence[str]) -> bool:
    """Tell whether a response_template makes of a sample what the learned syntax has made of it."""
    brought = BroughtParser(template, sample.tools, sample.prompt, ends)
    brought.feed(sample.reply)
    brought.finish(Ending.UNKNOWN)

    def read(parser: Parser) -> tuple[Any, ...]:
        prose = ("".join(each.parts).strip() for each in (parser.reasoning, parser.content))
        return *prose, [call[:2] for call in parser.calls]

    return read(brought) == read(learned)
