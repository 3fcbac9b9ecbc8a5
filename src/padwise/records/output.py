"""Write an output so that it appears whole or not at all."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from padwise.errors import PadwiseError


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


@contextmanager
def whole_file(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the name `path` only once it is complete."""
    is_device = path.exists() and not path.is_file()  # /dev/null or a pipe, which must not be replaced
    target = path if is_device else path.resolve()
    partial = target.with_name(f".padwise-{secrets.token_hex(6)}.partial")
    try:
        if is_device:
            with path.open("wb") as device:
                yield device
            return
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise PadwiseError(f"{path}: cannot be written ({error.strerror}). Nothing was changed.") from error
    finally:
        if partial.exists():
            partial.unlink()
