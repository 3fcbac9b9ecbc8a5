"""What was compared, and on how many rows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from padwise.wording import count


@dataclass
class Compared:
    batches: int = 0  # none for the rows of a file
    rows: int = 0
    sequences: int = 0
    references: Counter[str] = field(default_factory=Counter)  # how many sequences were compared with each
    losses: Counter[str] = field(default_factory=Counter)  # how many have the loss on each choice of tokens
    cut: int = 0
    sampled: int = 0  # sequences of which only the prompt was compared, since the model wrote the rest
    run_alone: int = 0

    def absorb(self, other: "Compared") -> None:
        for name, part in vars(other).items():
            setattr(self, name, getattr(self, name) + part)

    @property
    def extent(self) -> str:
        batches = f" of {self.batches:,} batches" if self.batches > 1 else ""
        return f"{count(self.sequences, 'sequence')} in {count(self.rows, 'row')}{batches}"

    @property
    def lines(self) -> Iterator[tuple[str, str]]:
        yield "compared with", self._shares(self.references) or "nothing: only the layout was checked"
        if self.losses:
            yield "loss on", self._shares(self.losses)
        if self.sampled:
            yield "sampled", f"{count(self.sampled, 'sequence')}, of which the prompts were compared"
        if self.cut:
            yield "cut", count(self.cut, "sequence")
        if self.run_alone:
            yield "run alone", count(self.run_alone, "sequence")

    def _shares(self, counts: Counter[str]) -> str:
        return "; ".join(name if n == self.sequences else f"{name} ({n:,})" for name, n in counts.most_common())
