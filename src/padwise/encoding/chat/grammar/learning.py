"""Learn a template's grammar, by encoding small chats as padwise does and reading what stands between their texts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, product, takewhile
from typing import Any, NamedTuple

from padwise.checkpoint.chat.format import ChatFormat
from padwise.checkpoint.chat.matching import any_of, shared_length
from padwise.checkpoint.chat.probe import ASK, FUNCTION, REPLY, RESULT, SYSTEM, THOUGHT, VALUE, returning, say
from padwise.encoding.annotated_text import AnnotatedText
from padwise.encoding.chat.grammar.graph import (
    END,
    PROMPT_END,
    START,
    Atom,
    Boundary,
    Departure,
    Grammar,
    Slot,
    TemplateSegment,
)
from padwise.encoding.chat.renderer import ChatRenderer
from padwise.errors import RecordError, TemplateTimeoutError
from padwise.messages.message import REASONING
from padwise.records.record import Chat

SYSTEM_SLOT, USER_SLOT, TOOLS_SLOT, RESULT_SLOT = map(Slot, ("system", "user", "tools", "result"))
REPLY_SLOT, THOUGHT_SLOT, CALL_SLOT = (Slot(kind, is_trained=True) for kind in ("reply", "thought", "call"))

_SLOT_OF = {SYSTEM: SYSTEM_SLOT, ASK: USER_SLOT, REPLY: REPLY_SLOT, THOUGHT: THOUGHT_SLOT}
_CONTENT = re.compile(f"({'|'.join(_SLOT_OF)})")
_SWITCH = re.compile(r"(?<![\w.'\"])(\w*(?:thinking|reasoning))(?= is (?:not |un)?defined| *\| *default| *-?%})")
THINK_TAGS = ("<think>", "</think>")

_KINDS = {"text": "string", "number": "integer"}
_PROPERTIES: dict[str, dict[str, Any]] = {key: {"type": kind, "description": VALUE} for key, kind in _KINDS.items()}
_PROPERTIES["text"] |= {"enum": [VALUE], "default": VALUE}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["text"]}
_TOOLS = [{"type": "function", "function": {"name": FUNCTION, "description": VALUE, "parameters": _SCHEMA}}] * 2


class _Item(NamedTuple):
    """An atom or a slot, and where it stands in a rendered chat."""

    value: Atom | Slot
    start: int
    end: int


def learn_grammar(
    renderer: ChatRenderer, chat: ChatFormat, control: Mapping[str, int], special: frozenset[int], whole_text: str
) -> Grammar:
    """Learn a template's grammar. Of the `control` tokens, only the `special` ones are barred from all content."""
    switches = sorted(set(_SWITCH.findall(whole_text)))
    variables = [None, *({name: is_on} for name in switches for is_on in (True, False))]
    learner = _Learner(chat, control)

    def learn(chats: Iterator[tuple[list[Any], bool]], tools: Sequence[Any] | None) -> None:
        for (messages, is_prompt), each in product(chats, variables):
            if text := _rendered(renderer, Chat(messages, tools, each, add_generation_prompt=is_prompt)):
                learner.read(text, is_prompt=is_prompt, has_tools=tools is not None)

    learn(_plain_chats(), None)
    structure = learner.markers()
    learn(_tool_chats(), _TOOLS)
    grammar = learner.grammar
    _let_replies_follow_prompts(grammar, learner)
    _let_system_turn_be_absent(grammar)
    _mark_headers(grammar)
    _free_markers(grammar, learner.markers() - structure, special)
    return grammar


def turn_openings(grammar: Grammar) -> set[tuple[Atom, ...]]:
    """Return what starts a user's turn or the assistant's, and so shows that a sequence is a chat."""
    replies = {
        segment.atoms[segment.header : max(min(segment.starts).atoms, segment.header + 1)]
        for segment in _replies(grammar)
    }
    return {*replies, _user_header(grammar)} - {()}


def _replies(grammar: Grammar) -> list[TemplateSegment]:
    return [segment for segment in grammar.between(USER_SLOT, REPLY_SLOT) if segment.starts]


def _plain_chats() -> Iterator[tuple[list[Any], bool]]:
    """Yield small chats without tools, each with whether it is a prompt."""
    system, ask, reply = say("system", SYSTEM), say("user", ASK), say("assistant", REPLY)
    reasoned = reply | {REASONING: THOUGHT}
    for messages in ([ask, reply, ask, reply], [system, ask, reply], [ask, reasoned, ask, reasoned], [ask, ask, reply]):
        yield messages, False
    for messages in ([ask, reply, reply], [ask, reply, ask], [system, reply, ask, reply], [ask, system, reply]):
        yield messages, False
    yield [system, system, ask, reply], False
    yield [ask], True


def _tool_chats() -> Iterator[tuple[list[Any], bool]]:
    system, ask, reply = say("system", SYSTEM), say("user", ASK), say("assistant", REPLY)

    def calling(*arguments: Mapping[str, Any], **more: str | None) -> dict[str, Any]:
        calls = [{"type": "function", "function": {"name": FUNCTION, "arguments": each}} for each in arguments]
        message = say("assistant", "") | {"tool_calls": calls} | more
        return {key: value for key, value in message.items() if value is not None}  # the renderer would write "null"

    result = returning(RESULT, call_id=None)
    thought = {REASONING: THOUGHT}
    yield [system, ask, reply], False
    yield [ask, calling({"text": VALUE}, {"number": 1}), result, result, reply], False
    for call in (
        calling({}),
        calling({"text": VALUE, "number": 1}, **thought),
        calling({"text": VALUE}, content=REPLY),
    ):
        yield [ask, call], False
        yield [ask, call, result, call, result, reply | thought], False
        yield [ask, call, result, call, result, reply, ask, call, result, ask, reply], False
    # Some templates write an empty text before a call, and nothing where there is no text at all.
    for call in (calling({}, content=None), calling({}, content=None, **thought)):
        yield [ask, call, result, call, result, reply], False
    yield [ask, calling({}), result, result, reply], False  # for a template that writes only one call in a turn
    yield [ask, calling({}), ask, reply], False
    yield [ask, calling({}), result], False
    yield [ask, calling({}), result], True


def _rendered(renderer: ChatRenderer, chat: Chat) -> AnnotatedText | None:
    """Render a chat, or return None if the template refuses it, as many do with tools or two turns of one role."""
    try:
        return renderer.render(chat)[0]
    except TemplateTimeoutError:
        raise
    except RecordError:
        return None


class _Learner:
    def __init__(self, chat: ChatFormat, control: Mapping[str, int]) -> None:
        self.grammar = Grammar({token_id: text for text, token_id in control.items()})
        self._control, self._marker = control, any_of({*control, *chat.markers})
        self._chat = chat
        self._words: set[str] = set()  # those that the template writes between the turns of a plain chat

    def atom(self, text: str) -> Atom:
        return self._control.get(text, text)

    def markers(self) -> frozenset[int]:
        return frozenset(atom for segment in self.grammar.segments for atom in segment.atoms if isinstance(atom, int))

    def read(self, chat: AnnotatedText, *, is_prompt: bool, has_tools: bool) -> None:
        if ASK not in chat.text or (chat.trained is None and not is_prompt):
            return
        self.grammar.samples.append((chat.text, is_prompt))
        size, turns = len(chat.text), chat.trained or ()
        items = [_Item(START, 0, 0), *self._items(chat, has_tools), _Item(PROMPT_END if is_prompt else END, size, size)]
        slots = [index for index, item in enumerate(items) if isinstance(item.value, Slot)]
        for first, last in pairwise(slots):
            self._add(chat.text, items[first], items[first + 1 : last], items[last], turns)

    def _add(
        self, text: str, before: _Item, inside: Sequence[_Item], after: _Item, turns: Sequence[tuple[int, int]]
    ) -> None:
        source, target = before.value, after.value
        assert isinstance(source, Slot)
        assert isinstance(target, Slot)
        if source == target and not inside:
            return
        atoms = tuple(item.value for item in inside if not isinstance(item.value, Slot))
        if target == END and source.is_trained and self._is_appended(text):
            self.grammar.connect(source, atoms[:-1], END, Departure.TEMPLATE_HAS_NO_ENDING).ending = len(atoms) - 1
        segment = self.grammar.connect(source, atoms, target)
        newlines = tuple(text.count("\n", one.end, other.start) for one, other in pairwise([*inside, after]))
        segment.newlines = tuple(map(min, newlines, segment.newlines or newlines))
        segment.may_run_on |= any(start <= before.start and after.end <= end for start, end in turns) and target != END
        for start, end in turns:
            if source.is_trained and before.end <= end <= after.start:
                segment.ending = sum(item.end <= end for item in inside)
            if target.is_trained and before.end <= start <= after.start:
                passed = [before, *(item for item in inside if item.end <= start)]
                segment.starts.add(Boundary(len(passed) - 1, text.count("\n", passed[-1].end, start)))
        if segment.starts:  # or with the content, which leaves the rest to a generation prompt
            segment.starts.add(Boundary(len(atoms), newlines[-1] if atoms else 0))

    def _is_appended(self, text: str) -> bool:
        """Tell whether padwise gave the chat an ending that the template leaves to the next turn."""
        endings = [ending for ending in (self._chat.reply, self._chat.call) if ending and ending.is_next_role]
        return any(text.endswith(ending.last) for ending in endings)

    def _items(self, chat: AnnotatedText, has_tools: bool) -> Iterator[_Item]:
        text, turns = chat.text, chat.trained or ()
        markers = {match.span(): match[0] for match in self._marker.finditer(text)}
        contents = {match.span(): match[0] for match in _CONTENT.finditer(text)}
        cuts = sorted({0, len(text), *(edge for span in (*markers, *contents, *turns) for edge in span)})
        first_turn, first_ask = min((start for start, _ in turns), default=len(text)), text.index(ASK)
        if not has_tools:
            self._words |= set(self._marker.sub(" ", _CONTENT.sub(" ", text[first_ask:])).split())
        for start, end in pairwise(cuts):
            if (start, end) in markers:
                yield _Item(self.atom(markers[start, end]), start, end)
            elif (start, end) in contents:
                yield _Item(_SLOT_OF[contents[start, end]], start, end)
            elif not has_tools:
                yield from self._text_items(text, start, end, SYSTEM_SLOT)
            elif any(first <= start < last for first, last in turns):
                yield from self._text_items(text, start, end, CALL_SLOT)
            else:
                is_offer = start < first_turn or (FUNCTION in text[start:end] and "description" in text[start:end])
                yield from self._text_items(text, start, end, TOOLS_SLOT if is_offer else RESULT_SLOT)

    def _text_items(self, text: str, start: int, end: int, slot: Slot) -> Iterator[_Item]:
        """Yield words that stand between all turns as atoms, and other text, such as a system prompt, as a slot."""
        words = [
            _Item(match[0], start + match.start(), start + match.end())
            for match in re.finditer(r"\S+", text[start:end])
        ]
        if slot in (SYSTEM_SLOT, RESULT_SLOT) and (role := re.match(r"\s*([^\W\d]+:?)(\n|\s*$)", text[start:end])):
            self._words.add(role[1])
        leading = list(takewhile(lambda word: word.value in self._words, words))
        rest = words[len(leading) :]
        may_open_turn = slot in (SYSTEM_SLOT, TOOLS_SLOT, RESULT_SLOT) and _CONTENT.match(text, end)
        trailing = list(takewhile(lambda word: word.value in self._words, rest[::-1]))[::-1] if may_open_turn else []
        yield from leading
        if rest := rest[: len(rest) - len(trailing)]:
            yield _Item(slot, rest[0].start, rest[-1].end)
        yield from trailing


def _let_replies_follow_prompts(grammar: Grammar, learner: _Learner) -> None:
    """Admit what a model writes after a generation prompt, though the template may render it otherwise."""
    opening, closing = map(learner.atom, THINK_TAGS)
    thinks = isinstance(closing, int)
    for prompt in [segment for segment in grammar.segments if segment.target == PROMPT_END]:
        size, start = len(prompt.atoms), Boundary(len(prompt.atoms), prompt.newlines[-1] if prompt.newlines else 0)
        is_open = prompt.atoms[-1:] == (opening,)
        turns = [
            segment
            for segment in grammar.edges[prompt.source]
            if segment.starts and segment.atoms[:size] == prompt.atoms
        ]
        if is_open:
            turns.append(grammar.connect(prompt.source, prompt.atoms, THOUGHT_SLOT))
        elif not turns:
            turns.append(grammar.connect(prompt.source, prompt.atoms, REPLY_SLOT))
        if thinks and not is_open and closing not in prompt.atoms:
            turns.append(grammar.connect(prompt.source, (*prompt.atoms, opening), THOUGHT_SLOT))
        for segment in turns:
            segment.starts.add(start)
        if thinks or is_open:
            grammar.connect(THOUGHT_SLOT, (closing,), REPLY_SLOT).may_run_on = True


def _user_header(grammar: Grammar) -> tuple[Atom, ...]:
    """Return the atoms that open a user's turn. Where the next role's marker ends a reply, that is the header."""
    following = grammar.between(REPLY_SLOT, USER_SLOT)[:1]
    return next((segment.atoms[segment.ending or 0 :] or segment.atoms[-1:] for segment in following), ())


def _let_system_turn_be_absent(grammar: Grammar) -> None:
    """Admit a chat without the default system turn, which tools with templates of their own leave out."""
    header = _user_header(grammar)
    if header and not grammar.between(START, USER_SLOT):
        for segment in grammar.between(START, SYSTEM_SLOT):
            marker = next(
                (index for index, atom in enumerate(segment.atoms) if atom == header[0]), len(segment.atoms) - 1
            )
            grammar.connect(START, (*segment.atoms[: max(marker, 0)], *header), USER_SLOT, Departure.NO_SYSTEM_TURN)


def _mark_headers(grammar: Grammar) -> None:
    """Mark where each turn's header starts: after what closes the message before it."""
    for segment in grammar.segments:
        if segment.starts:
            closings = [shared_length(segment.atoms, last.atoms) for last in grammar.between(segment.source, END)]
            after_closing = min(closings, default=0) if segment.ending is None else segment.ending
            is_all_closing = after_closing >= min(segment.starts).atoms
            segment.header = max(min(segment.starts).atoms - 1, 0) if is_all_closing else after_closing


def _free_markers(grammar: Grammar, of_tools: frozenset[int], special: frozenset[int]) -> None:
    """Let slots hold some control tokens: the syntax of tools and calls, and tags such as <think> in any text."""
    between_turns = {atom for header in turn_openings(grammar) for atom in header[:1]} | set(_user_header(grammar))
    between_turns |= {atom for segment in grammar.between(REPLY_SLOT, USER_SLOT) for atom in segment.atoms}
    tags = frozenset(grammar.control.keys() - special - between_turns)
    used = {atom for segment in grammar.segments for atom in segment.atoms}
    endings = {segment.atoms[segment.ending - 1] for segment in grammar.segments if segment.ending}
    for slot in grammar.edges.keys() - {START}:
        own = tags - used if slot.is_trained else tags
        grammar.free[slot] = own | (of_tools - endings) if slot in (TOOLS_SLOT, CALL_SLOT, RESULT_SLOT) else own
    if SYSTEM_SLOT in grammar.free:  # to which other tools add their own words on tools
        grammar.free[SYSTEM_SLOT] |= {
            atom
            for segment in grammar.between(TOOLS_SLOT, TOOLS_SLOT)
            for atom in segment.atoms
            if atom in of_tools and isinstance(atom, int)
        }
