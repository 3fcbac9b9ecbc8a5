"""The functions that turn one row's logits into its scores. No row's bits depend on another row, or on threads."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from padwise.runtime.pooling.unsupported import UnsupportedError

Floats = NDArray[np.float32]
Activation = Callable[[Floats], Floats]


def identity(values: Floats) -> Floats:
    return values


def softmax(values: Floats) -> Floats:
    powers = np.exp(values - values.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def sigmoid(values: Floats) -> Floats:
    return np.exp(-np.logaddexp(np.float32(0), -values))


def named_activation(path: str, weights: Mapping[str, torch.Tensor] | None = None) -> Activation:
    """Make the activation that `path` names, such as torch.nn.modules.activation.Tanh. Nothing is imported for it."""
    found = getattr(torch.nn, path.rpartition(".")[2], None) if path.startswith("torch.") else None
    if not (isinstance(found, type) and issubclass(found, torch.nn.Module)):
        raise UnsupportedError(f"the activation {path!r}")
    try:
        module = found().eval().requires_grad_(False)
        if weights:
            module.load_state_dict(weights)
    except (TypeError, RuntimeError) as error:
        raise UnsupportedError(f"the activation {path!r}") from error

    def activate(values: Floats) -> Floats:
        # A vector at a time, since torch parts more than that among its threads, and rounds each part's end otherwise.
        rows = [module(torch.tensor(row)[None])[0].numpy() for row in np.atleast_2d(values)]
        return np.stack(rows) if values.ndim == 2 else rows[0]

    return activate
