"""Where a step's tokens stand in their sequences and in the cache. Built once, for all layers."""

from collections.abc import Sequence

import numpy as np

from padwise.batching.lengths import steps_within
from padwise.runtime.paged.sequence import Chunk


class Step:
    def __init__(self, chunks: Sequence[Chunk], block_size: int) -> None:
        self.chunks, self.block_size = chunks, block_size
        self.starts, self.ends = np.array([(chunk.start, chunk.end) for chunk in chunks], np.int64).T.copy()
        self.sizes = self.ends - self.starts
        self.offsets = np.concatenate([[0], self.sizes.cumsum()])  # of each chunk in the row, and of the row's end
        self.block_tables = np.zeros((len(chunks), max(len(chunk.sequence.blocks) for chunk in chunks)), np.int64)
        for block_table, chunk in zip(self.block_tables, chunks, strict=True):
            block_table[: len(chunk.sequence.blocks)] = chunk.sequence.blocks
        self.chunk_of = np.repeat(np.arange(len(chunks)), self.sizes)  # for each token, as are the next two
        self.positions = self.starts[self.chunk_of] + steps_within(self.sizes)
        self.places = self.places_of(self.chunk_of, self.positions)
        self.copies = self._copies()

    def places_of(self, chunks: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return where these tokens lie in the cache, if its blocks are laid end to end."""
        index, place = np.divmod(positions, self.block_size)
        places: np.ndarray = self.block_tables[chunks, index] * self.block_size + place
        return places

    def _copies(self) -> np.ndarray:
        """Return [2, tokens]: the places to copy once a step's keys are written, and where to. No place is in both."""
        source_of: dict[int, int] = {}
        for chunk in self.chunks:
            if chunk.copied_block is not None:
                index, tokens = divmod(chunk.start, self.block_size)
                source, target = chunk.copied_block * self.block_size, chunk.sequence.blocks[index] * self.block_size
                source_of |= {target + i: source_of.get(source + i, source + i) for i in range(tokens)}
        return np.array([list(source_of.values()), list(source_of)], np.int64)
