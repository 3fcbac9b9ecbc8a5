"""What the self-tests share: sample sequences, a model made ready for them, and how close is equal."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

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


@contextmanager
def without_dropout(model: PreTrainedModel) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    try:
        model.eval()
        yield
    finally:
        for module in training:
            module.training = True


class CopyingBeforeWrites(TorchFunctionMode):
    """In here, a parameter gets memory of its own before a model writes to it, as RWKV does for inference."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name.endswith("_") and not name.endswith("__") and args and isinstance(args[0], nn.Parameter):
            args[0].data = args[0].data.clone()
        return func(*args, **kwargs or {})
