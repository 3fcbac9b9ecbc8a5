"""The two passes that look at every id of a part. They set the speed of the whole check."""

from collections.abc import Sequence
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


def long_runs(ids: NDArray[Any]) -> NDArray[np.int64]:
    """Return [runs, 2]: the start and end of each long run of one id. It must cover one whole stride."""
    every, steps = ids[::_STRIDE].copy(), np.arange(1, _STRIDE)
    covered = np.flatnonzero(every[1:] == every[:-1]) * _STRIDE
    for step in (_STRIDE // 2, *steps):
        covered = covered[ids[covered + step] == ids[covered]]
    starts = covered[np.diff(covered, prepend=-2 * _STRIDE) > _STRIDE]
    lasts = covered[np.diff(covered, append=len(ids) + _STRIDE) > _STRIDE] + _STRIDE

    def reach(places: NDArray[np.int64], direction: int) -> NDArray[np.int64]:
        near = places[:, None] + direction * steps
        is_alike = (ids.take(near, mode="clip") == ids[places, None]) & (near >= 0) & (near < len(ids))
        reached: NDArray[np.int64] = places + direction * is_alike.cumprod(1).sum(1)
        return reached

    runs = np.stack([reach(starts, -1), reach(lasts, 1) + 1], 1)
    long: NDArray[np.int64] = runs[runs[:, 1] - runs[:, 0] >= LONG_RUN]
    return long
