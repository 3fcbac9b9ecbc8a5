"""Keep sequences on disk until their rows are known."""

from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray


class Spill:
    """Each token's columns stand side by side, so that a sequence takes one read. Memory holds only the lengths."""

    def __init__(self, file: IO[bytes], columns: Sequence[str]) -> None:
        self._file, self._columns, self._lengths = file, columns, array("q")

    def add(self, tokens: NDArray[np.int32], lengths: Sequence[int]) -> None:
        """`tokens` is [tokens, columns], for sequences of these lengths."""
        self._file.write(tokens.tobytes())
        self._lengths.extend(lengths)

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        """Nothing can be added once this is read."""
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
