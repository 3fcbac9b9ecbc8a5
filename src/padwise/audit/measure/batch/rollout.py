"""A sequence that a model wrote in part, and where its samples stand in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from padwise.records.unpacking import Flags


@dataclass(frozen=True)
class Sample:
    """What a model was seen to write in one go."""

    prompt: tuple[int, ...]
    ids: tuple[int, ...]
    has_stopped: bool  # its last id is a stop id
    may_end_in_pad: bool = False  # that id may be the first pad after a stop string, and not the model's choice
    is_own: bool = True  # the model that is trained wrote it, or a copy of that model, and not a teacher


class Likeness(Enum):
    """How some tokens of a sequence resemble a sample."""

    SAME_IDS = auto()  # or the first of them
    SAME_TEXT = auto()  # but for white space and special tokens
    SIMILAR_TEXT = auto()


@dataclass(frozen=True)
class SampleSpan:
    """The tokens of a sequence that stand for one sample."""

    start: int
    end: int
    has_ending: bool  # its last token is a stop id
    sample: Sample | None = None  # None if only the loss mask says that these tokens were sampled
    likeness: Likeness = Likeness.SAME_IDS
    follows_prompt: bool = True  # the tokens before it are those that it was sampled from

    @property
    def tokens(self) -> slice:
        return slice(self.start, self.end)

    @property
    def is_as_sampled(self) -> bool:
        return self.likeness is Likeness.SAME_IDS and self.follows_prompt


@dataclass(frozen=True)
class Rollout:
    row: int
    columns: NDArray[np.intp]  # of each token in its batch
    ids: NDArray[np.int64]
    trained: Flags | None  # None if nothing says which tokens are trained
    prompt_length: int | None = None  # before the first sample. None if that is unknown
    spans: Sequence[SampleSpan] = ()  # the samples that are replies in it, in their order
    quotes: Sequence[SampleSpan] = ()  # untrained copies of samples, which may stand in any message

    def is_trained(self, span: SampleSpan) -> bool:
        return self.trained is not None and bool(self.trained[span.tokens].any())

    @property
    def is_seen(self) -> bool:
        """Whether its samples were seen as the model wrote them."""
        return any(span.sample for span in self.spans)

    @property
    def changed_span(self) -> SampleSpan | None:
        """The first trained sample that has other ids or another prompt than when it was sampled."""
        return next((span for span in self.spans if self.is_trained(span) and not span.is_as_sampled), None)
