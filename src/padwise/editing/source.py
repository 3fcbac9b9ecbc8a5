"""Check the model that is to be edited, and where its copy goes."""

import os
from collections.abc import Iterator
from pathlib import Path

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.damage import damaged_files
from padwise.checkpoint.files import unreadable_error
from padwise.checkpoint.reading import require_usable
from padwise.errors import ModelError
from padwise.locations.reports import is_report


def require_files(*sources: object) -> None:
    for source in sources:
        if not isinstance(source, str | os.PathLike | None):
            raise ModelError(
                f"This edits files, and takes a path or a hub id, not {type(source).__name__}. Save it first."
            )


def require_whole(source: Checkpoint) -> None:
    """Refuse a model with a broken file, since an edit that was made around it could be wrong."""
    require_usable(source)
    for file, reason in damaged_files(source).items():
        raise unreadable_error(source.name, file, reason)


def inputs_of(source: Checkpoint, template: str | os.PathLike[str] | None) -> list[Path]:
    """Return the folders and files that an output must keep clear of."""
    paths = [path for files in source.all_files for path in ([files.folder] if files.folder else files.paths.values())]
    return [*paths, Path(template)] if template and template != source.given_template else paths


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files under a folder, through links too. Leave out git's own, and reports on the model as it was."""
    for path in sorted(folder.iterdir()):
        if is_report(path):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and path.name != ".git" and path.resolve() not in (inside := (*above, folder.resolve())):
            yield from files_under(path, inside)
