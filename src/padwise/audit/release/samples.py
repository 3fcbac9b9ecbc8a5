"""The texts and chats on which two tokenizers, or a model and its server, are compared."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from padwise.encoding.sample_texts import SAMPLES, SENTENCES


class SampleChat(NamedTuple):
    name: str  # completes "In ..."
    messages: list[dict[str, Any]]  # in OpenAI's format
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Samples:
    texts: tuple[str, ...]
    chats: tuple[SampleChat, ...]  # each ends where the model is to reply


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
        SampleChat("a chat that offers a tool", _say("Is it wet in Oslo?"), _TOOLS),
        SampleChat("a chat with a tool's result", [*_say("Is it wet in Oslo?"), *_TOOL_TURNS], _TOOLS),
    ),
)
