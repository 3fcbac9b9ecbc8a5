"""What was compared, and on how many rows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from padwise.wording import count, listed

TRAINING = "training"
USES = {"train": TRAINING, "generate": "generation", "run": "a forward pass with no training"}


@dataclass
class Compared:
    batches: int = 0  # none for the rows of a file
    rows: int = 0
    sequences: int = 0
    references: Counter[str] = field(default_factory=Counter)  # how many sequences were compared with each
    losses: Counter[str] = field(default_factory=Counter)  # how many have the loss on each choice of tokens
    cut: int = 0
    sampled: int = 0  # sequences that the model wrote in part. Only what stands around its samples has a reference
    seen_sampling: int = 0  # those of them that were also held against the ids that the model was seen to sample
    run_alone: int = 0
    uses: Counter[str] = field(default_factory=Counter)  # how many batches a script was seen to use in each way
    rerun_with: list[str] = field(default_factory=list)  # the kinds of tokens that were changed, to see what moves
    data_set_rows: int = 0  # rows of the data set that were checked as the collator prepares them, beside the batches
    data_set_size: int = 0
    sources: str = ""  # the texts or chats behind the batches that were checked
    other_models: list[str] = field(default_factory=list)  # whose calls were checked too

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
            seen = f"{self.seen_sampling:,}" if self.seen_sampling else "none"
            yield (
                "sampled",
                f"{count(self.sampled, 'sequence')}, {seen} compared with the ids that the sampler returned",
            )
        if self.cut:
            yield "cut", count(self.cut, "sequence")
        if self.run_alone:
            yield "run alone", count(self.run_alone, "sequence")
        if self.uses.keys() - {TRAINING}:
            yield "used for", "; ".join(f"{use} ({count(n, 'call')})" for use, n in self.uses.items())
        if self.rerun_with:
            yield "run again", f"with changes to {listed(self.rerun_with)}"
        if self.data_set_rows:
            yield "data set", f"{self.data_set_rows:,} of {count(self.data_set_size, 'row')}, as collated"
        if self.sources:
            yield "sources", self.sources
        if self.other_models:
            yield "other models", listed(self.other_models)

    def _shares(self, counts: Counter[str]) -> str:
        return "; ".join(name if n == self.sequences else f"{name} ({n:,})" for name, n in counts.most_common())
