"""Write a folder so that it appears whole or not at all."""

import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from padwise.errors import PadwiseError
from padwise.locations.remote import appeared


def check_folder_target(path: Path, *, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse an output folder that cannot or must not be written, before any work is done for it."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise PadwiseError(f"{path}: the folder {path.parent} does not exist. Create it first.")
    for source in inputs:
        if source.resolve().is_relative_to(target) or target.is_relative_to(source.resolve()):
            raise PadwiseError(f"{path}: overlaps the input {source}, which is never changed. Write to another folder.")
    if Path.cwd().is_relative_to(target):
        raise PadwiseError(f"{path}: holds the current folder, and would be replaced. Name a new folder.")
    if target.exists() and not target.is_dir():
        raise PadwiseError(f"{path}: is a file. Give the name of a folder.")
    if target.exists() and not overwrite:
        raise PadwiseError(f"{path}: exists. Name a new folder; --overwrite would delete all that is in this one.")


@contextmanager
def atomic_folder(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """Make a folder that takes the name `path` only once it is complete."""
    target = path.resolve()
    scratch = target.with_name(f".padwise-{secrets.token_hex(6)}.partial")
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir(parents=True)
        yield new
        if target.exists() and not overwrite:
            raise appeared(path)
        try:
            if target.exists():
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
    except OSError as error:
        raise PadwiseError(f"{path}: cannot be written ({error.strerror or error}). Nothing was changed.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
