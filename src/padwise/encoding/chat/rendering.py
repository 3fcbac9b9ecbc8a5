"""One chat's content on its way through the template, whole or up to one of its messages."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

from padwise.checkpoint.chat.form import MessageForm
from padwise.checkpoint.chat.template import ChatTemplate
from padwise.checkpoint.chat.tracing import runs_of
from padwise.encoding.annotated_text import Span
from padwise.encoding.chat.anchors import Place, find_anchors, places_of
from padwise.encoding.chat.escaper import ControlTokenEscaper
from padwise.encoding.chat.losses import Dropped, PieceKind, losses_in, parts_in, thoughts_in
from padwise.encoding.chat.turns import AssistantTurn, TurnFinder
from padwise.encoding.control import ControlTokens
from padwise.errors import DroppedReplyError, TemplateError
from padwise.messages.message import Message, text_of
from padwise.records.record import Chat


@dataclass(frozen=True)
class Rendering:
    """A rendered chat with its turns. Its text still has the escaper's placeholders."""

    text: str
    turns: Sequence[AssistantTurn] | None  # None for a prompt in which they cannot be found
    anchors: Mapping[Place, int]
    forged: Sequence[Span] = ()  # control tokens that have a character of content in them
    losses: Collection[Dropped] = frozenset()
    parts: Sequence[tuple[Span, str]] = ()

    def turns_of(self, message: int) -> list[AssistantTurn]:
        return self._by_message[0].get(message, [])

    def losses_of(self, message: int) -> list[Dropped]:
        return self._by_message[1].get(message, [])

    @cached_property
    def _by_message(self) -> tuple[dict[int, list[AssistantTurn]], dict[int | None, list[Dropped]]]:
        turns, losses = defaultdict(list), defaultdict(list)
        for turn in self.turns or ():
            turns[turn.message].append(turn)
        for loss in self.losses:
            losses[loss.message].append(loss)
        return turns, losses


class TracedChat:
    def __init__(
        self, chat: Chat, template: ChatTemplate, form: MessageForm, control: ControlTokens, turns: TurnFinder
    ) -> None:
        self.escaper = escaper = ControlTokenEscaper(control)
        self._messages = [escaper.escape_message(each, index) for index, each in enumerate(form.fit(chat.messages))]
        self._render = partial(
            template.render,
            tools=escaper.escape_tools(form.fit_tools(chat.tools)),
            variables=escaper.escape_variables(chat.variables),
        )
        self._control, self._turns = control, turns

    def prompt_text(self, count: int) -> str:
        """Return what a server gives the model after the first `count` messages."""
        return self._render(self._messages[:count], add_generation_prompt=True)

    def render(self, count: int, *, is_prompt: bool = False) -> Rendering:
        """Render the first `count` messages, and find their turns and losses."""
        messages, render = self._messages[:count], partial(self._render, add_generation_prompt=is_prompt)
        rendered = render(messages, trace=True)
        text, forged = str.__str__(rendered), forged_in(rendered, self._control)
        losses, parts = losses_in(rendered, self.escaper.pieces, count), parts_in(rendered, self.escaper.pieces)
        try:
            anchors = find_anchors(render, messages, text)
            thoughts = thoughts_in(rendered, self.escaper.pieces)
            turns, ending = self._turns.find(_blanked(text, forged), messages, anchors, thoughts)
            if not is_prompt:
                _require_replies(messages, anchors)
        except TemplateError:
            if not is_prompt:
                raise
            return Rendering(text, None, {}, forged, losses, parts)  # a prompt is of use without labels
        if ending and is_prompt:
            return Rendering(text, None, {}, forged, losses, parts)
        if not is_prompt:
            losses |= {Dropped(PieceKind.HEADER, turn.message, True) for turn in turns if not turn.has_header}
        return Rendering(text + ending, turns, anchors, forged, losses, parts)


def forged_in(rendered: str, control: ControlTokens) -> list[Span]:
    """Return the control tokens of a traced text that have a character of content in them."""
    runs = runs_of(rendered)
    ends = [end for _, end, _ in runs]
    spans = (match.span() for match in control.barred_from_users.finditer(rendered))
    return [(a, b) for a, b in spans if (next_run := bisect_right(ends, a)) < len(runs) and runs[next_run][0] < b]


def _blanked(text: str, spans: Sequence[Span]) -> str:
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    parts = (text[start:end] for start, end in pairwise(edges))
    return "".join("\0" * len(part) if index % 2 else part for index, part in enumerate(parts))


def _require_replies(messages: Sequence[Message], anchors: Mapping[Place, int]) -> None:
    """Raise if the template leaves out a whole message of the assistant's, which then cannot be trained."""
    for place in places_of(messages):
        message = messages[place.message]
        is_written = place in anchors or Place(place.message, not place.is_call) in anchors
        if message["role"] == "assistant" and not is_written and (place.is_call or text_of(message).strip()):
            calls = len(message.get("tool_calls", ()))
            remedy = f". Use a template that supports tool calls{', and several in one turn' if calls > 1 else ''}"
            cause = f"the chat template leaves out message {place.message + 1}, the assistant's"
            raise DroppedReplyError(cause + remedy if calls else cause)
