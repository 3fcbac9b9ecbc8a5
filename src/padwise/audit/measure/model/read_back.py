"""Render small chats with a template, and read its output back to see whether it holds what went in."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

from padwise.checkpoint.chat.matching import shared_length
from padwise.checkpoint.chat.probe import (
    ASK,
    ASK_AGAIN,
    FUNCTION,
    REPLY,
    REPLY_AGAIN,
    RESULT,
    SYSTEM,
    TOOLS,
    VALUE,
    FittedTemplate,
    after,
    calling,
    returning,
    say,
)

EVERY_CALL = "every tool call"

_HARD_TEXT = ' Say "A < b" & it\'s\ncafé \\ {x}.'  # which escaping, quoting or a change of case would alter
_HARD_ARGUMENTS = {"city": VALUE + _HARD_TEXT, "days": [1, 2.5], "units": {"metric": True}}
_ENTITY = r"&(?:quot|amp|lt|gt|apos|#\d+|#x[\da-fA-F]+);"
_RESIDUE = re.compile(rf"{_ENTITY}|\\n|\bNone\b|\{{%|%\}}|\{{\{{")
_DOUBLED = re.compile(r"(\S.{4,80}?)\s*\1\s*$", re.DOTALL)
_JSON_KEY = re.compile(r"""["']city\\*["']\s*:""")


class Flaw(Enum):
    """What a template does to a part of a chat. Each value completes "The template ...", around that part's name."""

    ALTERED = "changes the text of {}"
    DROPPED = "leaves out {}"
    REPEATED = "writes {} twice"
    RESIDUE = "writes a scrap of its own code beside {}"
    ESCAPED = "writes HTML entities in {}"
    NOT_JSON = "writes {} as JSON that does not parse back"


@dataclass(frozen=True)
class Garbling:
    flaw: Flaw
    part: str  # such as "the system message"
    written: str = ""  # what the template wrote there

    def __str__(self) -> str:
        return self.flaw.value.format(self.part) + (f": {self.written!r}" if self.written else "")


def garbled_messages(probe: FittedTemplate) -> Iterator[Garbling]:
    """Find the messages of a two-round chat that the template does not write once and as they are."""
    turns = {ASK: "user", REPLY: "assistant", ASK_AGAIN: "user", REPLY_AGAIN: "assistant"}
    messages = [say(role, anchor + _HARD_TEXT) for anchor, role in turns.items()]
    if not (text := probe.render(messages)):
        return
    parts = ("the first question", "the first reply", "the second question", "the second reply")
    for anchor, part in zip(turns, parts, strict=True):
        yield from _read_back(text, anchor, part)
    # Many templates have no place for a system message, and `text-dropped` counts the rows that lose one.
    if SYSTEM in (with_system := probe.render([say("system", SYSTEM + _HARD_TEXT), *messages[:2]])):
        yield from _read_back(with_system, SYSTEM, "the system message")
    opening, _, own_text = probe.render([say(role, anchor) for anchor, role in turns.items()]).partition(ASK)
    if (bos := probe.template.variables.get("bos_token")) and opening.startswith(2 * bos):
        yield Garbling(Flaw.REPEATED, bos)
    if found := _DOUBLED.search(own_text.partition(REPLY)[0]):
        yield Garbling(Flaw.REPEATED, "the assistant's header", found[0])
    # The opening may be a default system prompt, which can hold any text.
    if found := _RESIDUE.search(own_text):
        yield Garbling(Flaw.RESIDUE, "a message", _shown(own_text, found.start()))


def _read_back(text: str, anchor: str, part: str) -> Iterator[Garbling]:
    if anchor not in text:
        yield Garbling(Flaw.DROPPED, part)
    elif anchor + _HARD_TEXT not in text:
        written = after(text, anchor)
        yield Garbling(Flaw.ALTERED, part, _shown(written, shared_length(written, _HARD_TEXT)))
    elif text.count(anchor) > 1:
        yield Garbling(Flaw.REPEATED, part)


def garbled_tool_use(probe: FittedTemplate) -> Iterator[Garbling]:
    """Find what the template spoils in a call, its result or a tool's definition. It need not write calls at all."""
    call = _call_text(probe, {"city": VALUE})
    if FUNCTION not in call and VALUE not in call:
        return
    if found := re.search(_ENTITY, call):
        yield Garbling(Flaw.ESCAPED, EVERY_CALL, _shown(call, 0, found.start() + 80))
    elif FUNCTION not in call or VALUE not in call:
        yield Garbling(Flaw.DROPPED, "the arguments of a call" if FUNCTION in call else "the name of a called tool")
    elif _JSON_KEY.search(call):
        if not _parses_to(call, {"city": VALUE}):
            yield Garbling(Flaw.NOT_JSON, EVERY_CALL, _shown(call, call.find("{"), 100))
        elif (hard := _call_text(probe, _HARD_ARGUMENTS)) and not _parses_to(hard, _HARD_ARGUMENTS):
            yield Garbling(Flaw.NOT_JSON, "a call with quotes or nested values", _shown(hard, hard.find("{"), 100))
    used = probe.answer(calling(), returning() | {"name": FUNCTION}, say("assistant", REPLY))
    if used and RESULT not in used:
        yield Garbling(Flaw.DROPPED, "a tool's result")
    offer = probe.render([say("user", ASK)], TOOLS, prompt=True)
    if found := re.search(FUNCTION + _ENTITY, offer):
        yield Garbling(Flaw.ESCAPED, "the definitions of the tools", _shown(offer, found.start()))


def _call_text(probe: FittedTemplate, arguments: dict[str, Any]) -> str:
    """Return what the template writes for a call, from where that parts from what it writes for a reply."""
    call, reply = probe.answer(calling(arguments)), probe.answer(say("assistant", REPLY))
    return call[shared_length(call, reply[: reply.find(REPLY)], call.partition(FUNCTION)[0]) :]


def _parses_to(call: str, arguments: dict[str, Any]) -> bool:
    """Say whether a call's first brace opens a JSON object that holds these arguments, with no brace left over."""
    objects: list[Any] = []

    def note(found: dict[str, Any]) -> dict[str, Any]:
        objects.append(found)
        return found

    try:
        _, end = json.JSONDecoder(object_hook=note).raw_decode(call, call.index("{"))
    except ValueError:
        return False
    return arguments in objects and not call[end:].lstrip().startswith("}")


def _shown(text: str, at: int, length: int = 60) -> str:
    """Return the text around an offset, with a plain word in place of each probe's."""
    return re.sub(r"probe\dtext", "TEXT", text[max(at - 20, 0) :])[:length]
