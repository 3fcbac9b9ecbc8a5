"""Read arrays out of a file by their place in it, here or on an object store."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from padwise.errors import DataError
from padwise.locations.remote import is_uri, local_path, open_file
from padwise.locations.stamps import changed_during_the_run, size_in, stamp_of


@dataclass(frozen=True)
class StoredFile:
    name: str  # as the user gave it
    place: str  # which any process can open
    stamp: str

    @staticmethod
    def at(name: str) -> "StoredFile | None":
        """Return None for a pipe, or where there is no file."""
        stamp = stamp_of(name)
        return StoredFile(name, name if is_uri(name) else str(Path(name).absolute()), stamp) if stamp else None

    @property
    def size(self) -> int:
        return size_in(self.stamp)

    def read(self, offset: int, count: int, dtype: DTypeLike = np.uint8) -> NDArray[Any]:
        """Read so many numbers from a byte's offset, or as many as the file has, in one request."""
        values = np.empty(max(min(count, (self.size - offset) // np.dtype(dtype).itemsize), 0), dtype)
        if not len(values):
            return values
        try:
            with open_file(str(local_path(self.place) or self.place)) as file:
                file.seek(offset)
                found = file.readinto(values.data.cast("B"))  # type: ignore[attr-defined]
        except OSError as error:
            raise DataError(f"{self.name}: cannot be read ({error.strerror or error}). Check its path.") from error
        if found != values.nbytes:
            raise changed_during_the_run(self.name)
        return values

    def require_unchanged(self) -> None:
        if stamp_of(self.place) != self.stamp:
            raise changed_during_the_run(self.name)
