"""Measure padwise's promise, that a sequence gets the same result in a batch as it gets alone.

Every comparison of a model's results takes its distance from here.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padwise.batching.tolerance import tolerance_at
from padwise.checkpoint.spec import TokenSpec
from padwise.errors import ModelError

Batch = Mapping[str, Any]
Forward = Callable[[Batch], Tensor]  # It gives [rows, columns, size], or [rows, size] from a head that pools.


@dataclass(frozen=True)
class Gap:
    """How far results are from those that were expected. A NaN is never equal."""

    differs: NDArray[np.bool_]  # for each vector, such as one token's logits
    relative: float  # the distance over all the vectors, as a share of their size
    largest: float  # the difference in one number
    tolerance: float

    @staticmethod
    def between(found: Tensor, expected: Tensor, precision: torch.dtype, least_size: float = 1) -> "Gap":
        """Compare vectors along the last axis. `precision` is the one in which they were computed."""
        found, expected = found.detach().float(), expected.detach().float()
        # A banned token's logit is so low that it would hide any difference in the others.
        is_banned = (found <= -1e4) & (expected <= -1e4)
        found, expected = found.masked_fill(is_banned, 0), expected.masked_fill(is_banned, 0)
        if precision == torch.float32 and found.is_cuda:  # A product may be taken in TF32, with as many digits.
            precision = torch.float16
        tolerance, difference = tolerance_at(torch.finfo(precision).eps), found.sub_(expected)
        distances, sizes = difference.norm(dim=-1), expected.norm(dim=-1)
        # A short vector, such as a score near zero, may be as far off as one of `least_size`.
        is_near = distances <= tolerance * sizes.clamp(min=least_size)
        relative = float(distances.norm() / sizes.norm().clamp(min=1e-20))
        return Gap(~np.atleast_1d(is_near.cpu().numpy()), relative, float(difference.abs_().max()), tolerance)

    @property
    def is_rounding(self) -> bool:
        """Judge all the vectors together, since in half precision one token may round to another expert."""
        return self.relative <= self.tolerance

    def require_rounding(self, problem: str) -> None:
        if not self.is_rounding:
            raise ModelError(f"{problem}, by {self.relative:.2%}")


class Alone:
    """What some sequences give when each runs by itself, against which any batch of them can be held."""

    def __init__(self, forward: Forward, sequences: Iterable[Any], precision: torch.dtype) -> None:
        """Each of `sequences` is its ids, or a batch of only that sequence."""
        self._forward, self._precision = forward, precision
        batches = (each if isinstance(each, Mapping) else {"input_ids": np.array([each])} for each in sequences)
        self.outputs = torch.cat([forward(batch).flatten(0, -2) for batch in batches])

    def gap(self, batch: Batch, real: NDArray[Any] | None = None) -> Gap:
        """Run a batch that holds the sequences in order. `real` marks their tokens, where it has no mask that does."""
        outputs, real = self._forward(batch), batch.get("attention_mask") if real is None else real
        if outputs.ndim > 2 and real is not None:
            outputs = outputs[torch.as_tensor(real != 0)]
        return Gap.between(outputs.flatten(0, -2), self.outputs, self._precision)


def on_device(batch: Batch, device: torch.device) -> dict[str, Any]:
    """Turn a batch's arrays into tensors on the device, and leave its other values as they are."""
    tensors = dict(batch)
    for key, value in batch.items():
        if isinstance(value, list | tuple | np.ndarray | Tensor):
            tensors[key] = torch.as_tensor(value if isinstance(value, Tensor) else np.asarray(value), device=device)
    return tensors


def sample_sequences(spec: TokenSpec, lengths: Sequence[int]) -> list[NDArray[np.int64]]:
    """Draw ids from past the special tokens, which mostly come first or last."""
    rows = spec.embedding_rows or 2
    first, random = min(1000, rows // 4), np.random.default_rng(0)
    return [random.integers(first, min(first + 1000, rows * 3 // 4), length) for length in lengths]
