"""Pack a model's new weights into the memory that held its old ones.

Fresh memory costs a page fault for each 4 kB, which takes longer than the packing.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padwise.runtime.kernels.matmul import aligned_zeros

_current: ContextVar["PanelPool | None"] = ContextVar("panel_pool", default=None)


class PanelPool:
    """The memory of one model's packed weights."""

    def __init__(self) -> None:
        self._lent: list[weakref.ref[NDArray[Any]]] = []  # weakly, since a kernel that fails its test is dropped
        self._spare: dict[Any, list[NDArray[Any]]] = defaultdict(list)

    def reclaim(self) -> None:
        """Take back all that was packed. The model that has those weights must never run again."""
        for reference in reversed(self._lent):
            if (panels := reference()) is not None:
                self._spare[panels.shape, panels.dtype].append(panels)
        self._lent = []

    @contextmanager
    def lending(self) -> Iterator[None]:
        """Have the weights that are packed in here use this pool. What they do not need is freed afterwards."""
        before = _current.set(self)
        try:
            yield
        finally:
            _current.reset(before)
            self._spare.clear()

    def lend(self, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        spare = self._spare[shape, np.dtype(dtype)]
        panels = spare.pop() if spare else aligned_zeros(shape, dtype)
        self._lent.append(weakref.ref(panels))
        return panels


def empty_panels(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Return memory for packed weights, from the pool that is lending if there is one. It may hold any values."""
    return pool.lend(shape, dtype) if (pool := _current.get()) else aligned_zeros(shape, dtype)
