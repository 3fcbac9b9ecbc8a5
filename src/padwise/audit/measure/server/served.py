"""What a server did with each sample, as plain values."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

from padwise.audit.measure.server.client import Kind
from padwise.audit.measure.server.differences import IdCause, IdDifference
from padwise.audit.measure.server.stopping import ServerStopping
from padwise.wording import count, listed


class SampleGroup(Enum):
    TEXTS = "texts"
    CHATS = "chats"
    TOOL_CHATS = "chats with tools"

    def counted(self, number: int) -> str:
        noun, _, rest = self.value.partition(" ")
        return f"{count(number, noun.removesuffix('s'))} {rest}".rstrip()


class Basis(Enum):
    """What of a sample was compared."""

    IDS = "ids"
    COUNT = "count"
    REFUSED = "refused"  # by the server
    NO_REFERENCE = "no reference"  # the model's own files give it no ids


@dataclass(frozen=True)
class Trial:
    sample: str  # completes "In ..."
    group: SampleGroup
    basis: Basis
    differences: tuple[IdDifference, ...] = ()
    reason: str | None = None  # why less was compared than the ids of a real request
    refusal: str | None = None  # what the server said, if it refused a real request

    @property
    def is_compared(self) -> bool:
        return self.basis in (Basis.IDS, Basis.COUNT)


@dataclass(frozen=True)
class Renamed:
    """An added token whose id is another token at the server."""

    token: str
    id: int
    served: str | None  # None if it has no such id


@dataclass(frozen=True)
class Served:
    url: str
    kind: Kind
    model: str  # the server's name for it
    trials: tuple[Trial, ...]
    renamed: Renamed | None
    stopping: ServerStopping | None  # None for a model that does not generate

    def having(self, *causes: IdCause) -> list[tuple[Trial, IdDifference]]:
        """List the differences with these causes. Chats come first, since they are what most requests are."""
        pairs = [(trial, each) for trial in self.trials for each in trial.differences if each.cause in causes]
        return sorted(pairs, key=lambda pair: pair[0].group is SampleGroup.TEXTS)

    def compared(self, group: SampleGroup) -> list[Trial]:
        return [trial for trial in self.trials if trial.group is group and trial.is_compared]

    @property
    def title(self) -> str:
        return f"{self.kind.value} at {self.url}, serving {self.model}"

    @property
    def lines(self) -> Iterator[tuple[str, str]]:
        for group in SampleGroup:
            outcomes = Counter(_outcome(trial) for trial in self.trials if trial.group is group)
            if outcomes:
                yield group.value, ", ".join(f"{number:,} {outcome}" for outcome, number in outcomes.items())
        if self.stopping:
            yield "generation", self.stopping.in_short

    def to_dict(self) -> dict[str, Any]:
        samples = [
            {
                "sample": trial.sample,
                "group": trial.group.value,
                "compared": trial.basis.value if trial.is_compared else None,
                "differences": [each.cause.value for each in trial.differences],
                "reason": trial.reason,
                "refusal": trial.refusal,
            }
            for trial in self.trials
        ]
        stopping = self.stopping and vars(self.stopping)
        return {"url": self.url, "kind": self.kind.value, "model": self.model, "samples": samples, "stopping": stopping}

    def extent(self, trials: list[Trial]) -> str:
        """Say how many of the compared samples these are, as in "2 of 3 chats and 1 of 17 texts"."""
        numbers = Counter(trial.group for trial in trials)
        return listed(f"{n:,} of {group.counted(len(self.compared(group)))}" for group, n in numbers.items())


def _outcome(trial: Trial) -> str:
    if not trial.is_compared:
        return "not compared"
    if trial.basis is Basis.COUNT:
        return "with another count of tokens" if trial.differences else "with the same count of tokens"
    return "with other ids" if trial.differences else "with the same ids"
