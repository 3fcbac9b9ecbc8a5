"""The files that say where documents end: Megatron's .idx, and datatrove's .ds.index."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from padwise.errors import DataError
from padwise.records.token_files.stored import StoredFile

Offsets = NDArray[np.int64]

_BLOCK = 2**19  # documents at a time
_HEADER = struct.Struct("<9sQBQQ")  # the magic, the version, the ids' type, the sequences, and the documents plus 1
_MAGIC = b"MMIDIDX\0\0"
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class IndexFault(Exception):
    """An index contradicts itself, so that its later entries say nothing. The message continues its file's name."""


class Index(Protocol):
    @property
    def file(self) -> StoredFile: ...

    def ends(self) -> Iterator[Offsets]:
        """Yield the offset of the token after each document, a block at a time. Raises `IndexFault`."""


@dataclass(frozen=True)
class MegatronIndex:
    """Each sequence's length and byte offset, and then the first sequence of each document."""

    file: StoredFile
    dtype: np.dtype[Any]
    sequences: int
    documents: int

    @staticmethod
    def of(file: StoredFile) -> "MegatronIndex":
        header = file.read(0, _HEADER.size).tobytes().ljust(_HEADER.size, b"\0")
        magic, version, code, sequences, marks = _HEADER.unpack(header)
        if (magic, version) != (_MAGIC, 1) or code not in _TYPES:
            raise DataError(f"{file.name}: is no Megatron index of ids. Write it again, or move it away.")
        return MegatronIndex(file, np.dtype(_TYPES[code]), sequences, max(marks - 1, 0))

    def ends(self) -> Iterator[Offsets]:
        pointers_at, marks_at = _HEADER.size + 4 * self.sequences, _HEADER.size + 12 * self.sequences
        if self.file.size < marks_at + 8 * (self.documents + 1):
            raise IndexFault("is cut short")
        documents, first, end = self.documents or self.sequences, 0, 0  # Old writers mark no documents.
        for start in range(0, documents, _BLOCK):
            count = min(_BLOCK, documents - start)
            marks = (
                self.file.read(marks_at + 8 * (start + 1), count, "<i8")
                if self.documents
                else start + 1 + np.arange(count)
            )
            if (np.diff(marks, prepend=first) < 0).any() or marks[-1] > self.sequences:
                raise IndexFault("lists its documents out of order")
            lengths = self.file.read(_HEADER.size + 4 * first, int(marks[-1]) - first, "<i4")
            pointers = self.file.read(pointers_at + 8 * first, len(lengths), "<i8")
            starts = end + np.concatenate([[0], lengths.cumsum(dtype=np.int64)])
            if len(wrong := np.flatnonzero((pointers != starts[:-1] * self.dtype.itemsize) | (lengths < 0))):
                raise IndexFault(f"gives sequence {first + wrong[0] + 1:,} an offset that the lengths before it do not")
            yield starts[marks - first]
            first, end = int(marks[-1]), int(starts[-1])


@dataclass(frozen=True)
class DatatroveIndex:
    """Each document's end, in tokens."""

    file: StoredFile

    def ends(self) -> Iterator[Offsets]:
        end = 0
        for start in range(0, self.file.size // 8, _BLOCK):
            ends = self.file.read(8 * start, _BLOCK, "<i8")
            if len(wrong := np.flatnonzero(np.diff(ends, prepend=end) < 0)):
                raise IndexFault(f"has document {start + wrong[0] + 1:,} end before it starts")
            yield ends
            end = int(ends[-1])
        if self.file.size % 8:
            raise IndexFault("is cut short")
