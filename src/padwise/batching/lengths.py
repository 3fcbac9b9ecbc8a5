"""Check and sort the lengths that a user gives."""

from collections.abc import Iterable
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from padwise.errors import PadwiseError


def require_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise PadwiseError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def as_lengths(lengths: Iterable[int], limit: int, limit_name: str) -> NDArray[np.int64]:
    """Return the lengths as an array. Raises unless each is a whole number from 1 to `limit`."""
    require_count(limit_name, limit)
    if limit >= 2**31:
        raise PadwiseError(f"{limit_name} is {limit:.0e}, as a tokenizer's is when it is unset. Give a real length.")
    wrong_kind = PadwiseError("lengths is a flat list of whole numbers: how many tokens each sequence has.")
    try:
        array = np.asarray(lengths if hasattr(lengths, "__array__") else list(lengths))
    except (TypeError, ValueError) as error:
        raise wrong_kind from error
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise wrong_kind
    if array.size and array.min() < 1:
        raise PadwiseError(f"Sequence {array.argmin()} has {array.min()} tokens. Remove empty rows from the data.")
    if array.size and array.max() > limit:
        index = int((array > limit).argmax())
        raise PadwiseError(
            f"Sequence {index} has {array[index]:,} tokens, more than {limit_name}={limit}. "
            f"Raise {limit_name}, or cut, split or drop the long sequences first."
        )
    return array.astype(np.int64, copy=False)


def stable_order(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """Run `argsort` on the smallest type that holds the keys. numpy sorts 16 bits by radix, several times as fast."""
    return np.argsort(keys.astype(np.min_scalar_type(keys.max(initial=0))), kind="stable")


def steps_within(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Count 0, 1, 2... for each length, end to end."""
    steps: NDArray[np.int64] = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    return steps
