"""Compare a sequence with what the chat template writes, and with what padwise would train in it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from padwise.audit.measure.evidence import excerpt
from padwise.audit.measure.reference.continuations import Continuations
from padwise.audit.measure.reference.difference import Cause, Difference, FoundSequence, Verdict
from padwise.audit.measure.reference.edits import name_edits
from padwise.audit.measure.reference.extra_turns import ExtraTurns
from padwise.audit.measure.reference.loss_mask import Passage, ReplySpan, compare_loss_mask, find_turns, passages_of
from padwise.audit.measure.reference.roles import RoleIds
from padwise.audit.measure.reference.spacing import Spacing
from padwise.checkpoint.chat.format import ChatFormat
from padwise.checkpoint.chat.matching import MARKER_SHAPE, any_of
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec
from padwise.encoding.chat.grammar.alignment import EDITS, AlignmentStep, Move, Question, align
from padwise.encoding.chat.grammar.graph import END, PROMPT_END, START, Departure, Grammar, Slot
from padwise.encoding.chat.grammar.learning import SYSTEM_SLOT, learn_grammar, turn_openings
from padwise.encoding.chat.grammar.lexer import Lexer, Spelled, Symbol, as_bytes
from padwise.encoding.chat.renderer import chat_renderer
from padwise.encoding.control import ControlTokens
from padwise.encoding.frame import Frame
from padwise.encoding.tokenizing.pipeline import bare_copy
from padwise.records.unpacking import Flags

_ASKER = "instruction|human|user|question|q|prompt|input"
_ANSWERER = "response|assistant|answer|a|output|bot|gpt"
_HEADED = re.compile(rf"(?ims)(^|[^\w ]\s*)({_ASKER})\s*:.*?(?P<answer>\b({_ANSWERER})\s*:)")
_LISTED = re.compile(r"""(?s).{0,20}?\[\s*\{\s*(?P<key>['"](role|from|content)['"]:)""")  # str() of the messages
_MARKED = re.compile(r"<[|ï][^<>\s]{1,40}>|\[/?INST\]|<(start|end)_of_turn>")
_OF_SPACE = (Cause.WRONG_SPACE, Cause.EXTRA_SPACE)
_WHOLE = FoundSequence(np.zeros(0, np.int64), None, may_be_cut=False, may_lack_start=False)


class ChatReference:
    def __init__(self, checkpoint: Checkpoint, spec: TokenSpec, chat: ChatFormat, roles: RoleIds) -> None:
        assert checkpoint.template is not None
        self._backend, self._roles, self._sample = checkpoint.require_backend(), roles, chat.sample
        self._stops = frozenset(spec.stop_ids) if spec.stop_ids_known else None
        control = ControlTokens(checkpoint, spec)
        with_role = roles.pads | roles.openers | roles.closers | roles.ends | roles.unknown
        known = {marker.id for marker in spec.markers} | (with_role & roles.special) | roles.ends
        ids = {text: token_id for text, token_id in control.ids.items() if token_id in known}
        renderer = chat_renderer(checkpoint.template, chat, control, checkpoint, spec)
        self._grammar = grammar = learn_grammar(renderer, chat, ids, roles.special, checkpoint.template.whole_text)
        if spec.bos and Frame.of(self._backend.post_processor).prefix == [spec.bos.id]:
            _allow_bos(grammar, spec.bos.id)
        if spec.eos:
            _allow_eos(grammar, spec.eos.id)
        self.control = frozenset(grammar.control)
        self._lexer = Lexer(self._backend, grammar)
        self._align = lru_cache(4096)(partial(align, grammar))

        self._openings = turn_openings(grammar)
        self._chat_starts = {segment.atoms for segment in grammar.edges.get(START, ()) if segment.atoms[1:]}
        self._has_default_system = any(each.departure is Departure.NO_SYSTEM_TURN for each in grammar.segments)
        markers = {atom for opening in self._openings for atom in opening}
        self._extra_turns = ExtraTurns(grammar, roles.openers - markers - roles.ends, chat.sample)
        in_glue = {atom for segment in grammar.segments for atom in segment.atoms}
        self._unwritten = [token_id for token_id in grammar.control if token_id not in in_glue | with_role]
        self._between_turns = {
            atom
            for segment in grammar.segments
            if segment.source != START and segment.target != END
            for atom in segment.atoms
        }
        self._signs = {a for a in markers - with_role if isinstance(a, int) or MARKER_SHAPE.fullmatch(a)}
        self._role_lines = sorted(f"{as_bytes(a)}\n" for a in markers - self._signs if isinstance(a, str))
        self._spelled_marker = any_of(as_bytes(grammar.control[atom]) for atom in markers if isinstance(atom, int))

    @property
    def reads_own_sample(self) -> bool:
        """Whether a chat that the template wrote is found to be right. If not, nothing else can be judged."""
        verdict = self.compare(replace(_WHOLE, ids=self._ids_of(self._sample)))
        return verdict is not None and all(each.cause in _OF_SPACE for each in verdict.differences)

    @cached_property
    def _bare_backend(self) -> Tokenizer:
        return bare_copy(self._backend) if self._backend.truncation or self._backend.padding else self._backend

    def _ids_of(self, text: str) -> NDArray[np.int64]:
        return np.array(self._bare_backend.encode(text, add_special_tokens=False).ids, np.int64)

    @cached_property
    def _spacing(self) -> Spacing:
        return Spacing(self._grammar, self._lexer, lambda text: self._lexer.spell(self._ids_of(text)))

    @cached_property
    def _continuations(self) -> Continuations:
        return Continuations(self._grammar, self._lexer, self._align, self._spacing, self._extra_turns, self._roles)

    def _without_media(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """Turn placeholders into text, and also the tokens that a processor writes around them."""
        if self._roles.media.isdisjoint(ids.tolist()):
            return ids
        around_media = np.isin(ids, [*self._roles.media, *self._unwritten, *(self._roles.special - self.control)])
        return np.where(around_media, -1, ids)

    def compare_after_sample(
        self, ids: NDArray[np.int64], stop: int | None, first_prompt: NDArray[np.int64]
    ) -> list[Difference]:
        """Compare the ids from a sample's end to the next one's start. `stop` is the id that the sample ended with."""
        return self._continuations.compare(self._without_media(ids), stop, first_prompt)

    def compare(self, sequence: FoundSequence) -> Verdict | None:
        """Compare a sequence with the template. Return None if the sequence is no chat."""
        ids, trained = self._without_media(sequence.ids), sequence.trained
        hidden_by_id = np.isin(sequence.ids, list(self._roles.pads)) | (ids != sequence.ids)
        spelled = self._lexer.spell(ids)
        symbols = self._lexer.symbols(spelled)
        if not self._is_chat(symbols):
            return None
        steps = self._steps(sequence, symbols, spelled)
        if _has_edits(steps) and trained is not None and not trained[1:].all():
            # The labels show where a reply starts, and so where a marker is missing from a stretch of text.
            symbols = list(_parted(symbols, spelled, trained))
            steps = self._steps(sequence, symbols, spelled)
        if _has_edits(steps) and sequence.is_prompt and (why := self._why_not_ready(sequence, symbols, spelled)):
            return Verdict([why], is_chat=True, is_cut=why.cause is Cause.CUT_PROMPT)
        if again := self._extra_turns.find(steps, symbols, spelled):
            return Verdict([again], is_chat=True, has_ending=True)
        is_cut = any(step.move in (Move.CUT_START, Move.CUT_END) for step in steps)
        if edits := name_edits(self._grammar, steps, symbols, spelled, self._roles):
            named = [self._renamed(each, steps, spelled, sequence) for each in edits]
            has_ending = all(each.cause is not Cause.NO_ENDING for each in named) or any(map(_is_ended, steps))
            return Verdict(named, is_chat=True, is_cut=is_cut, has_ending=has_ending)

        passages = passages_of(steps, symbols, len(spelled.text))
        first = steps[0].state
        starts_in_turn = (first if isinstance(first, Slot) else first.segment.source).is_trained
        turns = find_turns(passages, spelled, starts_in_turn=starts_in_turn)
        found, loss = list(self._departures(passages, spelled, sequence)), None
        if self._roles.media.isdisjoint(sequence.ids.tolist()):
            found += self._spacing.differences(passages, spelled, sequence)
        if trained is not None and trained[1:].any():
            loss, differences = compare_loss_mask(trained, turns, hidden_by_id)
            found += differences
            if turns and not differences and (passages[-1].segment.target == END or not sequence.may_be_cut):
                found += self._unstopped(turns[-1], ids, trained)
        if sequence.teaches_ending:
            empty = (turn for turn in turns if turn.ending and turn.is_empty)
            found += [
                Difference(Cause.EMPTY_REPLY, each.ending or 0)
                for each in empty
                if trained is None or trained[each.ending]
            ]
        has_reply = any(step.move is Move.CONTENT and getattr(step.state, "is_trained", False) for step in steps)
        return Verdict(found, True, is_cut, any(turn.ending for turn in turns), loss, lacks_reply=not has_reply)

    def other_format(self, sequence: FoundSequence) -> Difference | None:
        """Find a sign that a sequence was meant as a chat, though it is none under this template."""
        spelled = self._lexer.spell(sequence.ids)
        for cause, pattern in ((Cause.MARKERS_AS_TEXT, self._spelled_marker), (Cause.OTHER_FORMAT, _MARKED)):
            if len(markers := list(pattern.finditer(spelled.text))) > 1:
                return Difference(cause, spelled.token_at(markers[0].start()), (_as_text(markers[0][0]),))
        places = [spelled.text.find(line) for line in self._role_lines]
        has_role_lines = len(places) > 1 and min(places) >= 0
        if has_role_lines and re.match(r"\W*(system|developer)\n|\W*\Z", spelled.text[: min(places)]):
            return Difference(Cause.MARKERS_DROPPED, spelled.token_at(min(places)))
        if listed := _LISTED.match(spelled.text):
            return Difference(Cause.OTHER_FORMAT, spelled.token_at(listed.start("key")), (listed["key"],))
        if ":" in spelled.text and (headed := _HEADED.search(spelled.text[:20_000])):
            return Difference(Cause.OTHER_FORMAT, spelled.token_at(headed.start("answer")), (headed["answer"],))
        return None

    def _why_not_ready(self, prompt: FoundSequence, symbols: Sequence[Symbol], spelled: Spelled) -> Difference | None:
        """Name the fault of a prompt that is right but for its end."""
        last, atoms = len(prompt.ids) - 1, tuple(each.atom for each in symbols)
        is_ended = atoms[-1] in self._roles.ends and atoms[-1] == prompt.ids[-1] and None not in atoms[-2:]
        if is_ended and len(atoms) > 1 and not _has_edits(self._steps(prompt, symbols[:-1], spelled)):
            return Difference(Cause.ENDED_PROMPT, last, (_as_text(spelled.pieces[-1]),))
        if not _has_edits(self._steps(_WHOLE, symbols, spelled)):
            return Difference(Cause.NO_GENERATION_PROMPT, last)
        is_opened = any(atoms[-len(each) :] == each for each in self._openings)
        if not is_opened and not _has_edits(self._steps(replace(_WHOLE, may_be_cut=True), symbols, spelled)):
            return Difference(Cause.CUT_PROMPT, last)
        return None

    def _is_chat(self, symbols: Sequence[Symbol]) -> bool:
        atoms = tuple(symbol.atom for symbol in symbols)
        if any(atoms[: len(start)] == start for start in self._chat_starts):
            return True
        return not self._signs.isdisjoint(atoms) or any(
            atoms[at : at + len(opening)] == opening for opening in self._openings for at in range(len(atoms))
        )

    def _steps(self, sequence: FoundSequence, symbols: Sequence[Symbol], spelled: Spelled) -> list[AlignmentStep]:
        trained: frozenset[int] = frozenset()
        if sequence.trained is not None and not sequence.trained[1:].all():
            lasts = spelled.ends.searchsorted([symbol.end for symbol in symbols])
            trained = frozenset(np.flatnonzero(sequence.trained[lasts]).tolist())
        goals: tuple[Slot, ...] = (END, PROMPT_END) if sequence.trained is None else (END,)
        if sequence.is_prompt or sequence.is_scored:  # which may stop within a reply
            goals = (
                *(() if sequence.is_prompt else goals),
                PROMPT_END,
                *(slot for slot in self._grammar.edges if slot.is_trained),
            )
        atoms = tuple(symbol.atom for symbol in symbols)
        may_be_cut = sequence.may_be_cut and not sequence.is_prompt
        may_lack_start = sequence.may_be_cut or sequence.may_lack_start
        is_chunk = sequence.may_be_cut and sequence.may_lack_start
        starts_midway = is_chunk and (
            spelled.text[0] == "\n" or atoms[0] in {None, *(self._roles.ends - self._roles.openers)}
        )
        return self._align(Question(atoms, trained, goals, may_be_cut, may_lack_start, starts_midway))

    def _renamed(
        self, edit: Difference, steps: Sequence[AlignmentStep], spelled: Spelled, sequence: FoundSequence
    ) -> Difference:
        """Give the difference a more telling cause, where there is one."""
        if edit.cause in (Cause.MISSING, Cause.NO_ENDING, Cause.REPLACED):
            near = spelled.text[max(spelled.start_of(edit.at) - 80, 0) : int(spelled.ends[edit.at]) + 80]
            wanted = edit.tokens[-1].split()[0]
            if wanted in self._grammar.control.values() and as_bytes(wanted) in near:
                return Difference(Cause.MARKERS_AS_TEXT, edit.at, (wanted,))
        if edit.cause is Cause.NO_ENDING:
            if not sequence.teaches_ending:
                return edit._replace(cause=Cause.MISSING)
            taken = [step.move for step in steps if step.move in (Move.MATCH, Move.CONTENT)]
            if taken[-1:] == [Move.MATCH]:
                return Difference(Cause.EMPTY_LAST_REPLY, edit.at)
        return edit

    def _departures(
        self, passages: Sequence[Passage], spelled: Spelled, sequence: FoundSequence
    ) -> Iterator[Difference]:
        """Yield the differences that the grammar accepts without an edit, but that the template does not write."""
        opening_system = ""
        for number, passage in enumerate(passages):
            segment, last = passage.segment, len(spelled.pieces) - 1
            index = min(spelled.token_at(passage.atoms[0].start if passage.atoms else passage.before), last)
            system = ""
            if segment.target == SYSTEM_SLOT and number + 1 < len(passages):
                system = spelled.text[passage.after : passages[number + 1].before]
            # A system message may stand in mid-chat. A chat's own opening may not, nor its first message again.
            if number and segment.source == START:
                follows_eos = passages[number - 1].segment.departure is Departure.EXTRA_EOS
                marks = {*segment.atoms[:1], *passages[number - 1].segment.atoms[-1:]}
                if follows_eos or not marks <= self._between_turns or (system and system == opening_system):
                    yield Difference(Cause.JOINED_CHATS, index)
            elif system and system == opening_system:
                yield Difference(Cause.JOINED_CHATS, index)
            elif segment.departure is Departure.NO_SYSTEM_TURN:
                yield Difference(Cause[segment.departure.name], index)
            elif not number and self._has_default_system and system.strip() not in as_bytes(self._sample):
                yield Difference(Cause.OTHER_DEFAULT_SYSTEM, index, (excerpt(_as_text(system.strip())),))
            elif segment.departure and sequence.teaches_ending and number + 1 == len(passages):
                yield Difference(Cause[segment.departure.name], last)
            opening_system = opening_system if number else system

    def _unstopped(self, turn: ReplySpan, ids: NDArray[np.int64], trained: Flags) -> list[Difference]:
        is_last = turn.ending and turn.limit >= len(ids) and trained[turn.ending]
        if self._stops is None or not turn.ending or not is_last or ids[turn.ending] not in self.control:
            return []
        if self._stops.isdisjoint(ids[turn.ending :][trained[turn.ending :]].tolist()):
            return [Difference(Cause.NOT_A_STOP, turn.ending, (self._grammar.control[int(ids[turn.ending])],))]
        return []


def _has_edits(steps: Sequence[AlignmentStep]) -> bool:
    return any(step.move in EDITS for step in steps)


def _is_ended(step: AlignmentStep) -> bool:
    return (
        step.move is Move.MATCH
        and not isinstance(step.state, Slot)
        and step.state.passed + 1 == step.state.segment.ending
    )


def _as_text(spelling: str) -> str:
    return spelling.encode("latin-1", "replace").decode(errors="replace")


def _parted(symbols: Sequence[Symbol], spelled: Spelled, trained: Flags) -> Iterator[Symbol]:
    changes = spelled.ends[:-1][trained[1:] != trained[:-1]].tolist()
    for symbol in symbols:
        cuts = [symbol.start, *(at for at in changes if symbol.atom is None and symbol.start < at < symbol.end)]
        yield from (Symbol(symbol.atom, start, end) for start, end in zip(cuts, [*cuts[1:], symbol.end], strict=True))


def _allow_bos(grammar: Grammar, bos: int) -> None:
    """Let a chat start with BOS. Where only the tokenizer writes BOS, a chat has it or not by how it was tokenized."""
    for segment in list(grammar.edges.get(START, ())):
        if bos not in segment.atoms:
            grammar.connect(START, (bos, *segment.atoms), segment.target, segment.departure)


def _allow_eos(grammar: Grammar, eos: int) -> None:
    for segment in grammar.segments:
        if segment.target == END and segment.ending and not segment.departure and eos not in segment.atoms:
            grammar.connect(segment.source, (*segment.atoms, eos), END, Departure.EXTRA_EOS).ending = segment.ending
        elif segment.departure is Departure.TEMPLATE_HAS_NO_ENDING:
            grammar.connect(segment.source, (*segment.atoms, eos), END).ending = len(segment.atoms) + 1
