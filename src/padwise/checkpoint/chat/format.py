"""Learn how a template writes a chat, by rendering a few small ones and reading the results."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from padwise.checkpoint.chat.form import MessageForm
from padwise.checkpoint.chat.matching import MARKER_SHAPE, any_of, shared_length
from padwise.checkpoint.chat.probe import (
    ASK,
    ASK_AGAIN,
    FUNCTION,
    REPLY,
    REPLY_AGAIN,
    RESULT,
    SYSTEM,
    TOOLS,
    FittedTemplate,
    after,
    calling,
    learn_form,
    returning,
    say,
)
from padwise.checkpoint.chat.template import ChatTemplate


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

    form: MessageForm
    sample: str
    markers: tuple[str, ...]
    headers: Mapping[str, TurnHeader]  # by the role of the message before the turn
    reply: Ending | None
    call: Ending | None
    inner_markers: frozenset[str]  # the model writes on after these, within one turn
    image_placeholder: str | None = None  # what it writes for an image, from the first marker to the last

    @property
    def reply_markers(self) -> set[str]:
        """The markers that a model writes itself before its reply, such as those around its reasoning."""
        opening = after(self.sample, ASK)[self.headers["user"].shared :].partition(REPLY)[0]
        return set(any_of(self.markers).findall(opening))

    def unstopped(self, is_stop: Callable[[str], bool]) -> dict[Ending, str]:
        """Return the endings at which generation would run on, each with the kind of turn that it ends."""
        endings = {
            ending.last: (ending, kind)
            for kind, ending in (("tool call", self.call), ("reply", self.reply))
            if ending and ending.last not in self.inner_markers and not any(map(is_stop, ending.closing))
        }
        return dict(reversed(endings.values()))


def learn_format(template: ChatTemplate, added_tokens: Collection[str]) -> ChatFormat:
    """Learn what a template writes. Raise `TemplateError` if it cannot render a user and assistant exchange."""
    probe = FittedTemplate(template, learn_form(template))
    exchange = [say("user", ASK), say("assistant", REPLY)]
    two_rounds = [*exchange, say("user", ASK_AGAIN), say("assistant", REPLY_AGAIN)]

    last, middle = probe.render(exchange), probe.render(two_rounds)
    prompt = probe.render(exchange[:1], prompt=True)
    with_system = probe.render([say("system", SYSTEM), *exchange])
    call = calling() if FUNCTION in probe.answer(calling()) else None
    used_tool = [exchange[0], call, returning() | {"name": FUNCTION}] if call else []
    call_last = probe.render(used_tool[:2], TOOLS)
    call_middle = probe.render([*used_tool, exchange[1]], TOOLS) if call else ""

    plain = "\0".join([last, middle, prompt, with_system])
    everything = "\0".join([plain, call_last, call_middle, template.whole_text])
    markers = _markers(plain, everything, added_tokens)
    pattern = any_of(markers)

    ask_header = after(prompt, ASK)
    headers = {"user": _header(ask_header, after(last, ASK), after(middle, ASK), after(call_last, ASK))}
    if RESULT in call_middle:
        tool_prompt = probe.render(used_tool, TOOLS, prompt=True)
        calls_again = probe.render([*used_tool, *used_tool[1:], exchange[1]], TOOLS).partition(RESULT)[2]
        header = _header(after(tool_prompt, RESULT), after(call_middle, RESULT), calls_again)
        headers[probe.form.calls.result_role] = header

    reply = _reply_ending(
        middle=pattern.findall(after(middle.partition(ASK_AGAIN)[0], REPLY)),
        last=pattern.findall(after(last, REPLY)),
        header=pattern.findall(ask_header),
    )
    call_ending = None
    if reply and call:
        call_ending = _call_ending(
            middle=pattern.findall(after(call_middle.partition(RESULT)[0], ASK).partition(FUNCTION)[2]),
            last=pattern.findall(after(call_last, ASK).partition(FUNCTION)[2]),
            reply=reply,
        )
    reply_then_call = probe.render([exchange[0], {**call, "content": REPLY}], TOOLS) if call else ""
    between, name, _ = after(reply_then_call, REPLY).partition(FUNCTION)
    inner_markers = frozenset(pattern.findall(between) if name else ())
    return ChatFormat(
        probe.form, last, markers, headers, reply, call_ending, inner_markers, _image_placeholder(probe, added_tokens)
    )


def _markers(plain: str, everything: str, added_tokens: Collection[str]) -> tuple[str, ...]:
    """List the added tokens that the template writes, and marker-like text in a plain chat, in order of use."""
    # Vocabularies also add runs of spaces and ordinary words, which are text wherever they stand.
    tokens = any_of(token for token in added_tokens if token in everything and re.search(r"[^\w\s]", token[:-1]))
    found = {*tokens.findall(everything), *MARKER_SHAPE.findall(tokens.sub("\0", plain))}
    return tuple(sorted(found, key=lambda marker: (everything.index(marker), marker)))


def _image_placeholder(probe: FittedTemplate, added_tokens: Collection[str]) -> str | None:
    if "image" not in probe.template.text:
        return None
    texts = [{"type": "text", "text": each} for each in (ASK, ASK_AGAIN)]
    plain, pictured = (probe.render([say("user", [texts[0], *parts, texts[1]])]) for parts in ([], [{"type": "image"}]))
    pattern = any_of(_markers(pictured, pictured, added_tokens))
    usual, found = pattern.findall(plain), list(pattern.finditer(pictured))
    if (count := len(found) - len(usual)) < 1:
        return None
    same_start = shared_length(plain, pictured)
    extra = [each for each in found if each.end() > same_start][:count]
    return pictured[extra[0].start() : extra[-1].end()] if extra else None


def _header(prompt: str, *turns: str) -> TurnHeader:
    return TurnHeader(prompt, shared_length(prompt, *filter(None, turns)))


def _reply_ending(middle: list[str], last: list[str], header: list[str]) -> Ending | None:
    """Work out how a reply ends, from the markers after it in mid-chat, at the chat's end, and after a user's text."""
    if len(last) > 1 and last == header:  # the template appends the generation prompt even when not asked
        last = last[:1]
    if closing := tuple(last[: shared_length(middle, last)]):
        return Ending(closing[-1], closing[-1], closing)
    if last:
        return Ending((middle or last)[0], last[-1], tuple(last))
    return Ending(middle[0], middle[0], (middle[0],), is_next_role=True) if middle else None


def _call_ending(middle: list[str], last: list[str], reply: Ending) -> Ending | None:
    """Work out how a tool call ends, from the markers after the function's name. Most are the call's own syntax."""
    shared = shared_length(middle, last)
    if reply.is_next_role and len(last) == shared < len(middle):
        return Ending(middle[shared], middle[shared], (middle[shared],), is_next_role=True)
    if reply.last in last:
        return reply
    return Ending(last[-1], last[-1], tuple(last)) if last else None
