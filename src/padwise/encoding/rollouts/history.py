"""The few rounds of a chat that can decide what a template writes next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from padwise.encoding.replies.syntax import Delimiters
from padwise.messages.message import REASONING, Message, text_of

Round = tuple[Message, ...]  # an assistant's message, and those that answer it


@dataclass(frozen=True)
class History:
    """The chat's opening and some of its rounds. Their number is bounded, unless it `keeps_all`."""

    opening: tuple[Message, ...]
    reasoning: Delimiters | None  # which a content may hold
    keeps_all: bool = False
    rounds: tuple[Round, ...] = ()

    @classmethod
    def of(cls, messages: Sequence[Message], reasoning: Delimiters | None, *, keeps_all: bool) -> "History":
        starts = [index for index, each in enumerate(messages) if each["role"] == "assistant"]
        history = cls(tuple(messages[: starts[0] if starts else None]), reasoning, keeps_all)
        for start, end in zip(starts, [*starts[1:], None], strict=False):
            history = history.with_round(tuple(messages[start:end]))
        return history

    @property
    def messages(self) -> list[Message]:
        return [*self.opening, *(message for each in self.rounds for message in each)]

    def with_round(self, new: Round) -> "History":
        """Add a round. Templates look at the first result, the last question, and what is left of earlier reasoning."""
        rounds = (*self.rounds, new)
        if self.keeps_all:
            return replace(self, rounds=rounds)
        with_results = [index for index, each in enumerate(rounds) if any(m["role"] == "tool" for m in each)]
        with_questions = [index for index, each in enumerate(rounds) if any(m["role"] == "user" for m in each)]
        with_reasoning = [index for index, each in enumerate(rounds) if self._has_reasoning(each[0])]
        kept = {*with_results[:1], *with_questions[-1:], *with_reasoning[-1:], len(rounds) - 1}
        return replace(self, rounds=tuple(rounds[index] for index in sorted(kept)))

    def _has_reasoning(self, message: Message) -> bool:
        return bool(message.get(REASONING) or (self.reasoning and self.reasoning.closer.strip() in text_of(message)))
