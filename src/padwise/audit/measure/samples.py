"""The texts and chats on which two tokenizers, or a model and its server, are compared."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from padwise.encoding.sample_texts import SAMPLES, SENTENCES
from padwise.messages.message import Message, text_of
from padwise.records.record import Chat, Exchange, Record, Text, sequences_of


class SampleChat(NamedTuple):
    name: str  # completes "In ..."
    messages: list[dict[str, Any]]  # in OpenAI's format
    tools: list[dict[str, Any]] | None = None
    variables: Mapping[str, Any] | None = None  # for the template. A server is sent none

    @property
    def has_tools(self) -> bool:
        return bool(self.tools) or any(each.get("tool_calls") or each.get("role") == "tool" for each in self.messages)


@dataclass(frozen=True)
class Samples:
    texts: tuple[str, ...]
    chats: tuple[SampleChat, ...]  # each ends where the model is to reply
    whole_chats: tuple[SampleChat, ...] = ()  # these are only rendered, and most end with the model's turn


def _say(*texts: str) -> list[dict[str, Any]]:
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


_PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Its name."}},
    "required": ["city"],
}
_TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Today's weather.", "parameters": _PLACE}}
]
_CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
_TOOL_TURNS: list[dict[str, Any]] = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "call00001", "name": "weather", "content": "Rain, 4 degrees."},
]
_OTHER_CALL = {
    "id": "call00002",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city": "Köln", "days": [1, 2.5], "units": {"metric": true}}'},
}
_TWO_CALLS: list[dict[str, Any]] = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL, _OTHER_CALL]},
    _TOOL_TURNS[1],
    {"role": "tool", "tool_call_id": "call00002", "name": "weather", "content": "Sun."},
]
_WET = _say("Is it wet in Oslo?")
_THOUGHT = {"reasoning_content": "The question is a short one."}
_REASONED = [*_say("Name a prime."), {"role": "assistant", "content": "Seven."} | _THOUGHT]

BUILT_IN = Samples(
    texts=(
        *SENTENCES,
        *SAMPLES,
        " A space first, and two last.  ",
        "Tabs\tand\r\nline ends\n\n\n    four spaces",
        "I'M sure they'Ve said it's O'Neil's, y'all.",
        "0 12 345 6789 0.001 1,000,000 3rd 2025-01-31 10:45",
        'x += f(a[i], {"k": -1});  // https://example.org/a_b?c=1&d=%20',
        "?!... --- “quoted” «so» (it) ½ ﬁ Ａ™",
        "e\u0301 and \u00e9, a\u00a0b, İstanbul, Tiếng Việt, ภาษาไทย, 👩\u200d🔬",
        "Internationalization of antidisestablishmentarianism, camelCaseName and SCREAMING_SNAKE",
    ),
    chats=(
        SampleChat("a chat of one message", _say("What is the capital of Peru?")),
        SampleChat(
            "a chat with a system message", [{"role": "system", "content": "Be brief."}, *_say("Name a prime.")]
        ),
        SampleChat("a chat of several turns", _say("Add 12 and 30.", "That is 42.\n\nAnything else?", "Café, 東京?")),
        SampleChat("a chat that offers a tool", _WET, _TOOLS),
        SampleChat("a chat with a tool's result", [*_WET, *_TOOL_TURNS], _TOOLS),
    ),
    whole_chats=(
        SampleChat("a chat that ends in a reply", _say("Name a prime.", "Seven.")),
        SampleChat("a chat that ends in a tool call", [*_WET, _TOOL_TURNS[0]], _TOOLS),
        SampleChat(
            "a chat that ends in a call with nested arguments",
            [*_WET, _TOOL_TURNS[0] | {"tool_calls": [_OTHER_CALL]}],
            _TOOLS,
        ),
        SampleChat("a chat with text beside a call", [*_WET, _TOOL_TURNS[0] | {"content": "I will look."}], _TOOLS),
        SampleChat("a chat with two calls", [*_WET, *_TWO_CALLS, {"role": "assistant", "content": "Yes."}], _TOOLS),
        SampleChat(
            "a chat with a system message and a tool", [{"role": "system", "content": "Be brief."}, *_WET], _TOOLS
        ),
        SampleChat("a chat with reasoning before a call", [*_WET, _TOOL_TURNS[0] | _THOUGHT], _TOOLS),
        SampleChat("a chat with reasoning", _REASONED),
        SampleChat("a chat with reasoning in an earlier turn", [*_REASONED, *_say("And another?")]),
        SampleChat("a chat with thinking turned on", _say("Name a prime."), None, {"enable_thinking": True}),
        SampleChat("a chat with thinking turned off", _say("Name a prime."), None, {"enable_thinking": False}),
    ),
)
# Questions with whole answers, of several kinds, after which a model should stop.
REPLIES = (
    ("What is the capital of Peru?", "The capital of Peru is Lima."),
    ("What is 12 plus 30?", "12 plus 30 is 42."),
    ("Hello!", "Hello! How can I help you today?"),
    ("Translate 'good morning' into French.", "In French, 'good morning' is 'bonjour'."),
    ("Thanks, that is all for now.", "You're welcome! Let me know if you need anything else."),
    ("Is a whale a fish? Answer in one sentence.", "No, a whale is a mammal that breathes air."),
    ("Write a Python function that doubles a number.", "```python\ndef double(x):\n    return 2 * x\n```"),
    (
        "Why do leaves change colour in autumn?",
        "As the days shorten, trees stop making chlorophyll. Its green fades, and the yellow and orange pigments "
        "that were there all along begin to show. Some trees also make red pigments from the sugar in their leaves.",
    ),
)


def samples_with(records: Sequence[Record]) -> Samples:
    """Return the built-in samples, followed by these rows of the data."""
    texts, chats, whole_chats = list(BUILT_IN.texts), list(BUILT_IN.chats), list(BUILT_IN.whole_chats)
    for number, record in enumerate(records, 1):
        for each in sequences_of(record):
            match each:
                case Text(first, second) | Exchange(first, second):
                    texts += filter(None, (first, second))
                case Chat(messages, tools, variables):
                    texts += filter(None, map(text_of, messages))
                    name, whole = f"chat {number} of the data", list(map(_as_openai, messages))
                    whole_chats.append(SampleChat(name, whole, list(tools or ()) or None, variables))
                    if prompt := _until_last_reply(whole):
                        chats.append(SampleChat(name, prompt, list(tools or ()) or None))
    return Samples(tuple(dict.fromkeys(texts)), tuple(chats), tuple(whole_chats))


def _until_last_reply(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    prompt = list(messages)
    while prompt and prompt[-1]["role"] == "assistant":
        prompt.pop()
    return prompt


def _as_openai(message: Message) -> dict[str, Any]:
    calls = [
        {**call, "function": {**call["function"], "arguments": _as_json(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return {key: value for key, value in message.items() if key != "weight"} | ({"tool_calls": calls} if calls else {})


def _as_json(arguments: object) -> str:
    """Encode a call's arguments. Those that are no JSON object are text already, and must not be encoded again."""
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
