"""Compare what stands between two samples with what the chat template writes after a reply.

A sample may hold anything, so the alignment starts at its end: at its stop id, or anywhere in a reply if it has none.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from padwise.audit.measure.reference.difference import Cause, Difference, FoundSequence
from padwise.audit.measure.reference.edits import name_edits
from padwise.audit.measure.reference.extra_turns import ExtraTurns
from padwise.audit.measure.reference.loss_mask import passages_of
from padwise.audit.measure.reference.roles import RoleIds
from padwise.audit.measure.reference.spacing import Spacing
from padwise.encoding.chat.grammar.alignment import AlignmentStep, InSegment, Question, State
from padwise.encoding.chat.grammar.graph import END, PROMPT_END, START, Grammar
from padwise.encoding.chat.grammar.learning import SYSTEM_SLOT, USER_SLOT
from padwise.encoding.chat.grammar.lexer import Lexer, Spelled, Symbol

_PROMPT = FoundSequence(np.zeros(0, np.int64), None, may_be_cut=False, may_lack_start=True, is_prompt=True)
_TEXT = -1  # an id that is read as text


class Continuations:
    def __init__(
        self,
        grammar: Grammar,
        lexer: Lexer,
        align: Callable[[Question], list[AlignmentStep]],
        spacing: Spacing,
        extra_turns: ExtraTurns,
        roles: RoleIds,
    ) -> None:
        self._grammar, self._lexer, self._align = grammar, lexer, align
        self._spacing, self._extra_turns = spacing, extra_turns
        # These ids stand in mid-chat, so a doubled token among them is neither a sequence's start nor its end.
        self._roles = replace(roles, openers=frozenset(), closers=frozenset(), ends=frozenset())
        replies = [slot for slot in grammar.edges if slot.is_trained]
        self._goals = (PROMPT_END, *replies)  # A script may write the start of the next reply.
        states = [
            InSegment(segment, passed)
            for slot in replies
            for segment in grammar.edges[slot]
            for passed in range(len(segment.atoms) if segment.ending is None else segment.ending)
        ]
        self._within_reply: tuple[State, ...] = (*replies, *states)
        closing = [(each.segment.atoms[each.passed], each) for each in states if each.segment.ending]
        self._before: dict[int, tuple[State, ...]] = {  # for each id that ends a reply in mid-chat
            atom: tuple(state for other, state in closing if other == atom)
            for atom, each in closing
            if isinstance(atom, int) and each.segment.target != END
            if atom in roles.ends or each.passed + 1 == each.segment.ending
        }
        in_mid_chat = {atom for each in grammar.segments if each.source != START for atom in each.atoms}
        self._openers = roles.openers - roles.ends - in_mid_chat
        headers = {
            tuple(atom for atom in each.atoms if atom not in self._openers)
            for each in grammar.between(START, SYSTEM_SLOT)
        }
        others = [each.atoms for each in grammar.segments if each.target == USER_SLOT]
        # Some templates put the system prompt into a user's turn, whose text may well come twice.
        self._system_headers = [own for own in headers if own and all(each[-len(own) :] != own for each in others)]

    def compare(self, ids: NDArray[np.int64], stop: int | None, first_prompt: NDArray[np.int64]) -> list[Difference]:
        """Compare the ids that follow a sample, which ended with `stop` or was cut.

        The model chose its stop id, so the ids may go on as after any ending. After a stop id that the template does
        not write, they may also close the turn themselves.
        """
        if stop in self._before and ids[:1].tolist() == [stop]:  # which the grammar might read as an empty reply
            return [Difference(Cause.EXTRA, 0, (self._grammar.spell(stop),))]
        endings: list[int | None] = [None]
        if stop is not None:
            endings = [*sorted(self._before, key=lambda each: each != stop), *([] if stop in self._before else [None])]
        found = [self._after(ending, ids, first_prompt) for ending in endings[:1]]
        if found[0]:
            found += [self._after(ending, ids, first_prompt) for ending in endings[1:]]
        return found[0] if all(found) else []

    def _after(self, ending: int | None, ids: NDArray[np.int64], first_prompt: NDArray[np.int64]) -> list[Difference]:
        if len(again := np.flatnonzero(np.isin(ids, list(self._openers)))):
            return [Difference(Cause.OPENS_AGAIN, int(again[0]))]
        ids = np.append(_TEXT if ending is None else ending, ids)
        spelled = self._lexer.spell(ids)
        symbols = self._lexer.symbols(spelled)
        origins = self._within_reply if ending is None else self._before[ending]
        if ending is None and symbols[0].end == 1:  # The text that stands for the sample need not be in a slot.
            symbols = symbols[1:]
        atoms = tuple(each.atom for each in symbols)
        steps = self._align(Question(atoms, frozenset(), self._goals, False, False, origins=origins))
        if (system := self._repeated_system(symbols, spelled, first_prompt)) is not None:
            found = [Difference(Cause.OPENS_AGAIN, spelled.token_at(system.start))]
        elif apart := self._extra_turns.result_apart(symbols):
            found = [Difference(Cause.RESULTS_APART, spelled.token_at(apart.start))]
        elif edits := name_edits(self._grammar, steps, symbols, spelled, self._roles):
            found = [each._replace(cause=Cause.MISSING) if each.cause is Cause.NO_ENDING else each for each in edits]
        else:
            passages = passages_of(steps, symbols, len(spelled.text))
            found = [] if _TEXT in ids[1:] else list(self._spacing.differences(passages, spelled, _PROMPT))
        return [each._replace(at=max(each.at - 1, 0)) for each in found]

    def _repeated_system(
        self, symbols: Sequence[Symbol], spelled: Spelled, first_prompt: NDArray[np.int64]
    ) -> Symbol | None:
        """Find a system prompt that the chat has had already, or that is the template's own."""
        atoms = tuple(each.atom for each in symbols)
        for at, symbol in enumerate(symbols):
            if symbol.atom is None and any(atoms[:at][-len(each) :] == each for each in self._system_headers):
                text, prompt = spelled.text[symbol.start : symbol.end], self._lexer.spell(first_prompt)
                earlier = (prompt.text[each.start : each.end] for each in self._lexer.symbols(prompt))
                if self._extra_turns.is_default(text) or any(each.startswith(text) for each in earlier):
                    return symbol
        return None
