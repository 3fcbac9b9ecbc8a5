"""Align a sequence with a grammar: find the path through it that takes the fewest edits."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from padwise.encoding.chat.grammar.graph import END, PROMPT_END, START, Atom, Grammar, Slot, TemplateSegment

# Any number of the lesser costs is less than one edit. They only choose among readings that are equally right.
_EDIT = 10**6
_LOST_START = _EDIT * 3 // 2  # so that one missing token is not taken for a cut
_OTHER_WORD = _EDIT * 5 // 2  # so that a role's name is believed, even where a pair of tags is then missing
_RESTART = 100
_DEPARTURE = 10
_TRAINED_PROMPT = 3
_ATOM_AS_CONTENT = 1


class Move(Enum):
    ENTER = auto()  # some segment
    MATCH = auto()
    CONTENT = auto()
    MISSING = auto()
    EXTRA = auto()
    REPLACED = auto()
    RESTART = auto()  # another sequence follows
    CUT_START = auto()
    CUT_END = auto()


EDITS = (Move.MISSING, Move.EXTRA, Move.REPLACED)


class InSegment(NamedTuple):
    segment: TemplateSegment
    passed: int  # atoms


State = Slot | InSegment


class AlignmentStep(NamedTuple):
    move: Move
    symbol: int  # the index of the next symbol, before the move
    state: State  # before the move; for ENTER and CUT_START, after it


@dataclass(frozen=True)
class Question:
    """All that an alignment depends on. Most sequences of a data set ask one of a few."""

    atoms: tuple[Atom | None, ...]  # None for text
    trained: frozenset[int]  # the indexes of trained symbols, which say where text that is run together parts
    goals: tuple[Slot, ...]
    may_be_cut: bool
    may_lack_start: bool
    starts_midway: bool = False  # it starts as no sequence does, and so a cut is likelier than an edit
    origins: tuple[State, ...] = ()  # where it may start, if it is the rest of a sequence and not a whole one


def align(grammar: Grammar, question: Question) -> list[AlignmentStep]:
    """Run Dijkstra's search over pairs of a place in the sequence and a state of the grammar."""
    size, order = len(question.atoms), count()
    came_from: dict[tuple[int, State], tuple[tuple[int, State] | None, AlignmentStep | None]] = {}
    queue: list[tuple[int, int, int, State, tuple[int, State] | None, AlignmentStep | None]] = []

    def push(cost: int, index: int, state: State, origin: tuple[int, State] | None, step: AlignmentStep | None) -> None:
        if (index, state) not in came_from:
            heappush(queue, (cost, -index, next(order), state, origin, step))

    for origin_state in question.origins:
        push(0, 0, origin_state, None, AlignmentStep(Move.CUT_START, 0, origin_state))
    if not question.origins:
        push(0, 0, START, None, None)
    lost_start = _EDIT // 2 if question.starts_midway else _LOST_START
    for slot in grammar.edges if question.may_lack_start else ():
        push(lost_start, 0, slot, None, AlignmentStep(Move.CUT_START, 0, slot))
    for segment in grammar.segments if question.may_lack_start else ():
        for state in (InSegment(segment, passed) for passed in range(1, len(segment.atoms))):
            push(lost_start + 1, 0, state, None, AlignmentStep(Move.CUT_START, 0, state))
    while True:
        cost, negated, _, reached, origin, step = heappop(queue)
        if (node := (-negated, reached)) in came_from:
            continue
        came_from[node] = origin, step
        if node[0] == size and _is_goal(reached, question.goals):
            break
        if node[0] == size and question.may_be_cut:
            push(cost + _RESTART * 2, size, question.goals[0], node, AlignmentStep(Move.CUT_END, size, reached))
        for price, move, taken, following in _moves(grammar, question, *node):
            shown = following if move is Move.ENTER else reached
            push(cost + price, node[0] + taken, following, node, AlignmentStep(move, node[0], shown) if move else None)

    steps, last = [], came_from[node]
    while True:
        steps += [last[1]] if last[1] else []
        if last[0] is None:
            return steps[::-1]
        last = came_from[last[0]]


def _is_goal(state: State, goals: tuple[Slot, ...]) -> bool:
    """Tell whether a path may end here. A chat may end with any turn's ending, without what follows that."""
    if isinstance(state, InSegment):
        return (
            END in goals and state.passed > 0 and state.passed == state.segment.ending and not state.segment.departure
        )
    return state in goals


def _moves(
    grammar: Grammar, question: Question, index: int, state: State
) -> Iterator[tuple[int, Move | None, int, State]]:
    """Yield each possible move with its cost, the number of symbols that it takes, and the state after it."""
    is_left = index < len(question.atoms)
    found = question.atoms[index] if is_left else None
    if isinstance(state, InSegment):
        segment, passed = state
        if passed == len(segment.atoms):
            yield 0, None, 0, segment.target
            return
        wanted, following = segment.atoms[passed], InSegment(segment, passed + 1)
        if is_left and found == wanted:
            yield 0, Move.MATCH, 1, following
        elif is_left and isinstance(found, int) == isinstance(wanted, int):
            yield _OTHER_WORD if isinstance(found, str) else _EDIT, Move.REPLACED, 1, following
        yield _EDIT, Move.MISSING, 0, following
        if is_left and passed:
            yield _EDIT + 1, Move.EXTRA, 1, state
        return

    for segment in grammar.edges.get(state, ()):
        yield _DEPARTURE if segment.departure else 0, Move.ENTER, 0, InSegment(segment, 0)
    if not is_left:
        return
    if state == END:
        yield _RESTART, Move.RESTART, 0, START
    if state in (START, END, PROMPT_END) or (isinstance(found, int) and found not in grammar.free.get(state, ())):
        yield _EDIT, Move.EXTRA, 1, state
    else:
        is_trained_prompt = index in question.trained and not state.is_trained
        yield _TRAINED_PROMPT * is_trained_prompt + _ATOM_AS_CONTENT * (found is not None), Move.CONTENT, 1, state
