"""What is known of a run, beyond each of its batches."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from padwise.audit.measure.batch.parsed_batch import ParsedBatch
from padwise.audit.measure.sources import Sources
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.reading import read_available
from padwise.errors import PadwiseError

_SAME_ROW = 0.8  # a cosine
_CANCELLED = 0.25  # of a gradient's size, which dropout may leave of two that are opposed


@dataclass(frozen=True)
class TrainerSettings:
    """What the recorder's `settings_of` found. Row numbers count from 0, and are those of a sample."""

    max_length: int | None = None
    rows: int = 0
    dropped: int = 0  # rows that the trainer filtered out for their length
    sequences: Sequence[tuple[int, int, bool, Sequence[int]]] = ()
    is_packed: bool = False
    teaches_preferences: bool = False
    masked_by: str | None = None  # a setting that asks to leave the prompts out of the loss, or the rows' "labels"
    same_sides: Sequence[int] = ()
    token_ids: Sequence[int] = ()


class FrozenRows(NamedTuple):
    ids: Sequence[int]  # of the added tokens whose rows in one table cannot learn
    rows: NDArray[np.float32]  # typical ones, and then theirs


@dataclass(frozen=True)
class Training:
    batches: Sequence[ParsedBatch]
    settings: TrainerSettings
    frozen: Mapping[str, FrozenRows]  # of the "input" and the "output" table
    origin_name: str
    is_adapter: bool
    sources: Sources = field(default_factory=Sources)
    data_set: Sequence[ParsedBatch] = ()  # a sample of its rows, as the collator prepares them
    are_windows: bool = False  # its rows are cut from a stream of documents
    sample_row: tuple[int, Sequence[float]] | None = None  # a token's id, and its embedding in the model
    has_lost_sources: bool = False  # the script was ended before they were written
    unseen_training: Literal["this model", "another model", "after the time limit"] | None = None

    @property
    def trained(self) -> list[ParsedBatch]:
        return [batch for batch in self.batches if batch.is_trained]

    @property
    def opposed_rows(self) -> list[tuple[int, int]]:
        """The batch and the row of each sequence whose gradient cancels that of an earlier one with the same ids."""
        earlier: dict[bytes, list[NDArray[np.float64]]] = {}
        found = []
        for number, batch in enumerate(self.batches):
            is_known = batch.is_trained and not batch.is_sampled and len(batch.observed.pulls) == len(batch.ids)
            for row, pull in enumerate(np.array(batch.observed.pulls) if is_known else ()):
                same = earlier.setdefault(batch.ids[row, ~batch.pads[row]].tobytes(), [])
                if any(np.linalg.norm(pull + each) < _CANCELLED * np.linalg.norm(pull) for each in same):
                    found.append((number, row))
                same.append(pull)
        return found

    @property
    def has_weights_of_origin(self) -> bool | None:
        """Whether the embeddings were loaded from the model's files, and not made from its config. None if unknown."""
        rows = self.origin.input_rows if self.origin else None
        if rows is None or self.sample_row is None or rows.shape[1:] != (len(self.sample_row[1]),):
            return None
        stored, own = rows[[min(self.sample_row[0], len(rows) - 1)]][0], np.array(self.sample_row[1])
        return bool(stored @ own > _SAME_ROW * np.linalg.norm(stored) * np.linalg.norm(own))

    @cached_property
    def origin(self) -> Checkpoint | None:
        """The files that the model was loaded from, as far as they can be read."""
        with suppress(PadwiseError):
            origin = read_available(self.origin_name) if self.origin_name else None
            return None if origin is None or origin.base_problem or origin.needs_tokenizer_code else origin
        return None
