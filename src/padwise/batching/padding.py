"""Where each sequence sits in a padded batch. The one place that builds masks and positions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from padwise.checkpoint.spec import TokenSpec
from padwise.errors import PadwiseError

Side = Literal["left", "right"]


@dataclass(frozen=True)
class Layout:
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]
    width: int

    @staticmethod
    def of(lengths: Sequence[int], side: str, width: int | None = None, multiple: int | None = None) -> "Layout":
        sizes = np.asarray(lengths, dtype=np.int64)
        longest = int(sizes.max())
        if width is not None and longest > width:
            raise PadwiseError(
                f"Example {sizes.argmax()} has {longest} tokens, more than pad_to={width}. "
                f"Raise pad_to, or encode with SafeTokenizer(model, max_length={width}, overflow='truncate')."
            )
        width = width or longest + -longest % (multiple or 1)
        return Layout(width - sizes if side == "left" else np.zeros_like(sizes), sizes, width)

    def pad(self, rows: Sequence[Any], value: int) -> NDArray[np.int64]:
        """Build a padded array. `rows` holds the real tokens' values in order, in any number of parts."""
        padded = np.full((len(self.lengths), self.width), value, dtype=np.int64)
        padded[self._is_real()] = np.concatenate(rows)
        return padded

    def mask(self) -> NDArray[np.int64]:
        return self._is_real().astype(np.int64)

    def positions(self, offset: int) -> NDArray[np.int64]:
        """Count each sequence from `offset`. Pads get a low position, as dynamic RoPE scales by the highest."""
        return np.where(self._is_real(), self._steps() + offset, max(offset - 1, 0))

    def _steps(self) -> NDArray[np.int64]:
        return np.arange(self.width, dtype=np.int64) - self.starts[:, None]

    def _is_real(self) -> NDArray[np.bool_]:
        steps = self._steps()
        return (steps >= 0) & (steps < self.lengths[:, None])


def model_inputs(spec: TokenSpec, layout: Layout, sequences: Sequence[Any], pad_id: int) -> dict[str, NDArray[Any]]:
    """Build the ids, mask and positions with which each sequence gets the result that it gets alone."""
    inputs = {"input_ids": layout.pad(sequences, pad_id), "attention_mask": layout.mask()}
    # Under pads on the right a model's own count is right, wherever it starts.
    is_left_to_the_model = spec.architecture.position_offset is None and not layout.starts.any()
    if spec.architecture.takes_positions and not is_left_to_the_model:
        inputs["position_ids"] = layout.positions(spec.position_offset)
    return inputs


def choose_pad_id(spec: TokenSpec) -> int:
    """Choose the model's own pad if it is usable. The mask hides it, so otherwise any id with a row will do."""
    candidates = [
        spec.pad and spec.pad.id,
        spec.architecture.config_pad_id,
        spec.eos and spec.eos.id,
        *spec.stop_ids,
        0,
    ]
    rows = spec.embedding_rows or float("inf")
    return next(each for each in candidates if isinstance(each, int) and 0 <= each < rows)
