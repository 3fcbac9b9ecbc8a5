"""Rules that are ignored for some files only. Such an entry of `ignore` is written `RULE:FILES`."""

import glob
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from padwise.audit.finding import Finding
from padwise.audit.model_paths import ModelPaths
from padwise.checkpoint.files import GENERATION_CONFIG, TOKENIZER_CONFIG
from padwise.errors import PadwiseError
from padwise.locations.remote import is_uri

IGNORED_IN_SOME_FILES = "ignored in some files"


@dataclass(frozen=True)
class _Pattern:
    rule: str
    regex: re.Pattern[str]
    is_bare_name: bool


@dataclass(frozen=True)
class FileIgnores:
    """A pattern without a slash is a file's name in any folder. One with a slash is the path of a file or a folder."""

    patterns: tuple[_Pattern, ...]
    folder: Path  # which relative paths start from, also on a cluster's workers

    @staticmethod
    def of(ignore: Iterable[str]) -> "FileIgnores":
        return FileIgnores(tuple(_pattern(entry) for entry in ignore if ":" in entry), Path.cwd())

    @property
    def rules(self) -> set[str]:
        return {pattern.rule for pattern in self.patterns}

    def rules_for(self, file: str) -> set[str]:
        """Return the rules that are ignored in this file."""
        if not self.patterns:
            return set()
        path = self.folder / Path(file).expanduser()
        spellings = {file} if is_uri(file) else {_normal(path), path.resolve().as_posix()}
        places = {each.rsplit("/", up)[0] for each in spellings for up in range(each.count("/"))}
        return {
            pattern.rule
            for pattern in self.patterns
            if any(map(pattern.regex.match, [path.name] if pattern.is_bare_name else places))
        }

    def hides(self, finding: Finding, paths: ModelPaths, model: str) -> bool:
        """Say whether the finding lies only in ignored files of the model. The scan has left out ignored rows."""
        if any(place.row is not None for place in finding.locations):
            return False
        return all(
            finding.rule in self.rules_for(paths[name])
            or (name not in paths.by_name and finding.rule in self.rules_for(f"{model}/{name or ''}"))
            for name in {place.file for place in finding.locations} or {None}
        )


def for_a_copy(ignore: Collection[str], model: str) -> list[str]:
    """Add entries that ignore, in a copy of the model, what the given ones ignore in the model itself."""
    ignores, path = FileIgnores.of(ignore), Path(model).expanduser()
    if not ignores.patterns or not model:
        return list(ignore)
    if path.is_file():
        return [*ignore, *ignores.rules_for(model)]
    names = {GENERATION_CONFIG, TOKENIZER_CONFIG, *ModelPaths.in_folder(model).by_name}
    return [*ignore, *(f"{rule}:{glob.escape(n)}" for n in names for rule in ignores.rules_for(f"{model}/{n}"))]


def _pattern(entry: str) -> _Pattern:
    from fsspec.utils import glob_translate

    rule, _, files = entry.partition(":")
    if not files:
        raise PadwiseError(f"{entry!r} names no files. Write them after the colon, as in {rule}:old.jsonl.")
    is_bare_name = "/" not in files
    if not is_bare_name and not is_uri(files):
        files = _normal(glob.escape(str(Path.cwd())) / Path(files).expanduser())
    try:
        return _Pattern(rule, re.compile(glob_translate(files.rstrip("/"))), is_bare_name)
    except (ValueError, re.error) as error:
        raise PadwiseError(f"{entry!r} has no valid pattern ({error}). Write one such as data/**/*.jsonl.") from error


def _normal(path: Path) -> str:
    return Path(os.path.normpath(path)).as_posix()
