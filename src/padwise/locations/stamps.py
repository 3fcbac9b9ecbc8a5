"""Notice that a file is written to while a run reads it, which would give a mixture of its versions."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from padwise.errors import DataError
from padwise.locations.choice import STDIN
from padwise.locations.remote import local_path, remote_stamp


class _FileChangedError(Exception):
    """A file is not as it was. This is no `ValueError` or `OSError`, which a parser would take for a bad row."""


def changed_during_the_run(name: str) -> DataError:
    return DataError(f"{name}: changed during this run. Wait until it is complete, or copy it, and run again.")


def stamp_of(name: str) -> str | None:
    """Return a file's size with its time or commit, or None for a pipe or a missing file."""
    if name == STDIN:
        return None
    if (path := local_path(name)) is None:
        return remote_stamp(name)
    with suppress(OSError):
        return _stamp(path.stat())
    return None


def size_in(stamp: str) -> int:
    return int(stamp.partition(" ")[0])


@contextmanager
def watching(name: str, shown: str, stamp: str | None) -> Iterator[None]:
    """Raise `DataError`, in place of any other, if the file changes while the block reads it."""
    # A remote file cannot be watched at each read, so it is compared once it has been read, or has failed.
    is_remote = stamp is not None and local_path(name) is None
    try:
        yield
    except _FileChangedError as error:
        raise changed_during_the_run(shown) from error
    except DataError as error:
        if stamp is not None and stamp_of(name) != stamp:
            raise changed_during_the_run(shown) from error
        raise
    if is_remote and stamp_of(name) != stamp:
        raise changed_during_the_run(shown)


def open_unchanging(file: str | os.PathLike[str] | int, stamp: str | None = None) -> IO[bytes]:
    """Open a path or a descriptor so that a read fails once the file loses `stamp`, or else its first stamp."""
    return io.BufferedReader(_Unchanging(file, stamp), 2**16)


class _Unchanging(io.FileIO):
    """A file that is checked after each read, so that no byte of a later version reaches a parser."""

    def __init__(self, file: str | os.PathLike[str] | int, stamp: str | None) -> None:
        super().__init__(file, closefd=not isinstance(file, int))
        self._expected = stamp or _stamp(os.fstat(self.fileno()))

    def readinto(self, buffer: Any) -> int | None:
        size = super().readinto(buffer)
        self._require_unchanged()
        return size

    def readall(self) -> bytes:
        data = super().readall()
        self._require_unchanged()
        return data

    def _require_unchanged(self) -> None:
        if _stamp(os.fstat(self.fileno())) != self._expected:
            raise _FileChangedError


def _stamp(status: os.stat_result) -> str | None:
    return f"{status.st_size} {status.st_mtime_ns}" if stat.S_ISREG(status.st_mode) else None
