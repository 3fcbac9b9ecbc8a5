"""What a template writes between one reply and the next: the end of the turn, the new messages, and a prompt.

The sampled reply never goes through the template. A stand-in does, and all up to its end is thrown away.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from padwise.checkpoint.chat.probe import FUNCTION, REPLY, RESULT, say
from padwise.checkpoint.chat.template import unless_refused
from padwise.encoding.annotated_text import SECRET, AnnotatedText
from padwise.encoding.record_encoder import RecordEncoder
from padwise.encoding.replies.call_learning import KEY, TOOLS, calls_with
from padwise.encoding.rollouts.history import History
from padwise.errors import TemplateError
from padwise.messages.message import Message
from padwise.records.record import Chat

_LAST_WORDS = f"{SECRET}3"  # of the stand-in for the reply


class Bridge(NamedTuple):
    """A rendered chat whose last reply is a stand-in."""

    annotated: AnnotatedText
    said: int  # where the stand-in's own words end
    closed: int  # where its turn ends, after the token at which a model would stop
    has_call: bool

    @property
    def ending(self) -> str:
        return self.annotated.text[self.said : self.closed]

    @property
    def rest(self) -> str:
        return self.annotated.text[self.closed :]


class Bridges:
    """Writes the bridges of one model."""

    def __init__(self, encoder: RecordEncoder) -> None:
        self.encoder, self._replies = encoder, encoder.replies

    def render(self, chat: Chat, earlier: Sequence[Message], reply: Message, new: Sequence[Message]) -> Bridge:
        """Render what follows a reply. `chat` gives the tools and the variables."""
        before = [self._stand_in(each, REPLY) if each["role"] == "assistant" else each for each in earlier]
        messages = [*before, self._stand_in(reply, _LAST_WORDS), *new]
        annotated = self.encoder.plan(replace(chat, messages=messages), training=False).texts[0]
        text, ends = annotated.text, self._replies.syntax.ends
        if (said := text.rfind(_LAST_WORDS)) < 0:
            raise TemplateError("the chat template leaves out the assistant's reply, so nothing can follow it")
        said += len(_LAST_WORDS)
        closed = next((end for _, end in annotated.trained or () if end >= said), None)
        if closed is None:
            found = [(text.index(each, said), each) for each in ends if each in text[said:]]
            closed = min(found)[0] + len(min(found)[1]) if found else said
        return Bridge(annotated, said, closed, "tool_calls" in reply)

    def start_after(self, bridge: Bridge, sampled: str, *, has_stopped: bool, ends_in_call: bool) -> int:
        """Return where in the bridge to go on from, after a reply whose text is `sampled`."""
        pieces, ends = self._replies.pieces.split(bridge.ending), self._replies.syntax.ends
        last = pieces[-1] if pieces else ""
        if has_stopped:  # Any stop token closes a turn, but one that opens the next cannot stand for another.
            is_missing = not sampled.endswith(last) and (last in self._openers or sampled.endswith(self._openers))
            return bridge.closed - (len(last) if is_missing else 0)
        if bridge.has_call and not ends_in_call:  # The closers of a call must not complete one that is cut off.
            pieces = pieces[next((n for n, each in enumerate(pieces) if each in ends), len(pieces)) :]
        # The template closes the turn, from the last of its closing pieces that the model wrote.
        written = sampled.rstrip()
        marks = [n + 1 for n, each in enumerate(pieces) if each.strip() and written.endswith(each)]
        if ends_in_call and not marks:
            marks = [n for n, each in enumerate(pieces) if each in ends][:1]
        remaining = "".join(pieces[marks[-1] if marks else 0 :])
        return bridge.closed - len(remaining.removeprefix(sampled[len(written) :]))

    def ids_from(self, bridge: Bridge, start: int) -> list[int]:
        """Tokenize the bridge from `start` on, as it is tokenized within the whole chat."""

        def tokens_from(first: int) -> Any:
            annotated = bridge.annotated
            spelled = tuple((a - first, b - first) for a, b in annotated.spelled if a >= first)
            return self.encoder.pipeline.tokenize([AnnotatedText(annotated.text[first:], spelled, is_chat=True)])[0]

        context = bridge.said - len(_LAST_WORDS)
        tokens = tokens_from(context)
        index, starts_before = tokens.locate(start - context)
        ids: list[int] = tokens.ids
        # A marker may swallow the white space after it. Any other token that spans the seam is made anew.
        if starts_before and ids[index] not in self.encoder.control.ids.values():
            return list(tokens_from(start).ids)
        return ids[index + starts_before :]

    @cached_property
    def counts_turns(self) -> bool:
        """Whether the template numbers its turns or its calls, so that a bridge depends on the whole chat."""
        talk: list[Message] = [say("assistant", REPLY), say("user", RESULT)]
        has_calls = self._replies.syntax.calls is not None
        rounds = [self._using_tools(n, 1) if has_calls and n % 4 < 3 else talk for n in range(8)]
        for count in (6, 7):  # before a result, and before a question
            whole = [say("user", RESULT), *(message for each in rounds[:count] for message in each)]
            if self._probe(whole, rounds[count]) != self._probe(
                History.of(whole, None, keeps_all=False).messages, rounds[count]
            ):
                return True
        return False

    @cached_property
    def _openers(self) -> tuple[str, ...]:
        """The stop tokens that open the next turn, and so must be there whichever one the model stopped at."""
        chat = self._replies.format
        openers = {each.last for each in (chat.reply, chat.call) if each and each.is_next_role}
        calls = self._replies.syntax.calls
        if chat.call and chat.call != chat.reply and calls and calls.is_parallel:
            between_results = self._probe([say("user", REPLY)], self._using_tools(0, 2)).split(RESULT)[1:2]
            openers.update(chat.call.last for text in between_results if chat.call.last in text)
        return tuple(openers)

    def _probe(self, earlier: Sequence[Message], last: Sequence[Message]) -> str:
        chat = Chat([], TOOLS if "tool_calls" in last[0] else None, add_generation_prompt=True)
        bridge = unless_refused(lambda: self.render(chat, earlier, last[0], last[1:]))
        return bridge.rest if bridge else ""

    @staticmethod
    def _using_tools(number: int, count: int) -> list[Message]:
        calls = [call | {"id": f"probe{number}id{n}"} for n, call in enumerate(calls_with(*[{KEY: REPLY}] * count))]
        results = [{**say("tool", RESULT), "tool_call_id": call["id"], "name": FUNCTION} for call in calls]
        return [{**say("assistant", ""), "tool_calls": calls}, *results]

    def _stand_in(self, reply: Message, words: str) -> Mapping[str, Any]:
        """Return a message that any template takes, with the names and the ids that the results may refer to."""
        syntax = self._replies.syntax.calls
        if not (calls := reply.get("tool_calls")):
            return say("assistant", words)
        calls = calls if syntax is None or syntax.is_parallel else calls[:1]
        written = [
            {**call, "function": {"name": call["function"]["name"], "arguments": {KEY: words}}} for call in calls
        ]
        return {**say("assistant", ""), "tool_calls": written}
