"""How data was read: which columns as what, and what was assumed or skipped."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

from padwise.errors import RecordError
from padwise.messages.values import plain_name
from padwise.records.reader import Row
from padwise.records.record import Chat, Exchange, Group, Packed, Preference, Text, Tokenized, sequences_of
from padwise.wording import count, listed

_MOST_LINES = 20
_KINDS = {
    Text: "a text",
    Exchange: "a prompt and any answer",
    Chat: "a chat",
    Preference: "a preference pair",
    Group: "a prompt and its answers",
    Tokenized: "ids",
    Packed: "ids",
}


@dataclass
class ReadLog:
    """Notes on reading. It keeps the first lines of each kind, and counts the rest."""

    notes: list[str] = field(default_factory=list)
    readings: Counter[str] = field(default_factory=Counter)
    more_notes: int = 0

    def add(self, notes: Iterable[str], reading: str | None, rows: int = 1) -> None:
        for note in notes:
            if len(self.notes) < _MOST_LINES:
                self.notes.append(note)
            else:
                self.more_notes += 1
        if reading:
            has_room = reading in self.readings or len(self.readings) < _MOST_LINES
            self.readings[reading if has_room else "other columns"] += rows

    def absorb(self, later: "ReadLog") -> None:
        self.add(later.notes, None)
        self.more_notes += later.more_notes
        for reading, rows in later.readings.items():
            self.add((), reading, rows)

    @property
    def lines(self) -> list[tuple[str, str]]:
        """Return the log's lines, each with its heading."""
        notes = [*self.notes, f"And {count(self.more_notes, 'more such line')}."] if self.more_notes else self.notes
        readings = (f"{count(rows, 'row')}: {reading}" for reading, rows in self.readings.items())
        return [*(("files", note) for note in notes), *(("columns", reading) for reading in readings)]


def reading_of(row: Row, *, answers_are_chats: bool) -> str | None:
    """Say in words how a row's columns were read, or return None if they could not be."""
    if isinstance(row.record, RecordError):
        return None
    first = sequences_of(row.record)[0]
    has_template = isinstance(first, Chat) or (answers_are_chats and isinstance(first, Exchange))
    kind = "a pair of texts" if isinstance(first, Text) and first.pair is not None else _KINDS[type(row.record)]
    kind = "a rollout's ids" if isinstance(first, Tokenized) and first.rollout else kind
    used, unused = (row.columns.used, tuple(row.columns.unused)) if row.columns else ((), ())
    if row.kept:
        unused = tuple(name for name in unused if plain_name(name) not in map(plain_name, row.kept))
    return _in_words(used, unused, kind, has_template)


@lru_cache(maxsize=256)
def _in_words(used: tuple[str, ...], unused: tuple[str, ...], kind: str, has_template: bool) -> str:
    read = f"{listed(map(repr, used), most=8) or 'each'} as {kind}, {'with the' if has_template else 'with no'}"
    return f"{read} chat template" + (f"; not used: {listed(map(repr, unused))}" if unused else "")
