"""Rows of a model's tensors as float32, read without torch, and without the bytes around them."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from transformers import PreTrainedModel


Rows = NDArray[np.float32]

STORAGE = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}  # numpy has no bfloat16
_BLOCK = 2**20  # values at a time


@dataclass(frozen=True)
class Table:
    """A tensor, taken as rows along its first axis."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[Any], Rows] | None  # from a slice or an array of indexes; None if it is quantised
    file: str | None = None
    dtype: str = ""  # as safetensors or GGUF names it
    read_bytes: Callable[[slice], NDArray[np.uint8]] | None = None  # as they lie in the file

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: slice | Sequence[int] | NDArray[Any]) -> Rows:
        assert self.read is not None
        return self.read(index if isinstance(index, slice) else np.array(index, np.int64))

    def blocks(self, rows: int | None = None) -> Iterator[tuple[int, Rows]]:
        """Yield the first `rows` rows, a few at a time, each block with its first index."""
        end, step = min(rows or len(self), len(self)), max(_BLOCK // int(np.prod(self.shape[1:])), 1)
        return ((start, self[start : min(start + step, end)]) for start in range(0, end, step))

    def mean_and_std(self, rows: int | None = None) -> tuple[Rows, Rows]:
        """Return each column's mean and standard deviation over the first `rows` rows."""
        count, sums, squares = 0, np.zeros(self.shape[1:]), np.zeros(self.shape[1:])
        for _, block in self.blocks(rows):
            count, sums, squares = count + len(block), sums + block.sum(0), squares + np.square(block).sum(0)
        variance = np.maximum(squares / count - np.square(sums / count), 0)
        return np.asarray(sums / count, np.float32), np.asarray(np.sqrt(variance), np.float32)


def read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Return a safetensors file's header, and where its data starts. The library gives neither offsets nor bfloat16."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        return json.loads(file.read(size)), 8 + size


def tables_in_file(name: str, path: Path) -> Iterator[Table]:
    header, start = read_header(path)
    for key, entry in header.items():
        if key != "__metadata__" and entry["shape"]:
            shape = as_rows(entry["shape"])
            read = partial(_read, path, start + entry["data_offsets"][0], entry["dtype"], shape)
            read_bytes = partial(_read_bytes, path, *(start + offset for offset in entry["data_offsets"]))
            yield Table(key, shape, read if entry["dtype"] in STORAGE else None, name, entry["dtype"], read_bytes)


def tables_in_model(model: "PreTrainedModel") -> list[Table]:
    tensors = model.state_dict().items() if hasattr(model, "state_dict") else ()
    return [table_in_memory(name, tensor) for name, tensor in tensors if getattr(tensor, "ndim", 0)]


def table_in_memory(name: str, tensor: Any) -> Table:
    shape = as_rows(tensor.shape)
    is_plain = tensor.is_floating_point() and tensor.element_size() > 1 and not tensor.is_meta

    def read(index: Any) -> Rows:
        rows: Rows = tensor.detach().reshape(shape)[index].float().cpu().numpy()
        return rows

    dtype = str(tensor.dtype).removeprefix("torch.").replace("bfloat", "BF").replace("float", "F").replace("int", "I")
    return Table(name, shape, read if is_plain else None, dtype=dtype.upper())


def with_rows(table: Table, rows: Mapping[int, Rows]) -> Table:
    """Return the table with some rows replaced."""

    def read(index: Any) -> Rows:
        found, ids = table[index].copy(), np.arange(len(table))[index]
        for place in np.flatnonzero(np.isin(ids, list(rows))):
            found[place] = rows[ids[place]]
        return found

    return replace(table, read=read, read_bytes=None)


def as_rows(shape: Sequence[int]) -> tuple[int, ...]:
    """Return a tensor's shape as rows. A bias that is stored as one row, as BART's is, gets a row for each token."""
    return tuple(shape[1:] if len(shape) == 2 and shape[0] == 1 else shape)


def as_stored(rows: Rows, dtype: str) -> bytes:
    if dtype != "BF16":
        return rows.astype(STORAGE[dtype]).tobytes()
    bits = np.asarray(rows, np.float32).reshape(-1).view(np.uint32)
    return ((bits + 0x8000) >> 16).astype("<u2").tobytes()


def _read_bytes(path: Path, start: int, end: int, part: slice) -> NDArray[np.uint8]:
    return np.memmap(path, np.uint8, "r")[start:end][part]


def _read(path: Path, offset: int, dtype: str, shape: tuple[int, ...], index: Any) -> Rows:
    stored = np.memmap(path, STORAGE[dtype], "r", offset, shape)[index]  # mapped anew, so that no page stays resident
    if dtype == "BF16":  # the upper half of a float32
        return np.asarray(np.left_shift(stored, 16, dtype=np.uint32)).view(np.float32)
    return np.array(stored, np.float32)
