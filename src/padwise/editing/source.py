"""Read the model that is to be edited, and check where its copy goes."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.damage import damaged_files
from padwise.checkpoint.reading import ModelSource, read_checkpoint
from padwise.errors import ModelError
from padwise.locations.reports import is_report


def read_source(model: ModelSource, *, weights: bool = True, **options: Any) -> Checkpoint:
    """Refuses one with a broken file: an edit that was made around it could be wrong."""
    for name in (model, options["tokenizer"] or ""):
        if not isinstance(name, str | os.PathLike):
            raise ModelError(
                f"This edits files, and takes a path or a hub id, not {type(name).__name__}. Save it first."
            )
    source = read_checkpoint(model, **options)
    source = source if weights else source.without_weights()
    for file, reason in damaged_files(source).items():
        raise ModelError(f"{source.name}: {file} cannot be read: {reason}. Repair it, or download it again.")
    return source


def inputs_of(source: Checkpoint, template: str | os.PathLike[str] | None) -> list[Path]:
    """The folders and files that an output must keep clear of."""
    paths = [path for files in source.all_files for path in ([files.folder] if files.folder else files.paths.values())]
    return [*paths, Path(template)] if template and template != source.given_template else paths


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Through links too, and without git's own, or reports on the model as it was."""
    for path in sorted(folder.iterdir()):
        if is_report(path):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and path.name != ".git" and path.resolve() not in (inside := (*above, folder.resolve())):
            yield from files_under(path, inside)
