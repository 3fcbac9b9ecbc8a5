"""Learn how a template writes a reply, by rendering a few whose parts can be recognised."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Any, NamedTuple

from padwise.checkpoint.chat.form import ReasoningForm
from padwise.checkpoint.chat.format import ChatFormat
from padwise.checkpoint.chat.matching import any_of
from padwise.checkpoint.chat.probe import ASK, ASK_AGAIN, FUNCTION, REPLY, THOUGHT, VALUE, FittedTemplate, after, say
from padwise.checkpoint.chat.template import ChatTemplate, unless_refused
from padwise.encoding.replies.call_learning import COUNT_KEY, KEY, LIST_KEY, NUMBER, TOOLS, calls_with, learn_calls
from padwise.encoding.replies.pieces import Pieces, leading_space
from padwise.encoding.replies.syntax import Delimiters, ReplySyntax
from padwise.messages.message import REASONING, Message

_SWITCH = re.compile(r"\b(?:\w+_)?(?:think|reason)\w*", re.IGNORECASE)  # a variable that may turn reasoning on or off
_EMPTY_PAIR = re.compile(r"(<([^<>/]+)>)\s*(</\2>)")
_SPLIT_AT = re.compile(r"""split\(\s*(["'])(.+?)\1""")
_SIGNS = 'a <b> & "c" \\ d\n'
_QUESTION = say("user", ASK)
_PLAIN = say("assistant", REPLY)
_CALLING = {**say("assistant", ""), "tool_calls": calls_with({KEY: VALUE})}


class Sample(NamedTuple):
    """A reply as the template writes it, on which to compare two parsers."""

    prompt: str
    reply: str
    tools: Sequence[Any]
    calls: Sequence[Mapping[str, Any]]  # the functions that went into it
    is_hard: bool  # it has a list, and a string with signs that need an escape


def learn_syntax(
    template: ChatTemplate, chat: ChatFormat, pieces: Pieces, stops: Collection[str]
) -> tuple[ReplySyntax, list[Sample]]:
    """Learn the syntax. `stops` are the texts of the tokens at which generation stops."""
    learner = _Learner(template, chat, pieces, stops)
    return learner.learn(), learner.samples()


class _Learner:
    def __init__(self, template: ChatTemplate, chat: ChatFormat, pieces: Pieces, stops: Collection[str]) -> None:
        self._template, self._chat, self._pieces = template, chat, pieces
        self._probe = FittedTemplate(template, chat.form)
        closers = {*chat.reply.closing, chat.reply.middle} if chat.reply else set()
        self._ends = tuple(sorted({*stops, *closers}))
        self._closer, self._end = any_of(closers), any_of(self._ends)
        usual = self._written([])
        names = dict.fromkeys(_SWITCH.findall(template.whole_text))
        switchings = ({name: value} for name in names for value in (True, False))
        # Each generation prompt, with switches that give it.
        self._prompts = {usual: dict[str, bool]()}
        for switches in switchings:
            if pieces.common_start(usual, prompt := self._written([], switches)):  # and not a word to the question
                self._prompts.setdefault(prompt, switches)
        self._whole_header = self._next_message = ""

    def learn(self) -> ReplySyntax:
        thoughtful = next(self._thoughtful_turns(), "")
        turns = [self._written([_PLAIN]), self._written([_CALLING]), thoughtful]
        self._whole_header = self._pieces.common_start(*filter(None, [*self._prompts, *turns]))
        reasoning = self._reasoning(thoughtful)
        for marker in (reasoning.closer.strip(), reasoning.opener.strip()) if reasoning else ():
            if marker and self._whole_header.rstrip().endswith(marker):  # every prompt and every turn has it
                self._whole_header = self._whole_header.rpartition(marker)[0]
        header = self._pieces.from_last_marker(self._whole_header)
        self._next_message = self._find_next_message(header, [thoughtful, self._written([_CALLING | _PLAIN])])
        if reasoning and self._next_message:
            reasoning = replace(reasoning, closer=self._next_message)

        def write_calls(calls: Sequence[Mapping[str, Any]]) -> str:
            text = self._body(self._written([_CALLING | {"tool_calls": calls}]), reasoning)
            before = text.partition(FUNCTION)[0]  # which may have a message for the empty text
            return text[len(before) - len(before.rpartition(self._next_message or "\0")[2]) :]

        writes_calls = FUNCTION in turns[1]
        calls = learn_calls(write_calls, self._pieces, self._next_message) if writes_calls else None
        follows_text = FUNCTION in after(self._written([_CALLING | _PLAIN]), REPLY)
        syntax = ReplySyntax(
            header,
            next(iter(self._prompts)).removeprefix(self._whole_header),
            reasoning,
            tuple(dict.fromkeys(self._around_text(reasoning, thoughtful))),
            calls and replace(calls, follows_text=follows_text),
            self._next_message,
            self._ends,
            (),
        )
        between = (self._pieces.marker.findall(each.text) for each in self._chat.headers.values())
        markers = {*self._chat.markers, *self._ends, *(marker for found in between for marker in found)}
        within = syntax.all_text + syntax.prompt_ending
        turn_markers = tuple(sorted(marker for marker in markers if marker not in within))
        return replace(syntax, turn_markers=turn_markers, has_unreadable_calls=writes_calls and not syntax.calls)

    def samples(self) -> list[Sample]:
        parallel = {"tool_calls": calls_with({KEY: VALUE, COUNT_KEY: NUMBER}, {KEY: REPLY})}
        hard = {"tool_calls": calls_with({KEY: f"{_SIGNS} {VALUE}", LIST_KEY: [VALUE]})}
        replies = [_PLAIN, _CALLING, _CALLING | _PLAIN | parallel, _CALLING | hard]
        turns = [(self._written([each]), each.get("tool_calls", ())) for each in replies]
        turns.append((next(self._thoughtful_turns(), ""), _CALLING["tool_calls"]))
        ending = re.compile(rf"(?:\s*(?:{self._end.pattern}))+|\Z")
        samples = []
        for turn, calls in ((turn, calls) for turn, calls in turns if turn):
            prompt = max(filter(turn.startswith, self._prompts), key=len, default=self._whole_header)
            end = ending.search(turn, _end_of_payload(turn))
            assert end
            reply = turn[len(prompt) : end.end()] + ("" if end[0] else "".join(self._ends[:1]))
            samples.append(
                Sample(
                    prompt,
                    reply,
                    TOOLS,
                    [call["function"] for call in calls if FUNCTION in reply],
                    calls is hard["tool_calls"],
                )
            )
        return samples

    def _written(self, messages: Sequence[Message], switches: Mapping[str, bool] | None = None) -> str:
        """Return what follows the question: these messages or, without any, the generation prompt."""
        tools = TOOLS if any("tool_calls" in each for each in messages) else None
        chat = [_QUESTION, *messages]
        return after(
            unless_refused(lambda: self._probe.render_or_raise(chat, tools, not messages, switches)) or "", ASK
        )

    def _thoughtful_turns(self) -> Iterator[str]:
        """Yield turns that show their reasoning. Some templates write it only under a switch, or only beside calls."""
        form = self._chat.form
        as_field = replace(form, reasoning=dict.fromkeys((False, True), ReasoningForm.FIELD))
        self._probe = FittedTemplate(self._template, form if form.reasoning else as_field)
        for switches in self._prompts.values():
            for turn in (_PLAIN, _CALLING):
                if THOUGHT in (text := self._written([turn | {REASONING: THOUGHT}], switches)):
                    yield text

    def _reasoning(self, thoughtful: str) -> Delimiters | None:
        if not thoughtful:
            return self._stripped_reasoning()
        before, _, rest = thoughtful.partition(THOUGHT)
        opener = before.removeprefix(self._whole_header)
        if not opener.strip():  # every prompt and every turn opens the reasoning
            opener = self._pieces.from_last_marker(before)
        return Delimiters(opener, self._pieces.through_first_marker(re.split(f"{REPLY}|{FUNCTION}", rest)[0]))

    def _stripped_reasoning(self) -> Delimiters | None:
        """Find the markers of a reasoning that the template never writes, but leaves empty, opens or cuts."""

        def is_cut(opener: str, closer: str) -> bool:
            reply = say("assistant", f"{opener}{THOUGHT}{closer}{REPLY}")
            text = self._written([reply, say("user", ASK_AGAIN)])
            return REPLY in text and THOUGHT not in text

        marker = self._pieces.marker
        splits = dict.fromkeys(each[2] for each in _SPLIT_AT.finditer(self._template.whole_text))
        cuts = [each for each in splits if marker.fullmatch(each)]
        pairs = [*(("", each) for each in cuts), *permutations(cuts, 2)]
        opener, closer = next((pair for pair in pairs if is_cut(*pair)), ("", ""))
        if not closer and (empty := _EMPTY_PAIR.search(self._written([_PLAIN]).partition(REPLY)[0])):
            return Delimiters(empty[1], empty[3])
        for prompt in self._prompts:
            ending = self._pieces.from_last_marker(prompt.partition(closer)[0] if closer else prompt)
            is_header = ending.strip() in self._pieces.from_last_marker(self._whole_header.partition(closer or "\0")[0])
            if prompt and not is_header and marker.match(ending):
                opener = ending
                break
        if not closer and (end_tag := opener.strip().replace("<", "</", 1)):
            closer = end_tag if end_tag in self._template.whole_text or self._pieces.control.fullmatch(end_tag) else ""
        opener = opener or closer.replace("/", "", 1)
        return Delimiters(opener, closer) if closer and opener.strip() != closer else None

    def _find_next_message(self, header: str, turns: Sequence[str]) -> str:
        """Return what parts two messages of one turn, or nothing if a turn is one message."""
        for turn in turns if self._pieces.marker.match(header) else ():
            first, is_there, rest = turn.removeprefix(self._whole_header).partition(header)
            closer = re.split(f"{THOUGHT}|{REPLY}", first)[-1]
            is_turn_end = self._chat.reply and self._chat.reply.last in closer
            if is_there and not is_turn_end and re.search(f"{REPLY}|{FUNCTION}", rest):
                return closer + header
        return ""

    def _body(self, turn: str, reasoning: Delimiters | None) -> str:
        """Return a turn's text and calls, without its header, its reasoning and its end."""
        text = turn.removeprefix(self._whole_header)
        if reasoning:
            opener, closer = (re.escape(each.strip()) for each in (reasoning.opener, reasoning.closer))
            text = re.sub(rf"\A\s*(?:{opener})?\s*(?:{THOUGHT})?\s*{closer}", "", text)
        last = _end_of_payload(text)
        last_closers = re.compile(rf"(?:(?:{self._closer.pattern})\s*)+\Z")
        end = last_closers.search(text, last) or self._closer.search(text, last) or self._end.search(text, last)
        return text[: end.start()] if end else text

    def _around_text(self, reasoning: Delimiters | None, thoughtful: str) -> Iterator[Delimiters]:
        calls = self._body(self._written([_CALLING]), reasoning)
        for turn in (self._written([_PLAIN]), thoughtful, self._written([_CALLING | _PLAIN])):
            before, is_there, rest = self._body(turn, reasoning).partition(REPLY)
            if not is_there or THOUGHT in before or (reasoning and before and before == reasoning.opener):
                continue
            if FUNCTION in before:  # the text follows the calls
                before = before.removeprefix(calls) if before.startswith(calls) else ""
            if FUNCTION in rest:
                rest = rest.partition(self._next_message or "\0")[0].removesuffix(calls.lstrip())
                rest = leading_space(rest) if FUNCTION in rest else rest
            yield Delimiters(before, rest)


def _end_of_payload(text: str) -> int:
    return max((found.end() for found in re.finditer(f"{REPLY}|{FUNCTION}|{VALUE}|{NUMBER}", text)), default=0)
