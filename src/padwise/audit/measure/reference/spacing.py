"""Compare the white space around a chat's markers with the template's.

Tokenizers add spaces and swallow them, so the template's own chats are read back from their ids too.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from padwise.audit.measure.reference.difference import Cause, Difference, FoundSequence
from padwise.audit.measure.reference.loss_mask import Passage
from padwise.encoding.chat.grammar.graph import END, PROMPT_END, START, Atom, Grammar, Slot
from padwise.encoding.chat.grammar.learning import CALL_SLOT, THINK_TAGS, THOUGHT_SLOT
from padwise.encoding.chat.grammar.lexer import Lexer, Spelled

Side = Atom | Slot | None  # what stands beside some white space: an atom, an end of the chat, or a message's text


class Spacing:
    def __init__(self, grammar: Grammar, lexer: Lexer, spell: Callable[[str], Spelled]) -> None:
        self._grammar = grammar
        self._written: dict[tuple[Side, Side], set[str]] = {}
        for text, is_prompt in grammar.samples:
            size = len((spelled := spell(text)).text)
            ends = [(START, 0, 0), *lexer.symbols(spelled), (PROMPT_END if is_prompt else END, size, size)]
            for (left, _, start), (right, end, _) in pairwise(ends):
                self._written.setdefault((left, right), set()).add(spelled.text[start:end])
        # A reply's own text may hold these, with any white space around them.
        within_turns = (each for each in grammar.segments if each.source.is_trained and each.ending is None)
        self._free = {*THINK_TAGS, *(grammar.spell(atom) for each in within_turns for atom in each.atoms)}

    def differences(
        self, passages: Sequence[Passage], spelled: Spelled, sequence: FoundSequence
    ) -> Iterator[Difference]:
        """Yield a difference for each pair of neighbours that has other white space between them."""
        told = set()
        for left, start, right, end in self._gaps(passages, len(spelled.text), sequence.is_prompt):
            found, written = spelled.text[start:end], self._written.get((left, right))
            names = [self._name(left), self._name(right)]
            if not written or found in written or (left, right) in told or not self._free.isdisjoint(names):
                continue
            if (left == START and sequence.may_lack_start) or (
                right == END and any(each.startswith(found) for each in written)
            ):
                continue
            is_extra = right is None and any(map(found.startswith, written))
            is_extra |= left is None and any(map(found.endswith, written))
            told.add((left, right))
            at = min(spelled.token_at(start), len(spelled.pieces) - 1)
            cause = Cause.EXTRA_SPACE if is_extra else Cause.WRONG_SPACE
            yield Difference(cause, at, (*names, _shown(found), _shown(min(sorted(written), key=len))))

    def _gaps(self, passages: Sequence[Passage], size: int, is_prompt: bool) -> Iterator[tuple[Side, int, Side, int]]:
        """Yield each stretch of white space that the template has a say in, with what stands on each side."""
        for number, passage in enumerate(passages):
            if not (atoms := passage.atoms):
                continue
            segment, earlier, later = passage.segment, passages[:number][-1:], passages[number + 1 :][:1]
            if not passage.skipped and segment.source == START and not earlier:
                yield START, 0, atoms[0].atom, atoms[0].start
            elif not passage.skipped and earlier and earlier[0].after < atoms[0].start:
                yield None, passage.before, atoms[0].atom, atoms[0].start
            yield from ((one.atom, one.end, other.atom, other.start) for one, other in pairwise(atoms))
            if passage.skipped + len(atoms) < len(segment.atoms):
                continue
            if passage.after == size and (is_prompt or segment.target == END):
                yield atoms[-1].atom, atoms[-1].end, PROMPT_END if is_prompt else END, size
            elif passage.after < (later[0].before if later else size) and segment.target not in (
                THOUGHT_SLOT,
                CALL_SLOT,
            ):
                yield atoms[-1].atom, atoms[-1].end, None, passage.after

    def _name(self, side: Side) -> str:
        if side is None:
            return "a message's text"
        return f"the {'start' if side == START else 'end'}" if isinstance(side, Slot) else self._grammar.spell(side)


def _shown(space: str) -> str:
    return repr(space) if space else "nothing"
