"""Hold what a chat trains against its turns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from padwise.audit.measure.reference.difference import Cause, Difference, LossScope
from padwise.encoding.chat.grammar.alignment import AlignmentStep, InSegment, Move
from padwise.encoding.chat.grammar.graph import END, Boundary, Departure, TemplateSegment
from padwise.encoding.chat.grammar.learning import THOUGHT_SLOT
from padwise.encoding.chat.grammar.lexer import SPACES, Spelled, Symbol
from padwise.records.unpacking import Flags


@dataclass
class ReplySpan:
    """One turn of the assistant's, as indexes of tokens."""

    header: int
    starts: list[range]  # where its trained part may start. A range covers tokens on which tokenizers differ
    end: int  # after its ending
    limit: int  # after what may be trained along with that, such as a newline
    ending: int | None = None  # the token that ends it; None if it has none
    joints: frozenset[int] = frozenset()  # where each marker, word and space of its header starts, and its text
    is_empty: bool = False  # the assistant says nothing in it


@dataclass(frozen=True)
class Passage:
    """A segment as it stands in a sequence. It has fewer `atoms` than the grammar's where the sequence was cut."""

    segment: TemplateSegment
    skipped: int  # atoms, by a cut at the start
    atoms: list[Symbol]
    before: int  # where the text before it ends
    after: int  # where the text after it starts


def passages_of(steps: Sequence[AlignmentStep], symbols: Sequence[Symbol], size: int) -> list[Passage]:
    """Find where each segment of the template stands, given an alignment without edits."""
    passages = []
    for number, (move, index, state) in enumerate(steps):
        if move in (Move.ENTER, Move.CUT_START) and isinstance(state, InSegment):
            stop = index
            for later in steps[number + 1 : number + 1 + len(state.segment.atoms) - state.passed]:
                stop += later.move is Move.MATCH
            before, after = symbols[index - 1].end if index else 0, symbols[stop].start if stop < len(symbols) else size
            passages.append(Passage(state.segment, state.passed, list(symbols[index:stop]), before, after))
    return passages


def find_turns(passages: Sequence[Passage], spelled: Spelled, *, starts_in_turn: bool) -> list[ReplySpan]:
    size = len(spelled.pieces)
    turns = [ReplySpan(0, [range(2)], size, size)] if starts_in_turn else []
    text_start = None  # of the last turn
    for passage in passages:
        segment, atoms = passage.segment, passage.atoms
        if segment.source == THOUGHT_SLOT and atoms and atoms[0].start == text_start:
            # An empty thought is part of the header, as where a generation prompt writes it.
            turns[-1].starts.append(
                _start(passage, Boundary(1, segment.newlines[0] if segment.newlines else 0), spelled)
            )
            text_start = passage.after if segment.ending is None else text_start
        ending = None if segment.ending is None else segment.ending - passage.skipped
        if turns and ending is not None and 0 <= ending <= len(atoms):
            turn = turns[-1]
            turn.is_empty = bool(atoms) and atoms[0].start == text_start
            turn.end = spelled.token_at((atoms[ending - 1].end if ending else passage.before) - 1) + 1
            turn.ending = turn.end - 1 if ending and segment.departure is not Departure.TEMPLATE_HAS_NO_ENDING else None
            closes_all = segment.target == END or segment.may_run_on or ending == len(atoms)
            turn.limit = max(spelled.token_at(passage.after if closes_all else atoms[ending].start), turn.end)
        starts = [
            _start(passage, Boundary(atoms_passed - passage.skipped, newlines), spelled)
            for atoms_passed, newlines in sorted(segment.starts)
            if passage.skipped <= atoms_passed <= passage.skipped + len(atoms)
        ]
        if starts or (segment.starts and passage.skipped):
            first = segment.header - passage.skipped
            header = spelled.token_at(atoms[first].start) if 0 <= first < len(atoms) else 0
            edges = [edge for atom in atoms[max(first, 0) :] for edge in (atom.start, atom.end)]
            joints = {*map(spelled.token_at, [*edges, passage.after]), *(at for each in starts for at in each)}
            turns.append(ReplySpan(header, starts or [range(2)], size, size, joints=frozenset(joints)))
            text_start = passage.after
    return turns


def _start(passage: Passage, boundary: Boundary, spelled: Spelled) -> range:
    """Find where a trained part may start. A token across the boundary, or of spaces alone, may fall on either side."""
    text, at = spelled.text, passage.atoms[boundary.atoms - 1].end if boundary.atoms else passage.before
    blank_end = passage.atoms[boundary.atoms].start if boundary.atoms < len(passage.atoms) else passage.after
    for _ in range(boundary.newlines):
        at = text.find("\n", at, blank_end) + 1 or at
    first = last = spelled.token_at(at)
    if last < len(spelled.pieces) and spelled.start_of(last) < at and not text[at : spelled.ends[last]].strip(SPACES):
        last += 1
    while last < len(spelled.pieces) and not spelled.pieces[last].strip(" "):
        last += 1
    return range(first, last + 1)


def compare_loss_mask(
    trained: Flags, turns: Sequence[ReplySpan], hidden_by_id: Flags
) -> tuple[LossScope | None, list[Difference]]:
    """Return the usual loss mask that is nearest to the sequence's, and the places where the two differ.

    `hidden_by_id` are the tokens that a collator may leave out wherever they stand, such as a pad's or an image's.
    """
    trained = trained.copy()
    trained[0] = trained[1:2].all()  # nothing predicts the first token, so its label says nothing
    endings = [turn.ending for turn in turns if turn.ending and trained[turn.ending - 1] and not trained[turn.ending]]
    found = [Difference(Cause.UNTRAINED_ENDING, index) for index in endings]
    trained[endings] = True

    in_turn, by_turn, is_left_out = np.zeros_like(trained), np.zeros_like(trained), []
    for turn in turns:
        first = turn.starts[0].start
        in_turn[first : turn.end] = True
        is_left_out.append(first < turn.end and not trained[first : turn.end].any())
        if not is_left_out[-1]:
            start = _nearest_start(trained, turn)
            by_turn[start : turn.end] = True
            by_turn[turn.end : turn.limit] |= np.logical_and.accumulate(trained[turn.end : turn.limit])
    by_turn[0] = trained[0]
    expected = {LossScope.SOME_REPLIES if any(is_left_out) else LossScope.REPLIES: by_turn}
    expected[LossScope.EVERYTHING] = _all_from(0, trained, turns, hidden_by_id)
    first_trained = next((turn for turn, is_out in zip(turns, is_left_out, strict=True) if not is_out), None)
    if len(turns) > 1 and first_trained:
        expected[LossScope.COMPLETION] = _all_from(_nearest_start(trained, first_trained), trained, turns, hidden_by_id)
    loss = min(expected, key=lambda each: np.count_nonzero(expected[each] != trained))

    if in_turn.any() and trained[in_turn].mean() < 0.5 < trained[~in_turn].sum() / max(np.count_nonzero(~in_turn), 1):
        return None, [Difference(Cause.ONLY_PROMPT_TRAINED, int(np.flatnonzero(trained & ~in_turn)[0]))]
    for cause, flags in (
        (Cause.PROMPT_TRAINED, trained & ~expected[loss]),
        (Cause.PARTLY_UNTRAINED, expected[loss] & ~trained),
    ):
        for start, end in runs_of(flags):
            is_in_header = loss is not LossScope.EVERYTHING and any(
                {start, end} <= turn.joints and trained[end : end + 1].all() for turn in turns
            )
            found.append(Difference(Cause.OTHER_START if is_in_header else cause, start))
    if is_left_out[-1:] == [True] and loss is LossScope.SOME_REPLIES and turns[-1].ending:
        found.append(Difference(Cause.LAST_REPLY_UNTRAINED, turns[-1].starts[0].start))
    return loss, found


def _nearest_start(trained: Flags, turn: ReplySpan) -> int:
    first = turn.starts[0].start
    actual = first + int(trained[first : turn.end].argmax()) if first < turn.end else first
    return min((each for starts in turn.starts for each in starts), key=lambda each: abs(each - actual))


def _all_from(start: int, trained: Flags, turns: Sequence[ReplySpan], hidden_by_id: Flags) -> Flags:
    expected = np.arange(len(trained)) >= start
    expected &= trained | ~hidden_by_id
    if turns:
        expected[turns[-1].end : turns[-1].limit] = trained[turns[-1].end : turns[-1].limit]
    return expected


def runs_of(flags: Flags) -> list[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
