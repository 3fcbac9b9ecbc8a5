"""Lay sequences out as packed Arrow rows, wherever their tokens are kept."""

from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pyarrow
from numpy.typing import NDArray

from padwise.batch_keys import IGNORE_INDEX
from padwise.batching.lengths import steps_within
from padwise.batching.packing.plan import PackingPlan

Overflow = Literal["error", "truncate", "split", "drop"]
# For some sequences, each per-token column's values, end to end, in new arrays.
Fetch = Callable[[NDArray[np.int64]], Mapping[str, NDArray[Any]]]

_TOKENS_AT_A_TIME = 2**20


def packed_rows(plan: PackingPlan, lengths: NDArray[np.int64], fetch: Fetch, position_offset: int = 0) -> Iterator[Any]:
    """Yield record batches with the fetched columns, `position_ids` and `seq_lengths`."""
    order, edges = plan.by_row()
    rows_at_a_time = max(_TOKENS_AT_A_TIME * plan.num_rows // int(lengths.sum()), 1)
    for first, last in pairwise([*range(0, plan.num_rows, rows_at_a_time), plan.num_rows]):
        members = order[edges[first] : edges[last]]
        sizes, sequence_edges = lengths[members], edges[first : last + 1] - edges[first]
        starts = np.concatenate([[0], sizes.cumsum()])
        columns = {**fetch(members), "position_ids": (steps_within(sizes) + position_offset).astype(np.int32)}
        if "labels" in columns:  # so that no collator can train a first token from the sequence before it
            columns["labels"][starts[:-1]] = IGNORE_INDEX
        arrays = {name: _lists(starts[sequence_edges], values) for name, values in columns.items()}
        yield pyarrow.RecordBatch.from_pydict(arrays | {"seq_lengths": _lists(sequence_edges, sizes.astype(np.int32))})


def _lists(edges: NDArray[np.int64], values: NDArray[Any]) -> Any:
    return pyarrow.ListArray.from_arrays(edges.astype(np.int32), values)
