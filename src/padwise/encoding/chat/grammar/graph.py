"""Every sequence that a template or a tokenizer's frame can write, as a graph.

Its nodes are slots, which hold content, such as a user's text or a reply. Its edges are template segments: what the
template writes between two slots, as control tokens and words. White space is left out, since tokenizers add and
swallow it.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

Atom = int | str  # a control token's id, or a word


class Slot(NamedTuple):
    kind: str
    is_trained: bool = False


START, END, PROMPT_END = Slot("start"), Slot("end"), Slot("end of a prompt")


class Departure(Enum):
    """A way in which people write a chat, and its template does not."""

    NO_SYSTEM_TURN = auto()
    EXTRA_EOS = auto()
    TEMPLATE_HAS_NO_ENDING = auto()


class Boundary(NamedTuple):
    """A place in a segment: after so many atoms, and so many of the newlines that follow them."""

    atoms: int
    newlines: int


@dataclass(eq=False)
class TemplateSegment:
    source: Slot
    atoms: tuple[Atom, ...]
    target: Slot
    ending: int | None = None  # how many atoms end the turn before it; None if no turn ends in it
    starts: set[Boundary] = field(default_factory=set)  # where the trained part of a turn may start in it
    header: int = 0  # the atom with which that turn's header starts
    may_run_on: bool = False  # a turn may also go on through it
    newlines: tuple[int, ...] = ()  # the fewest that follow each atom
    departure: Departure | None = None


@dataclass
class Grammar:
    control: dict[int, str]  # the text of each token that content cannot hold
    edges: dict[Slot, list[TemplateSegment]] = field(default_factory=dict)
    free: dict[Slot, frozenset[int]] = field(default_factory=dict)  # the control tokens that a slot may hold after all
    samples: list[tuple[str, bool]] = field(default_factory=list)  # what it was learned from: a text, and if a prompt

    def connect(
        self, source: Slot, atoms: tuple[Atom, ...], target: Slot, departure: Departure | None = None
    ) -> TemplateSegment:
        """Return the segment with these ends and atoms, which is added if it is new."""
        for segment in self.between(source, target):
            if segment.atoms == atoms:
                return segment
        self.edges.setdefault(source, []).append(segment := TemplateSegment(source, atoms, target, departure=departure))
        return segment

    def between(self, source: Slot, target: Slot) -> list[TemplateSegment]:
        return [segment for segment in self.edges.get(source, ()) if segment.target == target]

    @property
    def segments(self) -> list[TemplateSegment]:
        return [segment for edges in self.edges.values() for segment in edges]

    def spell(self, atom: Atom) -> str:
        return self.control[atom] if isinstance(atom, int) else atom
