"""Recognise a token file, and work out where its ids lie and how wide they are."""

import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from padwise.errors import DataError, first_line
from padwise.locations.choice import ID_TYPES, TOKEN_FORMATS, is_token_name, token_file_of
from padwise.records.token_files.indexes import DatatroveIndex, Index, MegatronIndex
from padwise.records.token_files.stored import StoredFile

_HEAD = 2**14  # bytes
_LLM_C = {20240520: "<u2", 20240801: "<u4"}  # by the first of a header's 256 numbers. The third counts the tokens
_HIGHEST_HALF = 15  # of an id's upper 16 bits, in a vocabulary of up to a million


@dataclass(frozen=True)
class TokenFile:
    file: StoredFile
    kind: str  # as a report names it
    dtype: np.dtype[Any]
    offset: int = 0  # of the first id, in bytes
    stated_tokens: int | None = None  # by a header, or by a file beside it
    index: Index | None = None

    @property
    def tokens(self) -> int:
        return max(self.file.size - self.offset, 0) // self.dtype.itemsize

    @property
    def stray_bytes(self) -> int:
        return max(self.file.size - self.offset, 0) % self.dtype.itemsize

    def read(self, start: int, stop: int) -> NDArray[Any]:
        ids = self.file.read(self.offset + start * self.dtype.itemsize, stop - start, self.dtype)
        return ids.astype(self.dtype.newbyteorder("="), copy=False)


def open_token_files(names: Sequence[str], data_format: str | None) -> list[TokenFile]:
    """Open these as token files, or return none if they hold rows. An index stands for its file."""
    if data_format is not None and data_format not in TOKEN_FORMATS:
        return []
    # Beside its shards `000_a.ds` and so on, datatrove's merger writes their total as `a.ds.metadata`.
    totals = {re.sub(r"\d+_([^/\\]*\.ds)$", r"\1.metadata", name, count=1) for name in names if name.endswith(".ds")}
    names = [name for name in names if name.endswith(".ds") or name not in totals]
    found = {name: _open(name, data_format) for name in dict.fromkeys(map(token_file_of, names))}
    files, others = [each for each in found.values() if each], [name for name, each in found.items() if not each]
    if files and others:
        raise DataError(f"{files[0].file.name} is a token file, and {others[0]} is not. Check each kind by itself.")
    return files


def _open(name: str, data_format: str | None) -> TokenFile | None:
    if not data_format and not is_token_name(name):
        return None
    if (file := StoredFile.at(name)) is None:
        raise DataError(f"{name}: is missing, or is a pipe. Give a token file, with any index beside it.")
    if name.endswith(".bin") and (index_file := StoredFile.at(name.removesuffix("bin") + "idx")):
        index = MegatronIndex.of(index_file)
        return TokenFile(file, "Megatron", index.dtype, index=index)
    if (head := file.read(0, _HEAD).tobytes()).startswith(npy.MAGIC_PREFIX):
        return _npy(file, head)
    if len(head) >= 12 and (dtype := _LLM_C.get(int.from_bytes(head[:4], "little"))):
        return TokenFile(file, "llm.c", np.dtype(dtype), 1024, int.from_bytes(head[8:12], "little"))
    if head.startswith(b"PK\3\4"):
        raise DataError(f"{name}: is a zip archive, as torch.save writes. Save its ids with numpy.")
    if not data_format and head and not re.search(rb"[\0-\x08\x0e-\x1a]", head):  # text, under such a name
        return None
    given = np.dtype(ID_TYPES[data_format]) if data_format in ID_TYPES else None
    return _datatrove(file, given) if name.endswith(".ds") else TokenFile(file, "flat", given or _type_by_look(file))


def _npy(file: StoredFile, head: bytes) -> TokenFile:
    stream = io.BytesIO(head)
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, is_by_column, dtype = read(stream)
    except ValueError as error:
        raise DataError(f"{file.name}: has a damaged header ({first_line(error)}). Write it again.") from error
    if dtype.kind not in "iu" or (is_by_column and len(shape) > 1):
        held = f"{dtype} column by column" if dtype.kind in "iu" else dtype
        raise DataError(f"{file.name}: holds {held}, and no stream of ids. Save them as one array of integers.")
    return TokenFile(file, "npy", dtype, stream.tell(), math.prod(shape))


def _datatrove(file: StoredFile, given: np.dtype[Any] | None) -> TokenFile:
    index, metadata = (StoredFile.at(f"{file.name}.{each}") for each in ("index", "metadata"))
    # The tokenizer's name with an id's bytes, and on the next line the number of tokens.
    stated = re.match(rb".*\|([24])\r?\n(\d+)", metadata.read(0, _HEAD).tobytes()) if metadata else None
    dtype = given or (np.dtype(f"<u{int(stated[1])}") if stated else _type_by_look(file))
    return TokenFile(
        file, "datatrove", dtype, 0, int(stated[2]) if stated else None, DatatroveIndex(index) if index else None
    )


def _type_by_look(file: StoredFile) -> np.dtype[Any]:
    """Tell the width of ids by their upper bytes, which are nearly all zero. A few may be damaged."""
    places = dict.fromkeys(file.size * third // 3 // 8 * 8 for third in range(3))
    halves = np.concatenate([file.read(place, _HEAD // 8, "<u8") for place in places]).view("<u2").reshape(-1, 4)
    halves = halves[halves.any(1)]
    if not file.size:
        return np.dtype("<u2")
    if (halves > _HIGHEST_HALF).any():
        is_small, is_zero = ((halves <= most).mean(0) > 0.9 for most in (_HIGHEST_HALF, 0))
        return np.dtype("<i8" if is_small[1] and is_zero[2:].all() else "<u4" if is_small[1::2].all() else "<u2")
    raise DataError(f"{file.name}: does not show how wide its ids are. Give --data-format {' or '.join(ID_TYPES)}.")
