"""Find the turns that a chat gains when its parts are rendered one by one, and then joined."""

from collections.abc import Collection, Sequence
from itertools import groupby

from padwise.audit.measure.reference.difference import Cause, Difference
from padwise.checkpoint.chat.probe import ASK, SYSTEM
from padwise.encoding.chat.grammar.alignment import EDITS, AlignmentStep, Move
from padwise.encoding.chat.grammar.graph import START, Grammar
from padwise.encoding.chat.grammar.learning import RESULT_SLOT, SYSTEM_SLOT
from padwise.encoding.chat.grammar.lexer import Spelled, Symbol, as_bytes

_SHORTEST_DEFAULT = 16  # bytes of a system prompt, for it to be known as the template's own


class ExtraTurns:
    def __init__(self, grammar: Grammar, openers: Collection[int], sample: str) -> None:
        """`openers` stand only at the start of a chat. `sample` is a rendered chat with no system message."""
        self._openings = {each.atoms for each in grammar.between(START, SYSTEM_SLOT) if each.atoms}
        self._openings |= {(each,) for each in openers}
        self._written = {each.atoms for each in grammar.segments}
        self._between_results = {each.atoms for each in grammar.between(RESULT_SLOT, RESULT_SLOT) if each.atoms[1:]}
        self._sample = as_bytes(sample)
        self._with_system = [as_bytes(text) for text, _ in grammar.samples if SYSTEM in text.partition(ASK)[0]]

    def find(self, steps: Sequence[AlignmentStep], symbols: Sequence[Symbol], spelled: Spelled) -> Difference | None:
        if (at := self._second_opening(steps, symbols, spelled)) is not None:
            return Difference(Cause.SECOND_OPENING, spelled.token_at(symbols[at].start))
        apart = self.result_apart(symbols)
        return Difference(Cause.RESULTS_APART, spelled.token_at(apart.start)) if apart else None

    def _second_opening(
        self, steps: Sequence[AlignmentStep], symbols: Sequence[Symbol], spelled: Spelled
    ) -> int | None:
        """Find the symbol at which a chat opens again before its first reply.

        The template may allow a system turn there. That counts if it repeats another, or joins the default.
        """
        atoms, systems = tuple(each.atom for each in symbols), list[str]()
        before: object = None
        for move, at, state in steps:
            if move is Move.CUT_START or (move is Move.CONTENT and getattr(state, "is_trained", False)):
                return None
            if move in EDITS and None in atoms[:at] and any(atoms[at:][: len(each)] == each for each in self._openings):
                return at
            if move is Move.CONTENT and state == SYSTEM_SLOT != before:
                systems.append(spelled.text[symbols[at].start : symbols[at].end])
                has_both = any(map(self.is_default, systems)) and not all(each in self._sample for each in systems)
                if has_both or systems[-1] in systems[:-1]:
                    return at - 1
            before = state
        return None

    def is_default(self, system: str) -> bool:
        """Say whether the template writes this text only where a chat has no system message of its own."""
        is_replaced = not any(system in each for each in self._with_system)
        return len(system) > _SHORTEST_DEFAULT and system in self._sample and is_replaced

    def result_apart(self, symbols: Sequence[Symbol]) -> Symbol | None:
        """Find a turn end between two results of tools, where the template gives them one turn."""
        for _, group in groupby(symbols, lambda each: each.atom is None) if self._between_results else ():
            run = list(group)
            atoms = tuple(each.atom for each in run)
            if atoms not in self._written and any(
                (each[0], each[-1]) == (atoms[0], atoms[-1]) and len(each) < len(atoms)
                for each in self._between_results
            ):
                return run[1]
        return None
