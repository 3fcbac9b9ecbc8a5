"""Copy a safetensors file with some rows replaced or added, holding no tensor in memory."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from padwise.checkpoint.weights.tensors import Rows, as_rows, as_stored, read_header


def copy_with_rows(source: Path, target: Path, ids: Sequence[int], rows: Mapping[str, Rows]) -> tuple[int, int]:
    """Copy a file, growing each tensor in `rows` to hold `ids`, which cover its gain. Return values and bytes added."""
    header, start = read_header(source)
    spans = {name: entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"}
    end = added_values = added_bytes = 0
    for name in sorted(spans, key=spans.__getitem__):
        entry, size = header[name], spans[name][1] - spans[name][0]
        if name in rows and (gain := max(ids) + 1 - (present := as_rows(entry["shape"])[0])) > 0:
            added_values += math.prod(entry["shape"]) // present * gain
            added_bytes += size // present * gain
            size += size // present * gain
            entry["shape"][entry["shape"].index(present)] += gain
        entry["data_offsets"] = [end, end := end + size]

    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with source.open("rb") as old, target.open("wb") as new:
        new_start = new.write(len(encoded).to_bytes(8, "little") + encoded)
        for name, (first, last) in spans.items():
            old.seek(start + first)
            new.seek(place := new_start + header[name]["data_offsets"][0])
            _copy(old, new, last - first)
            for token_id, row in zip(ids, rows[name], strict=True) if name in rows else ():
                stored = as_stored(row, header[name]["dtype"])
                new.seek(place + token_id * len(stored))
                new.write(stored)
    return added_values, added_bytes


def _copy(old: IO[bytes], new: IO[bytes], size: int) -> None:
    for done in range(0, size, 2**22):
        new.write(old.read(min(2**22, size - done)))
