"""`FlatRow`: the tokens of a batch that are computed, end to end, and the way back to the batch's shape."""

import copy
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from padwise.batching.prefixes import PrefixTree


class Selection:
    """The `slots` of a batch that are computed. `sources`, [rows, width], says whose result each slot gets."""

    def __init__(self, slots: Tensor, sources: Tensor) -> None:
        self.slots, self.sources = slots, sources

    def take(self, batch: Tensor, dim: int = 0) -> Tensor:
        """Gather the computed slots, from [rows, width] at `dim` to [1, size]."""
        return _select(batch.flatten(dim, dim + 1), dim, self.slots).unsqueeze(dim)

    def put_back(self, flat: Tensor, dim: int = 0) -> Tensor:
        """Spread the results over the batch, from [size] at `dim` to [rows, width]."""
        return torch.unflatten(_select(flat, dim, self.sources.flatten()), dim, self.sources.shape)


class FlatRow:
    """Each sequence has tokens of its own in the row. With shared prefixes, it may begin with tokens of earlier ones.

    It is no dataclass, since FSDP copies those and casts their tensors.
    """

    def __init__(
        self, real: NDArray[np.bool_], lengths: list[int], tree: PrefixTree | None, device: torch.device
    ) -> None:
        """Lay out the tokens that `real` marks in [rows, width]. Row by row, they are sequences of these `lengths`."""
        self.batch_shape: tuple[int, ...] = real.shape
        self.device = device
        self.real_tokens = sum(lengths)
        self.own_lengths = tree.own_lengths if tree else lengths
        self.sequences = tree.sequences if tree else list(range(len(lengths)))  # which of the batch's each one is
        self._attend_to([len(path) for path in tree.paths] if tree else lengths)
        self.was_separated = False  # whether some layer has kept the sequences apart
        self.mixer_calls: Any = None  # the `forks.Calls` of all mixers, once one has planned them
        self.mixer_tokens: dict[nn.Module, int] = {}  # that each computed, unless it ran each sequence whole
        # In a stack of an encoder-decoder: its tokens among the rows that it was given, and this row over its memory.
        self.in_rows: Selection | None = None
        self.memory: FlatRow | None = None

        self._paths = self.to_device(np.concatenate(tree.paths)) if tree else None
        self._tree = tree
        self._sources = self._sources_in(real)
        self.tokens = self.tokens_among(real)

    def _attend_to(self, lengths: list[int]) -> None:
        self.lengths = lengths
        # As a shape, which torch.compile lets vary. It would compile again for each new int.
        self._sizes = torch.empty(sum(self.own_lengths), max(self.own_lengths), max(lengths), 0)
        self.host_cu_seqlens = [
            torch.tensor([0, *accumulate(each)], dtype=torch.int32) for each in (self.own_lengths, lengths)
        ]
        # Both lists hold the boundaries of the queries, and then those of the keys.
        self.cu_seqlens = [each.to(self.device, non_blocking=True) for each in self.host_cu_seqlens]

    def reading(self, lengths: list[int]) -> "FlatRow":
        """Return this row for cross-attention, in which its sequences attend to others of these `lengths`."""
        row = copy.copy(self)
        row._attend_to(lengths)
        return row

    def tokens_among(self, real: NDArray[np.bool_]) -> Selection:
        """Select this row's tokens in any layout of the batch, in which `real` marks the same tokens in order."""
        slots = np.flatnonzero(real)
        computed = slots[self._tree.distinct] if self._tree else slots
        return Selection(self.to_device(computed), self.to_device(self._sources_in(real)))

    def _sources_in(self, real: NDArray[np.bool_]) -> NDArray[np.int64]:
        nearest = nearest_token(real)
        return (self._tree.node_of[nearest] if self._tree else nearest).reshape(real.shape)

    @property
    def size(self) -> int:
        return self._sizes.shape[0]

    @property
    def longest(self) -> tuple[int, int]:
        """The most tokens of its own that a sequence has, and the most in all."""
        return self._sizes.shape[1], self._sizes.shape[2]

    def last_columns(self, columns: int) -> Selection:
        """Select the distinct tokens in that many last columns of the batch."""
        sources = self._sources[:, -columns:]
        _, slots, places = np.unique(sources.ravel(), return_index=True, return_inverse=True)
        return Selection(self.to_device(slots), self.to_device(places.reshape(sources.shape)))

    def paths(self) -> list[NDArray[np.int64]]:
        """Return where each whole sequence's tokens stand in the row."""
        return self._tree.paths if self._tree else np.split(np.arange(self.size), np.cumsum(self.lengths)[:-1])

    def whole_sequences(self, flat: Tensor, dim: int = 0) -> Tensor:
        """Expand [size] at `dim` to the sequences end to end, each with the prefix that it shares."""
        return _select(flat, dim, self._paths)

    def join(self, sequences: Sequence[Tensor]) -> Tensor:
        """Join a [1, length] for each whole sequence into [1, size]."""
        return torch.cat([each[:, -own:] for each, own in zip(sequences, self.own_lengths, strict=True)], 1)

    def token_dim(self, tensor: Tensor) -> int | None:
        """Find the axis that counts the row's tokens: after a batch of one, or first, as in a router's logits."""
        sizes = list(tensor.shape)
        after_batch = (dim for dim in range(1, len(sizes)) if sizes[dim - 1 : dim + 1] == [1, self.size])
        return next(after_batch, 0 if len(sizes) > 1 and sizes[0] == self.size else None)

    def to_device(self, indexes: NDArray[Any]) -> Tensor:
        return torch.from_numpy(indexes).to(self.device, non_blocking=True)


def _select(tensor: Tensor, dim: int, indexes: Tensor | None) -> Tensor:
    return tensor if indexes is None else tensor.index_select(dim, indexes.to(tensor.device))


def nearest_token(real: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Find the token whose result each slot gets: the last real one up to it, or for a left pad its row's first.

    So a head that reads the first or the last column reads what it would read alone, and no pad divides by zero.
    """
    is_left_pad = ~np.logical_or.accumulate(real, 1) & real.any(1, keepdims=True)
    nearest: NDArray[np.int64] = np.maximum(real.cumsum() - 1 + is_left_pad.ravel(), 0)
    return nearest
