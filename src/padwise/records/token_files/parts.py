"""Cut a token file into parts that can be read by themselves."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from padwise.records.token_files.indexes import IndexFault, Offsets
from padwise.records.token_files.token_file import TokenFile

PART_BYTES = 2**25


@dataclass(frozen=True)
class Part:
    file: TokenFile
    start: int
    stop: int
    ends: Offsets | None  # of the indexed documents whose last token is here, from the file's start
    index_fault: str | None = None  # The index says nothing from here on.
    indexed_tokens: int | None = None  # in the last part: where the index has its last document end


def parts_of(file: TokenFile) -> Iterator[Part]:
    """Yield the parts in order. Even an empty file has one."""
    size, blocks = PART_BYTES // file.dtype.itemsize, file.index.ends() if file.index else None
    waiting, reached, fault = np.zeros(0, np.int64), 0, None
    for start in range(0, max(file.tokens, 1), size):
        stop = min(start + size, file.tokens)
        try:
            while blocks and (reached <= stop or stop == file.tokens) and (block := next(blocks, None)) is not None:
                waiting, reached = np.concatenate([waiting, block[block <= file.tokens]]), int(block[-1])
        except IndexFault as error:
            blocks, fault = None, str(error)
        ends, waiting = np.split(waiting, [np.searchsorted(waiting, stop, side="right")])
        indexed = reached if blocks and stop == file.tokens else None
        yield Part(file, start, stop, ends if blocks else None, fault, indexed)
