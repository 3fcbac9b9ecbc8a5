"""What is known of a batch of speech, which has sound in place of `input_ids`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from padwise.batching.tolerance import tolerance_at


@dataclass(frozen=True)
class PaddingEffect:
    """Whether a row's result with its padding differs from its result without."""

    row: int
    distance: float  # as a share of the result's size
    differs: bool
    differs_under_mask: bool

    @staticmethod
    def of(measured: Mapping[str, Any]) -> "PaddingEffect | str | None":
        """Read the recorder's measurement. It is None if no row is padded, or the reason that there is none."""
        if not measured or "problem" in measured:
            return measured.get("problem")
        tolerance, distance = tolerance_at(measured["epsilon"]), measured["as_given"]
        return PaddingEffect(measured["row"], distance, distance > tolerance, measured["under_mask"] > tolerance)


@dataclass(frozen=True)
class Speech:
    key: str  # of the sound
    axis: int  # that counts its frames
    frames: int
    lengths: Sequence[int]  # of each row, before the run of equal frames at its end
    masked_lengths: Sequence[int] | None
    ends_in_zeros: Sequence[bool]
    padding: PaddingEffect | str | None = "the model was not run"

    @property
    def is_padded(self) -> bool:
        return min([*self.lengths, *(self.masked_lengths or ())]) < self.frames
