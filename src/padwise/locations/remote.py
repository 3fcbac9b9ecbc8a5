"""Files that a URI names, such as s3://bucket/key or hf://datasets/owner/name, through pyarrow's file systems."""

import io
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import quote

from padwise.errors import DataError, PadwiseError, first_line

_URI = re.compile(r"[a-z][a-z0-9+]+://")
_LEAST_REQUEST, _MOST_READ_AHEAD = 2**16, 2**24  # bytes
_PATIENCE = 60  # seconds
_PASSING = re.compile(
    r"AWS Error (NETWORK|SLOW|SERVICE_UNAVAILABLE|INTERNAL|REQUEST_TIMEOUT|THROTTLING|\w+ \(HTTP status 5)"
)
_Result = TypeVar("_Result")
HUB = "hf://"
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")  # of a model


def is_uri(name: object) -> bool:
    return isinstance(name, str) and _URI.match(name) is not None


def appeared(output: object) -> PadwiseError:
    return PadwiseError(f"{output}: appeared during this run, and was left as it is. Pass --overwrite to replace it.")


def file_in(folder: str, name: str) -> str:
    if not is_uri(folder):
        return str(Path(folder, name))
    return f"{folder.rstrip('/')}/{name if folder.startswith(HUB) else quote(name)}"


def local_path(name: str) -> Path | None:
    """Return the file on this machine that a path or a file:// URI names."""
    if not name.startswith("file:") or not is_uri(name):
        return None if is_uri(name) else Path(name)
    with reaching(name) as (_, path):
        return Path(path)


def files_at(uri: str) -> list[str] | None:
    """List the files in a folder by their paths within it, or return None if the URI names one file."""
    from pyarrow.fs import FileSelector, FileType

    with reaching(uri, is_cached=False) as (system, path):
        kind = system.get_file_info(path).type
        if kind == FileType.NotFound:
            raise DataError(f"{uri}: no such file or folder. Check it; a URI takes no wildcards.")
        if kind == FileType.File:
            return None
        found = system.get_file_info(FileSelector(path, recursive=True))
        return sorted(each.path.removeprefix(path).lstrip("/") for each in found if each.is_file)


def open_file(name: str) -> IO[bytes]:
    if not is_uri(name):
        return Path(name).open("rb")
    with reaching(name) as (system, path):
        file: Any = _RemoteFile(name, patiently(partial(system.open_input_file, path)))
        return io.BufferedReader(file)


def remote_stamp(uri: str) -> str | None:
    """Return a remote file's size with its time or commit, or None if there is no such file."""
    with reaching(uri) as (system, path):
        info = patiently(partial(system.get_file_info, path))
        return f"{info.size} {uri if uri.startswith(HUB) else info.mtime_ns}" if info.is_file else None


def patiently(request: Callable[[], _Result]) -> _Result:
    """Make a request, and repeat it for a while if the store does not answer or says that it is in trouble."""
    deadline, pause = None, 0.25
    while True:
        try:
            return request()
        except OSError as error:
            deadline = deadline or time.monotonic() + _PATIENCE
            if not _PASSING.search(str(error)) or time.monotonic() > deadline:
                raise
        time.sleep(pause := min(2 * pause, 4))


class _RemoteFile(io.RawIOBase):
    """A file that is read by requests for ranges. They grow while it is read in order, and each can be repeated."""

    def __init__(self, uri: str, file: Any) -> None:
        self._uri, self._file, self._size, self._position = uri, file, file.size(), 0
        self._start, self._block = 0, memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if not 0 <= self._position - self._start < len(self._block):
            goes_on = self._position == self._start + len(self._block)
            ahead = min(max(8 * len(self._block) * goes_on, _LEAST_REQUEST), _MOST_READ_AHEAD)
            request = partial(
                self._file.read_at, min(max(len(buffer), ahead), self._size - self._position), self._position
            )
            with _explaining(self._uri):
                self._start, self._block = self._position, memoryview(patiently(request))
        data = self._block[self._position - self._start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()


@contextmanager
def reaching(uri: str, *, is_cached: bool = True) -> Iterator[tuple[Any, str]]:
    """Yield a URI's file system, and its path there."""
    import pyarrow.fs

    with _explaining(uri):
        if uri.startswith(HUB):
            from huggingface_hub import HfFileSystem

            hub = pyarrow.fs.FSSpecHandler(HfFileSystem(skip_instance_cache=not is_cached))
            yield pyarrow.fs.PyFileSystem(hub), uri.removeprefix(HUB)
        else:
            yield pyarrow.fs.FileSystem.from_uri(uri)


@contextmanager
def _explaining(uri: str) -> Iterator[None]:
    from pyarrow import ArrowException

    try:
        yield
    except (OSError, ArrowException) as error:
        message = f"{uri}: cannot be reached ({first_line(error)}). Check it, and your credentials."
        raise PadwiseError(message) from error
