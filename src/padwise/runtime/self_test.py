"""What the self-tests share: sample sequences, and how close is equal."""

import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padwise.checkpoint.loading import quiet_transformers
from padwise.checkpoint.spec import TokenSpec
from padwise.errors import ModelError, PadwiseWarning, first_line

Built = TypeVar("Built")


def sample_sequences(spec: TokenSpec, lengths: Sequence[int]) -> list[NDArray[np.int64]]:
    """Ids from past the special tokens, which mostly come first or last."""
    rows = spec.embedding_rows or 2
    first, random = min(1000, rows // 4), np.random.default_rng(0)
    return [random.integers(first, min(first + 1000, rows * 3 // 4), length) for length in lengths]


def require_close(found: Tensor, expected: Tensor, problem: str, *, precision: torch.dtype) -> None:
    difference = float((found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-20))
    if not difference <= max(1e-3, 16 * torch.finfo(precision).eps):
        raise ModelError(f"{problem}, by {difference:.1%}")


def tuned_or_plain(build: Callable[[bool], Built], *, tuned: bool) -> Built:
    """A model that reads its layers' weights itself cannot be tuned, and may still run without pads."""
    problem = None
    with quiet_transformers():
        if tuned:
            try:
                return build(True)
            except Exception as error:
                problem = first_line(error)
        built = build(False)
    if problem:
        warnings.warn(f"The tuned kernels do not fit this model ({problem}), so it runs slower.", PadwiseWarning, 3)
    return built


def reason_for(error: Exception) -> str:
    """Why a self-test failed: our own finding, or whatever the model's code raised."""
    return (
        str(error).rstrip(".") if isinstance(error, ModelError) else f"it fails on a flat batch ({first_line(error)})"
    )
