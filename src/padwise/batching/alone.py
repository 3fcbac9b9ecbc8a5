"""What the self-tests share: sample sequences, and how close is equal."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padwise.checkpoint.spec import TokenSpec
from padwise.errors import ModelError


def sample_sequences(spec: TokenSpec, lengths: Sequence[int]) -> list[NDArray[np.int64]]:
    """Ids from past the special tokens, which mostly come first or last."""
    rows = spec.embedding_rows or 2
    first, random = min(1000, rows // 4), np.random.default_rng(0)
    return [random.integers(first, min(first + 1000, rows * 3 // 4), length) for length in lengths]


def require_close(found: Tensor, expected: Tensor, problem: str, *, precision: torch.dtype) -> None:
    if precision == torch.float32 and found.is_cuda:  # where a product may be taken in TF32, with as many digits
        precision = torch.float16
    difference = float((found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-20))
    if not difference <= max(1e-3, 16 * torch.finfo(precision).eps):
        raise ModelError(f"{problem}, by {difference:.1%}")
