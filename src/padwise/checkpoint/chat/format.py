"""Learn how a template writes a chat, by rendering a few small ones and reading the results."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from padwise.checkpoint.chat.matching import MARKER_SHAPE, any_of, shared_length
from padwise.checkpoint.chat.template import ChatTemplate, Message
from padwise.errors import TemplateError, TemplateTimeoutError

_SYSTEM, _ASK, _REPLY, _ASK_AGAIN, _REPLY_AGAIN, _FUNCTION, _RESULT = (f"probe{n}text" for n in range(7))
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": _FUNCTION, "description": "Look up.", "parameters": _PARAMETERS}}]
_CALL_ID = "call12345"  # some templates insist on nine letters and digits


@dataclass(frozen=True)
class Ending:
    """The markers that end one kind of assistant turn."""

    middle: str  # ends the turn when more messages follow
    last: str  # ends the turn when the chat ends there
    closing: tuple[str, ...]  # generation is sound if it stops at any one of these
    is_next_role: bool = False  # the template closes nothing: the next role's marker is the only end


@dataclass(frozen=True)
class TurnHeader:
    """What stands between a message's text and the first token that the model generates after it."""

    text: str
    shared: int  # how much of it every rendered assistant turn also begins with


@dataclass(frozen=True)
class ChatFormat:
    """All that padwise knows about a template. Nothing in it comes from a list of known ones."""

    takes_text: bool
    takes_parts: bool
    sample: str
    markers: tuple[str, ...]
    headers: Mapping[str, TurnHeader]  # by the role of the message before the turn
    reply: Ending | None
    call: Ending | None
    inner_markers: frozenset[str]  # the model writes on after these, within one turn

    def unstopped(self, is_stop: Callable[[str], bool]) -> dict[Ending, str]:
        """The endings at which generation would run on, each with the kind of turn that it ends."""
        endings = {
            ending.last: (ending, kind)
            for kind, ending in (("tool call", self.call), ("reply", self.reply))
            if ending and ending.last not in self.inner_markers and not any(map(is_stop, ending.closing))
        }
        return dict(reversed(endings.values()))


def learn_format(template: ChatTemplate, added_tokens: Collection[str]) -> ChatFormat:
    """Raises `TemplateError` if the template cannot render a user and assistant exchange."""
    takes_text, takes_parts = _content_kinds(template)
    probe = _Probe(template, as_parts=not takes_text)
    exchange = [_say("user", _ASK), _say("assistant", _REPLY)]
    two_rounds = [*exchange, _say("user", _ASK_AGAIN), _say("assistant", _REPLY_AGAIN)]

    last, middle = probe.render(exchange), probe.render(two_rounds)
    prompt = probe.render(exchange[:1], prompt=True)
    with_system = probe.render([_say("system", _SYSTEM), *exchange])
    call = _call_that_renders(probe)
    result = {**_say("tool", _RESULT), "name": _FUNCTION, "tool_call_id": _CALL_ID}
    used_tool = [exchange[0], call, result] if call else []
    call_last = probe.render(used_tool[:2], _TOOLS)
    call_middle = probe.render([*used_tool, exchange[1]], _TOOLS) if call else ""

    plain = "\0".join([last, middle, prompt, with_system])
    everything = "\0".join([plain, call_last, call_middle, template.text, template.tool_text or ""])
    markers = _markers(plain, everything, added_tokens)
    pattern = any_of(markers)

    ask_header = _after(prompt, _ASK)
    headers = {"user": _header(ask_header, _after(last, _ASK), _after(middle, _ASK), _after(call_last, _ASK))}
    if _RESULT in call_middle:
        tool_prompt = probe.render(used_tool, _TOOLS, prompt=True)
        calls_again = probe.render([*used_tool, *used_tool[1:], exchange[1]], _TOOLS).partition(_RESULT)[2]
        headers["tool"] = _header(_after(tool_prompt, _RESULT), _after(call_middle, _RESULT), calls_again)

    reply = _reply_ending(
        middle=pattern.findall(_after(middle.partition(_ASK_AGAIN)[0], _REPLY)),
        last=pattern.findall(_after(last, _REPLY)),
        header=pattern.findall(ask_header),
    )
    call_ending = None
    if reply and call:
        call_ending = _call_ending(
            middle=pattern.findall(_after(call_middle.partition(_RESULT)[0], _ASK).partition(_FUNCTION)[2]),
            last=pattern.findall(_after(call_last, _ASK).partition(_FUNCTION)[2]),
            reply=reply,
        )
    reply_then_call = probe.render([exchange[0], {**call, "content": _REPLY}], _TOOLS) if call else ""
    between, name, _ = _after(reply_then_call, _REPLY).partition(_FUNCTION)
    inner_markers = frozenset(pattern.findall(between) if name else ())
    return ChatFormat(takes_text, takes_parts, last, markers, headers, reply, call_ending, inner_markers)


@dataclass(frozen=True)
class _Probe:
    template: ChatTemplate
    as_parts: bool

    def render_or_raise(self, messages: Sequence[Message], tools: Any = None, prompt: bool = False) -> str:
        if self.as_parts:
            messages = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]
        return self.template.render(messages, tools, prompt)

    def render(self, messages: Sequence[Message], tools: Any = None, prompt: bool = False) -> str:
        """Empty where the template refuses this chat, as many do with system messages or tools."""
        try:
            return self.render_or_raise(messages, tools, prompt) if messages else ""
        except TemplateTimeoutError:
            raise
        except TemplateError:
            return ""


def _say(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def _after(text: str, anchor: str) -> str:
    return text.rpartition(anchor)[2] if anchor in text else ""


def _content_kinds(template: ChatTemplate) -> tuple[bool, bool]:
    """Whether the template renders content given as a string, and as a list of parts."""
    exchange = [_say("user", _ASK), _say("assistant", _REPLY)]
    problem = TemplateError("the chat template leaves the messages' text out of the chat")
    as_text = ""
    try:
        as_text = _Probe(template, as_parts=False).render_or_raise(exchange)
    except TemplateTimeoutError:
        raise
    except TemplateError as error:
        problem = error
    as_parts = _Probe(template, as_parts=True).render(exchange)
    takes_text = _ASK in as_text and _REPLY in as_text
    printed_the_list = re.search(f"""text["']: ["']({_ASK}|{_REPLY})""", as_parts)
    takes_parts = _ASK in as_parts and _REPLY in as_parts and not printed_the_list
    if not takes_text and not takes_parts:
        raise problem
    return takes_text, takes_parts


def _call_that_renders(probe: _Probe) -> Message | None:
    """A tool call in a form that the template renders: nested or flat, with arguments as an object or as JSON."""
    function = {"name": _FUNCTION, "arguments": {"city": "Oslo"}}
    as_json = {**function, "arguments": json.dumps(function["arguments"])}
    for form in ({"function": function}, {"function": as_json}, function):
        message = {**_say("assistant", ""), "tool_calls": [{"id": _CALL_ID, "type": "function", **form}]}
        if _FUNCTION in _after(probe.render([_say("user", _ASK), message], _TOOLS), _ASK):
            return message
    return None


def _markers(plain: str, everything: str, added_tokens: Collection[str]) -> tuple[str, ...]:
    """The added tokens that the template writes, and what looks like a marker in a plain chat, in order of use."""
    # Vocabularies also add runs of spaces and ordinary words, which are text wherever they stand.
    tokens = any_of(token for token in added_tokens if token in everything and re.search(r"[^\w\s]", token[:-1]))
    found = {*tokens.findall(everything), *MARKER_SHAPE.findall(tokens.sub("\0", plain))}
    return tuple(sorted(found, key=lambda marker: (everything.index(marker), marker)))


def _header(prompt: str, *turns: str) -> TurnHeader:
    return TurnHeader(prompt, shared_length(prompt, *filter(None, turns)))


def _reply_ending(middle: list[str], last: list[str], header: list[str]) -> Ending | None:
    """How a reply ends, from the markers after it in mid-chat, at the chat's end, and after a user's text."""
    if len(last) > 1 and last == header:  # the template appends the generation prompt even when not asked
        last = last[:1]
    if closing := tuple(last[: shared_length(middle, last)]):
        return Ending(closing[-1], closing[-1], closing)
    if last:
        return Ending((middle or last)[0], last[-1], tuple(last))
    return Ending(middle[0], middle[0], (middle[0],), is_next_role=True) if middle else None


def _call_ending(middle: list[str], last: list[str], reply: Ending) -> Ending | None:
    """How a tool call ends, from the markers after the function's name. Most of them are the call's own syntax."""
    shared = shared_length(middle, last)
    if reply.is_next_role and len(last) == shared < len(middle):
        return Ending(middle[shared], middle[shared], (middle[shared],), is_next_role=True)
    if reply.last in last:
        return reply
    return Ending(last[-1], last[-1], tuple(last)) if last else None
