"""Read one reply as it comes. Prose is given out once it is certain, and calls when the reply has ended."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from padwise.checkpoint.chat.matching import shared_length
from padwise.encoding.replies.calls import Call, CallReader, Calls, Ending, Match
from padwise.encoding.replies.literals import unmarked
from padwise.encoding.replies.patterns import Pattern, ReplyPatterns
from padwise.encoding.replies.pieces import leading_space, trailing_space
from padwise.encoding.replies.schemas import Parameters


@dataclass
class Prose:
    """The reasoning or the content. It leaves out the white space that the template writes around it, and no other."""

    parts: list[str] = field(default_factory=list)
    _lead: str = ""  # the template's white space that may still come
    _space: str = ""  # which is held back until it is known whose it is

    def open(self, lead: str) -> None:
        self._lead = lead

    def write(self, text: str, *, is_given: bool = False) -> None:
        """Add some text. What `is_given` was in the prompt, and only uses up the template's white space."""
        same = shared_length(self._lead, text)
        self._lead, text = self._lead[same:] if same == len(text) else "", text[same:]
        if is_given:
            return
        if body := text.rstrip():
            self.parts.append(self._space + body)
            self._space = ""
        self._space += text[len(body) :]

    def close(self, trail: str) -> None:
        self._space = self._space[: len(self._space) - shared_length(self._space[::-1], trail[::-1])]

    def finish(self, *, keeps_blank: bool) -> None:
        if self._space and (self.parts or keeps_blank):
            self.parts.append(self._space)
        self._space = ""


class _UndecidedError(Exception):
    """What the text is depends on what comes next."""


class ReplyParser:
    """A state machine. Each state is a method that reads some of the text, and returns the next state.

    Args:
        tools: The parameters of each tool on offer. If there are none, calls stay text. None if they are not known.
        prompt: The end of the prompt, which may have opened the reasoning or begun the reply. None if it is not known.
        hidden: Tokens to leave out of the prose.
    """

    def __init__(
        self,
        patterns: ReplyPatterns,
        tools: Mapping[str, Parameters] | None,
        prompt: str | None,
        hidden: re.Pattern[str] | None = None,
    ) -> None:
        self._hidden, self.ends_in_call = hidden, False
        self.reasoning, self.content, self.calls = Prose(), Prose(), list[Call]()
        self._patterns, self._syntax, self._tools = patterns, patterns.syntax, tools
        self._call_patterns = patterns.calls if tools is None or tools else None
        self._ending: Ending | None = None
        self._state: Callable[[], None] = self._at_start
        self._text, self._at, self._is_first_text = "", 0, True
        self._held: list[str] | None = None  # all that follows the head of a call
        if prompt is None and self._syntax.reasoning and not self._syntax.next_message:
            self._state = self._without_prompt
        elif prompt and (start := patterns.last_turn_start.search(prompt)):
            self._text = prompt[start.end() :]
        elif prompt and patterns.reasoning_opener.fullmatch(prompt.strip()):  # only the prompt's end was given
            self._text = prompt
        self._given = len(self._text)  # how much of the text is the prompt's

    def feed(self, text: str) -> None:
        if self._held is not None:
            self._held.append(text)
            return
        done = max(self._at - 1, 0)  # One character stays, to show whether a line begins.
        self._text, self._given, self._at = self._text[done:] + text, max(self._given - done, 0), self._at - done
        try:
            while True:
                self._state()
        except _UndecidedError:
            pass

    def finish(self, ending: Ending) -> None:
        """Read the rest. A reply that has a stop token at its end has stopped, whatever `ending` says."""
        self._text += "".join(self._held or ())
        if end := self._patterns.end.search(self._text, max(self._at, self._given)):
            self._text, ending = self._text[: end.start()], Ending.STOPPED if end["stop"] else ending
        self._ending = ending
        while self._at < len(self._text):
            self._state()
        if ending is Ending.STOPPED and self._syntax.texts:
            self.content.close(leading_space(self._syntax.texts[0].closer))
        self.reasoning.finish(keeps_blank=False)
        self.content.finish(keeps_blank=not self.calls and not self.reasoning.parts)

    def _without_prompt(self) -> None:
        """Decide whether the prompt opened the reasoning: by the reply's own markers, or else by the usual prompt."""
        patterns, syntax = self._patterns, self._syntax
        if self._ending is None:
            self._held = []
            raise _UndecidedError
        self._state = self._at_start
        usual = patterns.syntax.reasoning
        is_opened = bool(
            usual and usual.opener.strip() and syntax.prompt_ending.rstrip().endswith(usual.opener.strip())
        )
        closer = patterns.reasoning_closer.search(self._text)
        head = self._call_patterns and self._call_patterns.head_after_text.search(self._text)
        is_closed = closer and (is_opened or not head or closer.start() < head.start())
        if is_closed or (is_opened and self._ending is not Ending.STOPPED and not (head and not head.start())):
            opener = patterns.reasoning_opener.match(self._text, len(leading_space(self._text)))
            self._state = self._at_start if opener else self._in_reasoning

    def _at_start(self) -> None:
        """Read what opens a message, or what follows the reasoning."""
        patterns, syntax = self._patterns, self._syntax
        start = self._at + len(leading_space(self._text[self._at :]))
        if self._call_patterns and (head := self._match(self._call_patterns.head, start)):
            return self._read_calls(head)
        if syntax.reasoning and (opener := self._match(patterns.reasoning_opener, start)):
            if self.reasoning.parts:
                self.reasoning.write("\n")
            self.reasoning.open(trailing_space(syntax.reasoning.opener))
            self._at, self._state = opener.end(), self._at_start_of_reasoning
        elif header := self._match(patterns.header, start):  # which some prompts leave to the model
            self._at = header.end()
        elif closer := self._match(patterns.reasoning_closer, start):
            self._at, self._is_first_text = closer.end(), False
        else:
            opener = self._match(patterns.text_opener, start)
            around = syntax.texts[:1] if self._is_first_text else syntax.texts
            self.content.open(max((trailing_space(each.opener) for each in around), key=len, default=""))
            self._at, self._state = opener.end() if opener else self._at, self._in_text
        return None

    def _at_start_of_reasoning(self) -> None:
        """Pass over a second opener, which a model may write after the one in its prompt."""
        start = self._at + len(leading_space(self._text[self._at :]))
        if self._at <= self._given and (opener := self._match(self._patterns.reasoning_opener, start)):
            self._at = opener.end()
        self._state = self._in_reasoning

    def _in_reasoning(self) -> None:
        patterns, reasoning = self._patterns, self._syntax.reasoning
        assert reasoning
        heads = [self._call_patterns.head_after_text] if self._call_patterns else []
        closer = patterns.reasoning_closer.search(self._text, self._at, partial=self._ending is None)
        if closer and not closer.partial:
            self._write(self.reasoning, closer.start())
            self.reasoning.close(leading_space(reasoning.closer))
            self._at, self._state, self._is_first_text = closer.end(), self._at_start, False
        elif self._ending is None:
            self._write(self.reasoning, self._first_of(patterns.reasoning_closer, patterns.end, *heads)[1].start())
            raise _UndecidedError
        elif (head := heads and heads[0].search(self._text, self._at)) and self._ends_in_calls(head):
            self._write(self.reasoning, head.start())
            self.reasoning.close(leading_space(reasoning.closer))
            self._read_calls(head)
        else:
            self._write(self.reasoning, len(self._text))

    def _ends_in_calls(self, head: Match) -> bool:
        """Tell whether a model went from its reasoning to its calls without closing it. A draft is no call."""
        found = self._calls_from(head)
        return self._ending is Ending.STOPPED and bool(found.calls) and not self._text[found.end :].strip()

    def _in_text(self) -> None:
        patterns = self._patterns
        heads = [self._call_patterns.head_after_text] if self._call_patterns else []
        ends = [patterns.end] if self._ending is None else []
        pattern, found = self._first_of(patterns.next_message, patterns.text_closer, *heads, *ends)
        self._write(self.content, found.start() if found else len(self._text))
        if not found:
            return
        if self._may_grow(found):
            raise _UndecidedError
        if pattern in heads:
            self._read_calls(found)
        else:
            self.content.close(max((leading_space(each.closer) for each in self._syntax.texts), key=len, default=""))
            self._at, self._state = found.end(), self._at_start

    def _after_calls(self) -> None:
        start = self._at + len(leading_space(self._text[self._at :]))
        stop = self._patterns.stop.match(self._text, start)  # which some templates write between two calls
        if found := self._patterns.next_message.match(self._text, start):
            self._at, self._state = found.end(), self._at_start
        elif found := self._call_patterns and self._call_patterns.head.match(self._text, stop.end() if stop else start):
            self._read_calls(found)
        elif start == len(self._text):
            self._at = start
        else:
            opener = self._patterns.text_opener.match(self._text, start)
            self._at, self._state = opener.end() if opener else self._at, self._in_text

    def _read_calls(self, head: Match) -> None:
        assert self._call_patterns
        if self._ending is None:
            self._held = []
            raise _UndecidedError
        found = self._calls_from(head)
        if not self._call_patterns.is_marked and not found.is_followed_by_malformed and self._text[found.end :].strip():
            found = Calls([], head.start(), True)  # a text that begins like a call, and goes on
        if found.calls:
            self._write(self.content, head.start() if self._state == self._in_text else self._at)
            self.content.close(max((leading_space(each.closer) for each in self._syntax.texts), key=len, default=""))
            self.calls += [call for call in found.calls if call.end > self._given]
            self._at, self._state, self.ends_in_call = found.end, self._after_calls, True
        if found.is_followed_by_malformed:  # Whatever looks like a call from here on may be within one of its strings.
            if self._state == self._at_start:
                self.content.open(
                    max((trailing_space(each.opener) for each in self._syntax.texts), key=len, default="")
                )
            self._write(self.content, len(self._text))

    def _calls_from(self, head: Match) -> Calls:
        assert self._call_patterns
        assert self._ending
        return CallReader(self._call_patterns, self._tools, self._text, self._ending).read(head)

    def _match(self, pattern: Pattern, start: int) -> Match | None:
        """Match at one place, and raise `_UndecidedError` if more text could change the answer."""
        if self._ending is None and start == len(self._text):
            raise _UndecidedError
        found = pattern.match(self._text, start, partial=self._ending is None)
        if found and self._may_grow(found):
            raise _UndecidedError
        return found

    def _first_of(self, *patterns: Pattern) -> tuple[Pattern, Match]:
        """Return the earliest match with its pattern. Before the end there is always one, if only an empty partial."""
        found = ((each, each.search(self._text, self._at, partial=self._ending is None)) for each in patterns)
        matches = [(each, match) for each, match in found if match]
        return min(matches, key=lambda pair: (pair[1].start(), not self._may_grow(pair[1])), default=(None, None))

    def _may_grow(self, found: Match) -> bool:
        return self._ending is None and (found.partial or found.end() == len(self._text))

    def _write(self, prose: Prose, end: int) -> None:
        """Give the text up to `end` to the reasoning or the content."""
        own = min(max(self._given, self._at), end)
        prose.write(unmarked(self._text[self._at : own]), is_given=True)
        text = self._text[own:end]
        prose.write(unmarked(self._hidden.sub("", text) if self._hidden else text))
        self._at, self.ends_in_call = end, self.ends_in_call and not text.strip()
