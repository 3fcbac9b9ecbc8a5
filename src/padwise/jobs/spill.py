"""Keep sequences on disk until their rows are known."""

from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray


class Spill:
    """Sequences in a file, with each token's columns side by side, for one read each. Memory holds only lengths."""

    def __init__(self, file: IO[bytes], columns: Sequence[str]) -> None:
        self._file, self._columns, self._lengths = file, columns, array("q")

    def add(self, tokens: NDArray[np.int32], lengths: Sequence[int]) -> None:
        """Append sequences of these lengths. `tokens` is [tokens, columns]."""
        self._file.write(tokens.tobytes())
        self._lengths.extend(lengths)

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        """Return each sequence's length. Nothing can be added afterwards."""
        return np.frombuffer(self._lengths, np.int64)

    @cached_property
    def _starts(self) -> NDArray[np.int64]:
        return np.cumsum(self.lengths) - self.lengths

    def fetch(self, members: NDArray[np.int64]) -> dict[str, NDArray[Any]]:
        size, parts = 4 * len(self._columns), []
        for start, length in zip(self._starts[members].tolist(), self.lengths[members].tolist(), strict=True):
            self._file.seek(start * size)
            parts.append(self._file.read(length * size))
        tokens = np.frombuffer(b"".join(parts), np.int32).reshape(-1, len(self._columns))
        return {name: tokens[:, index].copy() for index, name in enumerate(self._columns)}
