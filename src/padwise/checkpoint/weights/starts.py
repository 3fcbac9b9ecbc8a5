"""How padwise starts a new embedding row, and how to tell later whether training has moved it from there."""

import numpy as np

from padwise.checkpoint.weights.tensors import Rows

# Of each column's spread. It sets the rows apart in bfloat16 too, and moves their logits far less than they trail by.
_NOISE = 0.04
_ROUNDING = 2**-8  # of a row's norm: more than bfloat16 moves it


def start_noise(token_id: int, std: Rows) -> Rows:
    """Draw a new row's noise. It is seeded by id, so that tied tables get the same, and a check can draw it again."""
    return np.asarray(_NOISE * std * np.random.default_rng(token_id).standard_normal(len(std)))


def carries_start_noise(offset: Rows, token_id: int, std: Rows) -> bool:
    """Tell whether a row's offset from where it may have started leans along this token's noise, beyond chance."""
    noise = start_noise(token_id, std)
    return bool(offset @ noise > 3 / len(std) ** 0.5 * np.linalg.norm(offset) * np.linalg.norm(noise))


def is_same_row(row: Rows, other: Rows, slack: float = 0.0) -> bool:
    """Tell whether two rows are equal, up to rounding and a distance of `slack`."""
    return bool(np.linalg.norm(row - other) <= _ROUNDING * np.linalg.norm(row) + slack)
