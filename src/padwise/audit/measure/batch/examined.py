"""A batch, with all that was learned of it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from padwise.audit.measure.batch.dependence import Dependence, Leak
from padwise.audit.measure.batch.images import ImageDifferences
from padwise.audit.measure.batch.observed import Reruns
from padwise.audit.measure.batch.parsed_batch import ParsedBatch
from padwise.audit.measure.reference.difference import Placed
from padwise.audit.recorder.calls import execution_of
from padwise.records.unpacking import Flags


@dataclass(frozen=True)
class Execution:
    """How a loaded model runs a batch, which its files do not say."""

    has_known_class: bool = True  # Otherwise only a measurement can say what its tokens see.
    is_unpadded: bool = False
    attention: str = ""
    is_checkpointing: bool = False  # which turns the cache off
    reads_packed_positions: bool = True  # transformers before 4.53 does so only under flash-attention
    token_types: list[str] | None = None  # those that its `forward` names. None if only its files are at hand

    @staticmethod
    def of(model: Any) -> "Execution":
        return Execution() if model is None else Execution(**execution_of(model))


@dataclass(frozen=True)
class AloneResult:
    """What the model's head reads in a batch, against what it reads when each sequence runs alone."""

    differs: Flags
    tolerance: float  # relative, for each token or row
    sequences: int
    dtype: str
    reruns: Reruns


@dataclass(frozen=True)
class ExaminedBatch:
    parsed: ParsedBatch
    execution: Execution
    differences: Sequence[Placed] | str  # or why it could not be compared
    has_endings: bool  # some sequence has one, here or in a batch that was judged with this one
    holds_chats: bool  # some of those sequences are chats
    alone: AloneResult | None = None
    dependence: Dependence = field(default_factory=Dependence)
    ruled_out: Collection[Leak] = ()  # by a measurement, here or on a batch that was judged with this one
    images: ImageDifferences = field(default_factory=ImageDifferences)
