"""Files that a URI names, such as s3://bucket/key or hf://datasets/owner/name, through pyarrow's file systems."""

import io
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

from padwise.errors import DataError, PadwiseError, first_line
from padwise.locations.choice import format_by_name

_URI = re.compile(r"[a-z][a-z0-9+]+://")
_REQUEST_BYTES = 2**23
_HUB = "hf://"
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")  # of a model


def is_uri(name: object) -> bool:
    return isinstance(name, str) and _URI.match(name) is not None


def hub_uri(name: str) -> str:
    """Return the URI of the hub's data set with this id, at its present commit. The name is known to be no file."""
    owner, _, rest = name.partition("/")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or format_by_name(rest) or Path(owner).exists():
        raise DataError(f"{name}: no such file or folder. Check the path, or give a hub data set as owner/name.")
    from huggingface_hub import dataset_info

    try:
        return f"{_HUB}datasets/{name}@{dataset_info(name).sha}"
    except Exception as error:  # the hub client raises its own, httpx's and the OS's errors
        cause = f"no such file or folder, and the hub gave no such data set ({first_line(error)})"
        raise DataError(f"{name}: {cause}. Check the spelling; for a private one, run `hf auth login`.") from error


def appeared(output: object) -> PadwiseError:
    return PadwiseError(f"{output}: appeared during this run, and was left as it is. Pass --overwrite to replace it.")


def file_in(folder: str, name: str) -> str:
    if not is_uri(folder):
        return str(Path(folder, name))
    return f"{folder.rstrip('/')}/{name if folder.startswith(_HUB) else quote(name)}"


def local_path(name: str) -> Path | None:
    """Return the file on this machine that a path or a file:// URI names."""
    if not name.startswith("file:") or not is_uri(name):
        return None if is_uri(name) else Path(name)
    with _reaching(name) as (_, path):
        return Path(path)


def files_at(uri: str) -> list[str] | None:
    """List the files in a folder by their paths within it, or return None if the URI names one file."""
    from pyarrow.fs import FileSelector, FileType

    with _reaching(uri, is_cached=False) as (system, path):
        kind = system.get_file_info(path).type
        if kind == FileType.NotFound:
            raise DataError(f"{uri}: no such file or folder. Check it; a URI takes no wildcards.")
        if kind == FileType.File:
            return None
        found = system.get_file_info(FileSelector(path, recursive=True))
        return sorted(each.path.removeprefix(path).lstrip("/") for each in found if each.is_file)


def open_file(name: str, *, is_buffered: bool = True) -> IO[bytes]:
    """Open a path or a URI. A remote file makes a request for each read, unless it `is_buffered`."""
    if not is_uri(name):
        return Path(name).open("rb")
    with _reaching(name) as (system, path):
        file: IO[bytes] = system.open_input_file(path)
        return io.BufferedReader(file, _REQUEST_BYTES) if is_buffered else file  # type: ignore[type-var]


def remote_stamp(uri: str) -> str | None:
    """Return a remote file's size with its time or commit, or None if there is no such file."""
    with _reaching(uri) as (system, path):
        info = system.get_file_info(path)
        return f"{info.size} {uri if uri.startswith(_HUB) else info.mtime_ns}" if info.is_file else None


@contextmanager
def atomic_remote_file(uri: str, *, overwrite: bool) -> Iterator[IO[bytes]]:
    with _reaching(uri) as (system, path):
        partial = f"{path.rpartition('/')[0]}/.padwise-{secrets.token_hex(6)}.partial"
        try:
            with system.open_output_stream(partial, compression=None) as file:
                yield file
            if not overwrite and system.get_file_info(path).is_file:
                raise appeared(uri)
            system.move(partial, path)
        finally:
            with suppress(OSError):
                system.delete_file(partial)


@contextmanager
def _reaching(uri: str, *, is_cached: bool = True) -> Iterator[tuple[Any, str]]:
    import pyarrow.fs

    try:
        if uri.startswith(_HUB):
            from huggingface_hub import HfFileSystem

            hub = pyarrow.fs.FSSpecHandler(HfFileSystem(skip_instance_cache=not is_cached))
            yield pyarrow.fs.PyFileSystem(hub), uri.removeprefix(_HUB)
        else:
            yield pyarrow.fs.FileSystem.from_uri(uri)
    except (OSError, pyarrow.ArrowException) as error:
        raise PadwiseError(
            f"{uri}: cannot be reached ({first_line(error)}). Check it, and your credentials."
        ) from error
