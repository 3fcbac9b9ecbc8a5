"""`TokenBudgetSampler`: batches with about the same number of tokens, in place of the same number of sequences."""

import sys
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padwise.batching.lengths import as_lengths, require_count, stable_order
from padwise.batching.packing.plan import deal, fewest_rows, histogram_of
from padwise.batching.ranks import rank_and_world_size
from padwise.errors import PadwiseError, PadwiseWarning

STATE_VERSION = 1
_BUCKET_RATIO = 1.05  # lengths this close count as equal, so that batch mates change from epoch to epoch


class TokenBudgetSampler:
    """A DataLoader's `batch_sampler`. No batch takes more than `max_tokens` slots, pads included.

    >>> sorted(map(sorted, TokenBudgetSampler([9, 2, 3, 10, 3], max_tokens=20)))
    [[0, 3], [1, 2, 4]]

    Each full pass moves on to the next epoch. Every epoch has the same number of batches, and so has every rank.

    Args:
        lengths: Each example's number of tokens, in the data set's order.
        max_tokens: The budget. A batch's rows times its longest row is at most this.
        seed: Decides, with the epoch, the order and which examples share a batch.
        flat: For a collator that does not pad: the sum of a batch's lengths is then at most `max_tokens`.
        pad_to_multiple_of: The collator's setting of that name, so that those pads count too.
        rank: This process's rank. By default torch.distributed's, or the launcher's.
        world_size: The number of ranks, found in the same way. Pass 1 if `accelerator.prepare` will share the batches
            out.
    """

    def __init__(
        self,
        lengths: Iterable[int],
        max_tokens: int,
        seed: int = 0,
        *,
        flat: bool = False,
        pad_to_multiple_of: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self.lengths = as_lengths(lengths, max_tokens, "max_tokens")
        found = rank_and_world_size()
        self.world_size = found[1] if world_size is None else world_size
        self.rank = rank if rank is not None else 0 if self.world_size == 1 else found[0]
        multiple = 1 if pad_to_multiple_of is None else pad_to_multiple_of
        require_count("seed", seed, least=0)
        require_count("world_size", self.world_size)
        require_count("pad_to_multiple_of", multiple)
        if not 0 <= self.rank < self.world_size:
            raise PadwiseError(f"rank is from 0 to {self.world_size - 1}, not {self.rank}.")
        if self.lengths.max(initial=0) > (budget := int(max_tokens - max_tokens % multiple)):
            raise PadwiseError(f"Padded to a multiple of {multiple}, a sequence passes max_tokens. Raise max_tokens.")

        self._packing = fewest_rows(histogram_of(self.lengths), budget)[0] if flat else None
        self._widths = _bucket_widths(self.lengths + -self.lengths % multiple)
        batches = self._packing.rows if self._packing else len(_budget_edges(self._widths, budget)) - 1
        self._steps = -(-batches // self.world_size)
        if (repeats := self._steps * self.world_size - len(self.lengths)) > 0:
            message = f"Too few sequences to give each rank as many batches: {repeats} will come twice in an epoch."
            warnings.warn(message, PadwiseWarning, stacklevel=2)
        self._budget, self.seed, self.epoch = budget, seed, 0
        self._settings = {
            "lengths": zlib.crc32(self.lengths.astype("<i8").tobytes()),
            "max_tokens": int(max_tokens),
            "seed": int(seed),
            "flat": flat,
            "pad_to_multiple_of": int(multiple),
            "world_size": int(self.world_size),
        }
        self._given = self._skip = 0

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[list[int]]:
        self._require_shared_out_once(sys._getframe(1).f_locals.get("self"))
        epoch, self._given, self._skip = self.epoch, self._skip, 0
        for batch in self._batches(epoch)[self.rank :: self.world_size][self._given :]:
            self._given += 1
            yield batch.tolist()
        self.set_epoch(epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass take this epoch's order.

        Args:
            epoch: Counted from 0.
        """
        require_count("epoch", epoch, least=0)
        if epoch != self.epoch:
            self.epoch, self._given, self._skip = int(epoch), 0, 0

    def state_dict(self) -> dict[str, Any]:
        """Return the sampler's place. A DataLoader with workers reads ahead: then set "batches" to the number used."""
        return {"version": STATE_VERSION, "epoch": self.epoch, "batches": self._given, **self._settings}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved state, of any rank.

        Args:
            state: What `state_dict` gave. One from other lengths or settings is refused.
        """
        for key, value in {"version": STATE_VERSION, **self._settings}.items():
            if state.get(key) != value:
                raise PadwiseError(
                    f"This sampler differs from the saved one in its {key}, so examples would be lost or repeated. "
                    "Build it as before, or start a new epoch with set_epoch."
                )
        self.epoch = state["epoch"]
        self._given = self._skip = state["batches"]

    def _require_shared_out_once(self, reader: object) -> None:
        """Raise under accelerate's wrapper of a batch sampler, which keeps only one batch in `num_processes`."""
        is_wrapper = getattr(reader, "batch_sampler", None) is self
        if is_wrapper and self.world_size > 1 and getattr(reader, "num_processes", 1) > 1:
            raise PadwiseError(
                "Both this sampler and accelerator.prepare share the batches out, so examples would be lost. "
                "Give the sampler world_size=1, or do not prepare its DataLoader."
            )

    def _batches(self, epoch: int) -> list[NDArray[np.int64]]:
        """Make an epoch's batches, for all ranks."""
        if not self._steps:
            return []
        random = np.random.default_rng([self.seed, epoch])
        if self._packing:
            batch_of = deal(self.lengths, self._packing, random)
            batches = np.split(stable_order(batch_of), np.bincount(batch_of).cumsum()[:-1])
        else:
            shuffled = random.permutation(len(self.lengths))
            order = shuffled[stable_order(self._widths[shuffled])][::-1]
            batches = np.split(order, _budget_edges(self._widths, self._budget)[1:-1])
        for spare in range(self._steps * self.world_size - len(batches)):
            index = int(np.argmax(list(map(len, batches))))
            if len(batches[index]) > 1:
                batches[index : index + 1] = np.array_split(batches[index], 2)
            else:
                batches.append(batches[spare])
        return [batches[index] for index in random.permutation(len(batches))]


def _bucket_widths(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the longest length in each sequence's bucket."""
    tops: list[int] = []
    for length in np.unique(lengths)[::-1].tolist():
        if not tops or length * _BUCKET_RATIO < tops[-1]:
            tops.append(length)
    ascending = np.array(tops[::-1], np.int64)
    return ascending[np.searchsorted(ascending, lengths)]


def _budget_edges(widths: NDArray[np.int64], budget: int) -> list[int]:
    """Return where batches start and end, among the sequences sorted from the widest down."""
    descending, edges = np.sort(widths)[::-1], [0]
    while edges[-1] < len(widths):
        edges.append(min(edges[-1] + budget // int(descending[edges[-1]]), len(widths)))
    return edges
