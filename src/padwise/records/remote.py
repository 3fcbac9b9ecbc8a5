"""Files that a URI names, such as s3://bucket/key, through pyarrow's file systems."""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from padwise.errors import DataError, PadwiseError, first_line

_URI = re.compile(r"[a-z][a-z0-9+]+://")


def is_uri(name: object) -> bool:
    return isinstance(name, str) and _URI.match(name) is not None


def local_path(name: str) -> Path | None:
    """The file on this machine that a path or a file:// URI names."""
    if not name.startswith("file:") or not is_uri(name):
        return None if is_uri(name) else Path(name)
    with _reaching(name) as (_, path):
        return Path(path)


def files_at(uri: str) -> list[str] | None:
    """The paths, within it, of the files in a folder; None if it is one file."""
    from pyarrow.fs import FileSelector, FileType

    with _reaching(uri) as (system, path):
        kind = system.get_file_info(path).type
        if kind == FileType.NotFound:
            raise DataError(f"{uri}: no such file or folder. Check it; a URI takes no wildcards.")
        if kind == FileType.File:
            return None
        found = system.get_file_info(FileSelector(path, recursive=True))
        return sorted(each.path.removeprefix(path).lstrip("/") for each in found if each.is_file)


def open_remote(uri: str) -> IO[bytes]:
    with _reaching(uri) as (system, path):
        file: IO[bytes] = system.open_input_file(path)
        return file


def remote_stamp(uri: str) -> str | None:
    """Its size and time; None if there is no such file."""
    with _reaching(uri) as (system, path):
        info = system.get_file_info(path)
        return f"{info.size} {info.mtime_ns}" if info.is_file else None


@contextmanager
def atomic_remote_file(uri: str) -> Iterator[IO[bytes]]:
    with _reaching(uri) as (system, path):
        partial = f"{path.rpartition('/')[0]}/.padwise-{secrets.token_hex(6)}.partial"
        try:
            with system.open_output_stream(partial, compression=None) as file:
                yield file
            system.move(partial, path)
        finally:
            with suppress(OSError):
                system.delete_file(partial)


@contextmanager
def _reaching(uri: str) -> Iterator[tuple[Any, str]]:
    import pyarrow.fs

    try:
        yield pyarrow.fs.FileSystem.from_uri(uri)
    except (OSError, pyarrow.ArrowException) as error:
        raise PadwiseError(
            f"{uri}: cannot be reached ({first_line(error)}). Check it, and your credentials."
        ) from error
