"""A batch, with all that was learned of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from padwise.audit.measure.batch.comparison import Placed
from padwise.audit.measure.batch.execution import Execution
from padwise.audit.measure.batch.parsed_batch import ParsedBatch
from padwise.records.unpacking import Flags


@dataclass(frozen=True)
class AloneResult:
    """What the model's head reads in a batch, against what it reads when each sequence runs alone."""

    differs: Flags
    tolerance: float  # relative, for each token or row
    sequences: int
    dtype: str


@dataclass(frozen=True)
class ExaminedBatch:
    parsed: ParsedBatch
    execution: Execution
    differences: Sequence[Placed] | str  # or why it could not be compared
    has_endings: bool  # some sequence has one, here or in a batch that was judged with this one
    alone: AloneResult | None = None
