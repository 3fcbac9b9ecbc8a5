"""Learn how a template writes tool calls, from its text for a few calls whose parts can be recognised."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from padwise.checkpoint.chat.probe import FUNCTION, VALUE
from padwise.encoding.replies.literals import LiteralReader, MalformedError, whole_literal
from padwise.encoding.replies.pieces import Pieces
from padwise.encoding.replies.syntax import (
    ANY_WORD,
    CALL_ID,
    NAME,
    ArgumentObject,
    ArgumentPairs,
    CallObject,
    CallSyntax,
    Escaping,
    Quoting,
)

KEY, OTHER_KEY, COUNT_KEY, LIST_KEY = "probe_a", "probe_b", "probe_c", "probe_d"
NUMBER = 7531
_IDS = ("probe0id0", "probe1id1")  # nine letters and digits, which every template takes
_COUNTER = r"(?<![\w|<])[012](?![\w|>])"  # a call's place in its turn

_PROPERTIES = {
    KEY: {"type": "string", "description": "A text."},
    OTHER_KEY: {"type": "string", "description": "Another."},
    COUNT_KEY: {"type": "integer", "description": "A count."},
    LIST_KEY: {"type": "array", "items": {"type": "string"}, "description": "A list."},
}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": []}
TOOLS = [{"type": "function", "function": {"name": FUNCTION, "description": "Look up.", "parameters": _SCHEMA}}]

Body = CallObject | ArgumentObject | ArgumentPairs
WriteCalls = Callable[[Sequence[Mapping[str, Any]]], str]  # the text of a turn that has only these calls


def calls_with(*arguments: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [
        {"id": call_id, "type": "function", "function": {"name": FUNCTION, "arguments": dict(each)}}
        for call_id, each in zip(_IDS, arguments, strict=False)
    ]


def learn_calls(write: WriteCalls, pieces: Pieces, next_message: str) -> CallSyntax | None:
    """Return the syntax of the calls, or None if it is of no known form."""

    def written(*arguments: Mapping[str, Any]) -> str:
        text = re.sub("|".join(_IDS), CALL_ID, write(calls_with(*arguments))).replace(FUNCTION, NAME)
        return re.sub(f"({pieces.control.pattern})|{_COUNTER}", lambda found: found[1] or ANY_WORD, text)

    one, two = written({KEY: VALUE}), written({KEY: VALUE}, {KEY: VALUE})
    if not (found := _object_body(one, written) or _pair_body(written, pieces)):
        return None
    body, text = found
    opening, is_there, closing = one.partition(text)
    if not is_there or (NAME not in opening and not isinstance(body, CallObject)):
        return None
    between = two.split(text)[1] if two.count(text) == 2 else None
    if between is None or (next_message and next_message in between):
        return CallSyntax("", opening, body, closing, "", "", is_parallel=between is not None)
    closing = two.rpartition(text)[2]  # A template may forget to close a section of one call.
    opener = pieces.common_end(opening, between)
    closer = pieces.common_start(closing, between.removesuffix(opener))
    separator = between.removesuffix(opener).removeprefix(closer)
    return CallSyntax(opening.removesuffix(opener), opener, body, closer, separator, closing[len(closer) :], True)


def _object_body(one: str, written: Callable[..., str]) -> tuple[Body, str] | None:
    """Find the object that holds the arguments, and the name too if one does. Return its form and its text."""
    listed = re.search(rf"\[\s*([^\s\[]+?){VALUE}\1\s*\]", written({LIST_KEY: [VALUE]}))
    quote = listed[1] if listed and listed[1] not in ("'", '"', '\\"') else '"'
    quoting = Quoting(quote, Escaping.BACKSLASH if quote == '"' else Escaping.NONE, f"{KEY}:" in one)
    objects = list(_objects_around(one, one.find(KEY), quoting))
    for value, text in objects:
        names = [key for key, each in value.items() if each == NAME]
        holders = [key for key, each in value.items() if _are_the_arguments(each)]
        if names and holders:
            id_key = next((key for key, each in value.items() if each == CALL_ID), None)
            return CallObject(names[0], holders[0], id_key, tuple(value)), text
    return next(((ArgumentObject(quoting), text) for value, text in objects if value == {KEY: VALUE}), None)


def _objects_around(text: str, place: int, quoting: Quoting) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each object that holds this place, from the innermost on."""
    readable = text.replace(ANY_WORD, "0")
    for start in reversed([found.start() for found in re.finditer("{", text[: max(place, 0)])]):
        with suppress(MalformedError):
            value, end = LiteralReader(readable, quoting).read(start)
            if end > place:
                yield value, text[start:end]


def _are_the_arguments(value: Any) -> bool:
    with suppress(MalformedError):
        return bool((whole_literal(value) if isinstance(value, str) else value) == {KEY: VALUE})
    return False


def _pair_body(written: Callable[..., str], pieces: Pieces) -> tuple[Body, str] | None:
    """Find what stands around each key and value. Return that, and the text of one pair."""
    shape = f"(.*?){KEY}(.*?){VALUE}(.*?){OTHER_KEY}\\2{VALUE}(.*)"
    strings = re.fullmatch(shape, written({KEY: VALUE, OTHER_KEY: VALUE}), re.DOTALL)
    number = re.search(f"{COUNT_KEY}(.*?){NUMBER}", written({COUNT_KEY: NUMBER}), re.DOTALL)
    if not strings or not number:
        return None
    opening, before_string, between, closing = strings.groups()
    before_key = pieces.common_end(opening, between)
    after_value = pieces.common_start(closing, between.removesuffix(before_key))
    separator = between.removesuffix(before_key).removeprefix(after_value)
    text = f"{before_key}{KEY}{before_string}{VALUE}{after_value}"

    quote = "".join(pieces.split(after_value)[:1])
    if not quote.strip() or not before_string.endswith(quote):
        quote = ""
    wrapped, _, signs = written({KEY: f"{VALUE}\\<"}).partition(VALUE)
    wrapper = wrapped.partition(KEY + before_string)[2], signs.removeprefix("\\<").partition(after_value or "\0")[0]
    escaping = Escaping.BACKSLASH if signs.startswith("\\\\") else Escaping.HTML if "&lt;" in signs else Escaping.NONE
    if escaping is Escaping.BACKSLASH and not quote:
        return None
    before_string, before_number = before_string.removesuffix(quote), number[1].removesuffix(quote)
    quoting = Quoting(quote, escaping)
    return ArgumentPairs(
        before_key,
        before_string,
        before_number,
        after_value[len(quote) :],
        separator,
        quoting,
        wrapper if wrapper[0] else ("", ""),
    ), text
