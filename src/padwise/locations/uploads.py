"""Write an output to a URI so that it appears whole or not at all, and is not lost if that fails."""

import os
import secrets
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from padwise.errors import PadwiseError, PadwiseWarning
from padwise.locations.remote import appeared, patiently, reaching

_BYTES_AT_A_TIME = 2**24
_LARGEST_COPY = 5 * 10**9  # bytes. A move on S3 is one copy


@contextmanager
def atomic_remote_file(uri: str, *, overwrite: bool) -> Iterator[IO[bytes]]:
    """Open a temporary file, and upload it once it is complete."""
    with reaching(uri) as (system, path), _partial_beside(system, path) as trial:  # before any work is done for it
        patiently(lambda: system.open_output_stream(trial, compression=None).close())
    descriptor, name = tempfile.mkstemp(PurePosixPath(uri).suffix[:12], "padwise-")
    finished = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
    except BaseException as error:
        finished.unlink()
        if isinstance(error, OSError):
            raise PadwiseError(f"{name}: cannot be written ({error.strerror}). Set TMPDIR to a larger disk.") from error
        raise
    try:
        with reaching(uri) as (system, path):
            _upload(finished, system, path, lambda: None if overwrite else _require_absent(system, path, uri))
    except PadwiseError as error:
        raise PadwiseError(f"{error} The finished output is kept at {name}.") from error
    except KeyboardInterrupt:
        warnings.warn(f"The finished output is kept at {name}.", PadwiseWarning, stacklevel=1)
        raise
    finished.unlink()


def _require_absent(system: Any, path: str, uri: str) -> None:
    if patiently(partial(system.get_file_info, path)).is_file:
        raise appeared(uri)


def _upload(source: Path, system: Any, path: str, require_room: Callable[[], None]) -> None:
    if system.type_name != "s3" or source.stat().st_size <= _LARGEST_COPY:
        with _partial_beside(system, path) as unfinished:
            patiently(partial(_copy, source, system, unfinished))
            require_room()
            patiently(partial(system.move, unfinished, path))
        return
    # An object appears only when its upload is completed. But Arrow completes one that is left, however short it is,
    # so this runs on a thread, which Ctrl-C does not reach.
    require_room()
    try:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(patiently, partial(_copy, source, system, path)).result()
    except OSError as error:
        raise OSError(f"what is there now may be incomplete: {error}") from error


def _copy(source: Path, system: Any, path: str) -> None:
    with source.open("rb") as file, system.open_output_stream(path, compression=None) as stream:
        shutil.copyfileobj(file, stream, _BYTES_AT_A_TIME)
    if (size := system.get_file_info(path).size) != source.stat().st_size:
        raise OSError(f"only {size} bytes arrived")


@contextmanager
def _partial_beside(system: Any, path: str) -> Iterator[str]:
    name = f"{path.rpartition('/')[0]}/.padwise-{secrets.token_hex(6)}.partial"
    try:
        yield name
    finally:
        with suppress(OSError):
            system.delete_file(name)
