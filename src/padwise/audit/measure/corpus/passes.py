"""The two passes that look at every id of a part. They set the speed of the whole check."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

LONG_RUN = 128  # tokens. Indentation and rules of dashes stay below this
_BLOCK = 2**18  # ids whose temporaries stay in the processor's cache
_STRIDE = LONG_RUN // 2


def unusual_places(ids: NDArray[Any], special: Sequence[int], vocabulary: int) -> NDArray[np.int64]:
    """Find the special tokens, and the ids that are out of range."""
    unsigned = ids.view(f"u{ids.itemsize}")
    limit = min(vocabulary, int(np.iinfo(ids.dtype).max) + 1)
    # One comparison passes over the widest stretch of plain ids. What is below it wraps round to above.
    edges = [-1, *(each for each in special if each < limit), limit]
    below, above = max(pairwise(edges), key=lambda pair: pair[1] - pair[0])
    first, plain = (
        unsigned.dtype.type(min(each, np.iinfo(unsigned.dtype).max)) for each in (below + 1, above - below - 1)
    )
    found = [np.zeros(0, np.int64)]
    for start in range(0, len(ids), _BLOCK):
        block = unsigned[start : start + _BLOCK]
        found.append(start + np.flatnonzero((block - first if first else block) >= plain))
    places = np.concatenate(found)
    values = ids[places].astype(np.int64)
    kept: NDArray[np.int64] = places[(values < 0) | (values >= vocabulary) | np.isin(values, special)]
    return kept


def long_runs(ids: NDArray[Any]) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each long run of one id. It must hold two ids that are a stride apart."""
    every = ids[::_STRIDE].copy()
    suspects = np.flatnonzero(every[1:] == every[:-1])
    for step in (1, _STRIDE // 2, _STRIDE - 1):
        suspects = suspects[ids[suspects * _STRIDE + step] == every[suspects]]
    for group in np.split(suspects, np.flatnonzero(np.diff(suspects) > 3) + 1) if len(suspects) else ():
        start = max(int(group[0]) - 1, 0) * _STRIDE
        near = ids[start : (int(group[-1]) + 2) * _STRIDE]
        edges = start + np.concatenate([[0], np.flatnonzero(near[1:] != near[:-1]) + 1, [len(near)]])
        for index in np.flatnonzero(np.diff(edges) >= LONG_RUN):
            yield int(edges[index]), int(edges[index + 1])
