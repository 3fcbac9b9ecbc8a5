"""Write an output so that it appears whole or not at all."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO

from padwise.errors import PadwiseError
from padwise.locations.remote import appeared, is_uri
from padwise.locations.uploads import atomic_remote_file

_OPEN_FILES = Path("/proc/self/fd")


def check_target(path: Path, *, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse an output that cannot or must not be written, before any work is done for it."""
    if path.is_dir():
        raise PadwiseError(f"{path}: is a folder. Give the name of a file.")
    if not path.parent.is_dir():
        raise PadwiseError(f"{path}: the folder {path.parent} does not exist. Create it first.")
    if path.is_file():
        if any(source.is_file() and path.samefile(source) for source in inputs):
            raise PadwiseError(f"{path}: is one of the inputs. Write to another file.")
        if not overwrite:
            raise PadwiseError(f"{path}: exists. Pass --overwrite to replace it.")


def atomic_file(name: str | Path, *, overwrite: bool) -> AbstractContextManager[IO[bytes]]:
    """Open a file that takes this name, a path or a URI, only once it is complete."""
    if is_uri(name):
        return atomic_remote_file(str(name), overwrite=overwrite)
    return _atomic_local_file(Path(name), overwrite=overwrite)


@contextmanager
def _atomic_local_file(path: Path, *, overwrite: bool) -> Iterator[IO[bytes]]:
    is_device = path.exists() and not path.is_file()  # /dev/null or a pipe, which must not be replaced
    target = path if is_device else path.resolve()
    partial = target.with_name(f".padwise-{secrets.token_hex(6)}.partial")
    try:
        if is_device:
            with path.open("wb") as device:
                yield device
            return
        nameless = _nameless_file(target.parent)
        with nameless or partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless:
                _give_name(file, partial)
        if target.exists() and not overwrite:
            raise appeared(path)
        partial.replace(target)
    except OSError as error:
        raise PadwiseError(f"{path}: cannot be written ({error.strerror or error}). Nothing was changed.") from error
    finally:
        if partial.exists():
            partial.unlink()


def _nameless_file(folder: Path) -> IO[bytes] | None:
    """Open a file that vanishes with the process, even if that is killed. Linux has them, on most file systems."""
    if not hasattr(os, "O_TMPFILE") or not _OPEN_FILES.is_dir():
        return None
    try:
        return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except OSError:
        return None


def _give_name(file: IO[bytes], path: Path) -> None:
    open_files = os.open(_OPEN_FILES, os.O_RDONLY)  # only with a folder's descriptor does `link` follow the link
    try:
        os.link(str(file.fileno()), path, src_dir_fd=open_files)
    finally:
        os.close(open_files)
