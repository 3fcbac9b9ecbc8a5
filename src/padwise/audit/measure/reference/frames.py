"""Compare an encoder's input, or an encoder-decoder's answer, with the tokenizer's frame: [CLS] A [SEP], say."""

from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from padwise.audit.measure.reference.difference import Cause, Difference, FoundSequence, Verdict
from padwise.audit.measure.reference.edits import name_edits
from padwise.audit.measure.reference.roles import RoleIds
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.encoding.chat.grammar.alignment import InSegment, Move, Question, align
from padwise.encoding.chat.grammar.graph import END, START, Grammar, Slot
from padwise.encoding.chat.grammar.lexer import Lexer
from padwise.encoding.frame import Frame

_FIRST, _SECOND = Slot("text"), Slot("second text")


class FrameReference:
    def __init__(self, checkpoint: Checkpoint, roles: RoleIds, *, takes_pairs: bool, is_answer: bool = False) -> None:
        """Build the frame's grammar. A token with no role, such as a language's code, varies and so is left out."""
        backend = checkpoint.require_backend()
        self.control = (roles.pads | roles.openers | roles.closers) & roles.special
        self._roles, self._is_answer = roles, is_answer
        self._grammar = grammar = Grammar({token_id: backend.id_to_token(token_id) for token_id in self.control})
        self._pair = Frame.of(backend.post_processor, pair=True)
        frames = [(Frame.of(backend.post_processor), [START, _FIRST, END])]
        frames += [(self._pair, [START, _FIRST, _SECOND, END])] if takes_pairs else []
        for frame, slots in frames:
            for source, between, target in zip(slots, frame.between_texts, slots[1:], strict=False):
                atoms = tuple(token_id for token_id in between if token_id in self.control)
                grammar.connect(source, atoms, target).ending = len(atoms) if is_answer and target == END else None
        if is_answer:  # which many train without its BOS
            grammar.connect(START, (), _FIRST)
        self._lexer = Lexer(backend, grammar)
        self._align = lru_cache(1024)(partial(align, grammar))

    def compare(
        self, sequence: FoundSequence, type_ids: NDArray[np.int64] | None = None, *, needs_types: bool = False
    ) -> Verdict:
        """Compare a sequence. With `needs_types`, the model tells a pair's texts apart by `type_ids`."""
        spelled = self._lexer.spell(sequence.ids)
        symbols = self._lexer.symbols(spelled)
        atoms = tuple(symbol.atom for symbol in symbols)
        is_unframed = not self._roles.openers.isdisjoint(atoms[1:]) or self._roles.closers.isdisjoint(atoms[-1:])
        starts_midway = sequence.may_lack_start and self._roles.openers.isdisjoint(atoms[:1]) and is_unframed
        cuts = sequence.may_be_cut, sequence.may_lack_start, starts_midway
        steps = self._align(Question(atoms, frozenset(), (END,), *cuts))
        found = name_edits(self._grammar, steps, symbols, spelled, self._roles)
        for move, at, _ in steps:
            if move is Move.RESTART and not found:
                index = spelled.token_at(symbols[at].start)
                is_join = not self._is_answer and (atoms[at] is not None or sequence.may_lack_start)
                found.append(Difference(Cause.JOINED_DOCUMENTS if is_join else Cause.STRAY_TEXT, index))
        seconds = [at for _, at, state in steps if isinstance(state, InSegment) and state.segment.target == _SECOND]
        if not found and seconds and not any(state == _SECOND for _, _, state in steps) and len(set(atoms[-2:])) == 1:
            found.append(Difference(Cause.DOUBLED_END, len(sequence.ids) - 2))
        is_cut = any(step.move in (Move.CUT_START, Move.CUT_END) for step in steps)
        parting = spelled.token_at(symbols[seconds[-1]].start) if seconds and seconds[-1] < len(symbols) else None
        if type_ids is not None and not found and not is_cut and any(self._pair.type_ids):
            found += self._segments(type_ids, parting)
        elif needs_types and parting is not None and not found and not is_cut and any(self._pair.text_type_ids):
            found.append(Difference(Cause.NO_SEGMENTS, parting + 1))
        has_ending = not self._roles.closers.isdisjoint(sequence.ids[1:].tolist())
        return Verdict(
            found, is_cut=is_cut, has_ending=has_ending, parting=parting, starts_midway=steps[0].move is Move.CUT_START
        )

    def _segments(self, type_ids: NDArray[np.int64], parting: int | None) -> list[Difference]:
        """Compare the type ids of the texts only, since some frames give their own tokens other types."""
        first, second = self._pair.text_type_ids
        opening, _, closing = map(len, self._pair.between_texts)
        expected = np.where(np.arange(len(type_ids)) <= (len(type_ids) if parting is None else parting), first, second)
        wrong = np.flatnonzero((expected != type_ids)[opening : len(type_ids) - closing])
        return [Difference(Cause.WRONG_SEGMENT, int(wrong[0]) + opening)] if wrong.size else []
