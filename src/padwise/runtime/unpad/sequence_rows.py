"""`SequenceRows`: a batch laid out again, with a row for each sequence and its pads on the right.

In that layout a token's column is its position, so a model's own code gives each sequence the positions and masks that
it has alone, however it works them out. Only the cheap steps before the layers run in it.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padwise.batch_keys import BATCH_LAYOUT


class SequenceRows:
    def __init__(self, real: NDArray[np.bool_], lengths: NDArray[np.int64], device: torch.device) -> None:
        """Lay out the tokens that `real` marks in the batch. Row by row, they are sequences of these `lengths`."""
        self.lengths = lengths
        self.real: NDArray[np.bool_] = np.arange(lengths.max()) < lengths[:, None]
        self.shape: tuple[int, ...] = self.real.shape
        self._batch_shape = real.shape
        slots = np.zeros(self.shape, np.int64)
        slots[self.real] = np.flatnonzero(real)
        self._slots, self._is_pad = torch.from_numpy(slots).to(device), torch.from_numpy(~self.real).to(device)

    def inputs(self, given: Mapping[str, Any], per_token: Collection[str], pad_id: int) -> dict[str, Any]:
        """Return a call's inputs in this layout. Those named in `per_token` move, if they have the batch's shape."""
        inputs = {name: value for name, value in given.items() if name not in ("seq_idx", *BATCH_LAYOUT)}
        for name, value in inputs.items():
            if name == "position_ids" and value is not None:
                inputs[name] = self._arranged(value.expand(*value.shape[:-2], *self._batch_shape), value.ndim - 2)
            elif name in per_token and torch.is_tensor(value) and value.shape[:2] == self._batch_shape:
                inputs[name] = self._arranged(value, 0, pad_id if name == "input_ids" else 0)
        return inputs | {"attention_mask": (~self._is_pad).long()}

    def _arranged(self, batch: Tensor, dim: int, filler: int = 0) -> Tensor:
        rows = batch.flatten(dim, dim + 1)[(slice(None),) * dim + (self._slots.to(batch.device),)]
        is_pad = self._is_pad.to(batch.device)
        return rows.masked_fill(is_pad.view(*self.shape, *[1] * (rows.ndim - dim - 2)), filler)
