"""Name the edits of an alignment."""

from collections.abc import Iterator, Sequence

from padwise.audit.measure.reference.difference import Cause, Difference
from padwise.audit.measure.reference.roles import RoleIds
from padwise.encoding.chat.grammar.alignment import EDITS, AlignmentStep, InSegment, Move
from padwise.encoding.chat.grammar.graph import Grammar
from padwise.encoding.chat.grammar.lexer import Spelled, Symbol

_MOST_PLACES = 4  # in one sequence


def name_edits(
    grammar: Grammar, steps: Sequence[AlignmentStep], symbols: Sequence[Symbol], spelled: Spelled, roles: RoleIds
) -> list[Difference]:
    """Name one difference for each place, however many edits it takes there."""
    found: list[Difference] = []
    for run in _runs_of_edits(steps):
        move, at, state = run[0]
        index = spelled.token_at(symbols[at].start) if at < len(symbols) else len(spelled.pieces) - 1
        wanted = " ".join(
            grammar.spell(each.state.segment.atoms[each.state.passed])
            for each in run
            if each.move is not Move.EXTRA and isinstance(each.state, InSegment)
        )
        atom = symbols[at].atom if at < len(symbols) else None
        beside = [each.atom for each in (*symbols[max(at - 1, 0) : at], *symbols[at + 1 : at + 2])]
        if move is Move.MISSING:
            is_ending = (
                at == len(symbols) and isinstance(state, InSegment) and state.passed < (state.segment.ending or 0)
            )
            found.append(Difference(Cause.NO_ENDING if is_ending else Cause.MISSING, index, (wanted,)))
        elif not isinstance(atom, int) and move is Move.EXTRA:
            found.append(Difference(Cause.STRAY_TEXT, index))
        elif move is Move.REPLACED:
            found.append(
                Difference(Cause.REPLACED, index, ("Other text" if atom is None else grammar.spell(atom), wanted))
            )
        elif atom in beside and atom in roles.openers and at < 2:
            found.append(Difference(Cause.DOUBLED_START, 0))
        elif atom in beside and atom in roles.ends | roles.closers and at >= len(symbols) - 2:
            found.append(Difference(Cause.DOUBLED_END, spelled.token_at(symbols[-2].start)))
        elif atom is not None:
            found.append(Difference(Cause.EXTRA, index, (grammar.spell(atom),)))
    return found[:_MOST_PLACES]


def _runs_of_edits(steps: Sequence[AlignmentStep]) -> Iterator[list[AlignmentStep]]:
    run: list[AlignmentStep] = []
    for step in steps:
        if step.move in EDITS:
            run.append(step)
        elif run and step.move is not Move.ENTER:
            yield run
            run = []
    if run:
        yield run
