"""Find the assistant's turns in a rendered chat: from where generation starts, through the token that stops it."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from padwise.checkpoint.chat.format import ChatFormat, Ending, TurnHeader
from padwise.checkpoint.chat.matching import any_of, shared_length
from padwise.encoding.annotated_text import Span
from padwise.encoding.chat.anchors import Place
from padwise.errors import TemplateError
from padwise.messages.message import Message, text_of


class AssistantTurn(NamedTuple):
    """One message of the assistant's. It is two turns if the template writes its text after its calls' results."""

    message: int
    span: Span
    context_end: int  # where the text of the message before it ends
    has_header: bool
    has_real_end: bool  # it ends as it would if it were the last, or with a token that stops generation


class TurnFinder:
    """Finds the assistant's turns. Generation ends at `stops`, which are a best guess unless `stops_known`."""

    def __init__(self, chat: ChatFormat, stops: Collection[str], *, stops_known: bool) -> None:
        self._chat = chat
        self._stops = frozenset(stops)
        self._stops_known = stops_known
        self._marker = any_of({*chat.markers, *stops})
        self._headers = {role: self._tails(header) for role, header in chat.headers.items()}
        self._endings = {False: chat.reply, True: chat.call or chat.reply}
        self._real_ends = {is_call: (*stops, *(end.closing if end else ())) for is_call, end in self._endings.items()}
        self._closers = {
            is_call: {marker for end in ends if end and self._can_end(end) for marker in (end.middle, end.last)}
            for is_call, ends in ((False, [chat.reply]), (True, [chat.reply, chat.call]))
        }

    def for_format(self, chat: ChatFormat) -> "TurnFinder":
        return TurnFinder(chat, self._stops, stops_known=self._stops_known)

    def find(
        self, text: str, messages: Sequence[Message], anchors: Mapping[Place, int], thoughts: Mapping[int, int]
    ) -> tuple[list[AssistantTurn], str]:
        """Return the turns, and the marker to append if the last turn lacks its end.

        `thoughts` says where the reasoning of a message starts.
        """
        ordered = sorted(anchors.items(), key=lambda item: item[1])
        turns: list[AssistantTurn] = []
        at, previous_role, start, has_header, appended, runs_on = 0, "user", None, True, "", False
        for number, (place, anchor) in enumerate(ordered):
            message = messages[place.message]
            if message["role"] != "assistant":
                at, previous_role = anchor, message["role"]
                continue
            if start is None:
                start, has_header = self._opening(text, at, anchor, previous_role, place, message, thoughts)
                if runs_on:  # the turn before takes what stands between them
                    turns[-1] = turns[-1]._replace(span=(turns[-1].span[0], start))
            following, limit = ordered[number + 1] if number + 1 < len(ordered) else (None, len(text))
            if following and following.message == place.message:
                continue

            is_call = bool(message.get("tool_calls"))
            end = self._end(text, anchor, limit, is_call=is_call, is_last=following is None)
            runs_on = end is None and following is not None and messages[following.message]["role"] == "assistant"
            if end is None and not runs_on:
                ending = self._endings[is_call]
                if following or not (ending and ending.is_next_role and self._can_end(ending)):
                    raise TemplateError(
                        f"the chat template puts no stop token or closing marker after message {place.message + 1}, "
                        "so a model could not learn to stop. End assistant turns with the EOS token in the template"
                    )
                appended = ending.last
                end = len(text) + len(appended)
            end = end or anchor
            has_real_end = runs_on or bool(appended) or text.endswith(self._real_ends[is_call], start, end)
            turns.append(AssistantTurn(place.message, (start, end), at, has_header, has_real_end))
            at, previous_role, start = end, "assistant", None
        return turns, appended

    def _opening(
        self,
        text: str,
        at: int,
        anchor: int,
        previous_role: str,
        place: Place,
        message: Message,
        thoughts: Mapping[int, int],
    ) -> tuple[int, bool]:
        """Find where a turn starts, and whether the template marks that."""
        thought = thoughts.get(place.message, -1)
        has_thought = at <= thought < anchor
        found = self._start(text, at, thought if has_thought else anchor, previous_role, message)
        if found is not None or has_thought:
            return thought if found is None else found, True
        if place.is_call:
            return at, False
        raise TemplateError(
            f"the start of message {place.message + 1} cannot be found in what the chat template renders"
        )

    def _can_end(self, ending: Ending) -> bool:
        """Tell whether an ending can end a turn. The next role's marker can only if generation stops on it."""
        return not ending.is_next_role or ending.last in self._stops or not self._stops_known

    def _tails(self, header: TurnHeader) -> list[TurnHeader]:
        """List the header, then ever shorter tails and heads of it, for turns unlike those it was learned from."""
        cuts = sorted({0, *(edge for marker in self._marker.finditer(header.text) for edge in marker.span())})
        tails = [
            TurnHeader(header.text[cut:], header.shared - cut)
            for cut in cuts
            if header.text[cut : header.shared].strip()
        ]
        # A prompt may close the reasoning at once, as in <think></think>, where a turn that has some does not.
        heads = [TurnHeader(header.text, cut) for cut in cuts if cut < header.shared and header.text[:cut].strip()]
        return [*(tails or [header]), *reversed(heads)]

    def _start(self, text: str, at: int, anchor: int, previous_role: str, message: Message) -> int | None:
        """Find where the generation prompt and the rendered turn stop agreeing."""
        for role in (previous_role, "user"):
            for header in self._headers.get(role, ()):
                found = text.find(header.text[: header.shared], at, anchor)
                if found >= 0 and header.shared == len(header.text):
                    return found + header.shared
                if found >= 0:
                    agreed = shared_length(header.text, text[found : min(found + len(header.text), anchor)])
                    # <think> and </think> agree on one character, and on no token.
                    cut = (m.start() for m in self._marker.finditer(header.text) if m.start() < agreed < m.end())
                    return found + next(cut, agreed)
        if previous_role == "assistant":
            return at
        content = text_of(message).strip()
        if content and text.endswith(content, at, anchor):  # a turn with no header
            return anchor - len(content)
        return None

    def _end(self, text: str, anchor: int, limit: int, *, is_call: bool, is_last: bool) -> int | None:
        """Find a turn's end: after the first stop token, or failing that, after the turn's closing marker."""
        closed = None
        for marker in self._marker.finditer(text, anchor, limit):
            if marker[0] in self._stops:
                return marker.end()
            if closed is None and marker[0] in self._closers[is_call]:
                closed = marker.end()
                if not is_last:
                    break
        return closed
