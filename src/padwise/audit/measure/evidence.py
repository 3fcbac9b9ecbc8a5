"""The rows that show a fault: all are counted, and the first are kept."""

from collections import Counter
from dataclasses import dataclass, field

from padwise.audit.finding import Location
from padwise.records.reader import Row

MAX_LOCATIONS = 1000


@dataclass
class Evidence:
    rows: int = 0
    locations: list[Location] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # of the characters, tokens or kinds involved
    drawing: tuple[str, ...] = ()  # of the first place, among tokens
    _last: Row | None = None

    def __bool__(self) -> bool:
        return self.rows > 0

    def add(self, row: Row, excerpt: str | None = None) -> bool:
        """Count a row. Return False if it is counted already, for the other side of a preference pair."""
        if row is self._last:
            return False
        self._last = row
        self.rows += 1
        if len(self.locations) < MAX_LOCATIONS:
            self.locations.append(Location(row.file, None, row.number, row.line, excerpt))
        return True

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_last": None}

    def absorb(self, other: "Evidence") -> None:
        self.rows += other.rows
        self.locations += other.locations[: MAX_LOCATIONS - len(self.locations)]
        self.counts += other.counts
        self.drawing = self.drawing or other.drawing


def excerpt(text: str, at: int = 0) -> str:
    """Return the text around an offset."""
    start = max(at - 20, 0)
    end = start + 60
    return ("…" if start > 0 else "") + text[start:end] + ("…" if end < len(text) else "")
