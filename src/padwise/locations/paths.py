"""Expand what the user typed into data files."""

import glob
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from padwise.errors import DataError
from padwise.locations.choice import STDIN, FileChoice
from padwise.locations.folders import choose_files, choose_split, is_data, splits_by_name
from padwise.locations.hub import hub_data_set, is_cached_copy, require_whole_copy
from padwise.locations.remote import file_in, files_at, is_uri, open_file
from padwise.locations.reports import is_report
from padwise.wording import count, listed


def expand(
    sources: Iterable[str], options: FileChoice, check_found: Callable[[list[str]], None] = lambda _: None
) -> tuple[list[str], list[str]]:
    """Return each file once, in a stable order, and sentences on what was read and what was skipped.

    `check_found` is called with the files that each of the sources stands for.
    """
    files: list[str] = []
    notes: list[str] = []
    named: list[str] = []  # the files that are not from a folder
    matched = [(source, _matches(source)) for source in sources]
    found = [match for _, matches in matched for match in matches]
    reports = set(filter(is_report, found))
    if len(reports) == len(set(found)):  # then they were asked for
        reports = set()
    notes += [f"Skipped {listed(sorted(reports))}: written by padwise check."] if reports else []
    for source, all_matches in matched:
        matches = [match for match in all_matches if match not in reports]
        if len(matches) > 1 and (beside := [match for match in matches if not is_data(match)]):
            matches = list(filter(is_data, matches))
            notes.append(f"{source}: read {count(len(matches), 'file')}. Skipped {listed(beside)}.")
        earlier = len(files)
        for match in matches:
            if (inside := _names_in(match)) is None:
                files.append(match)
                named.append(match)
                continue
            chosen, split, note = choose_files(match, inside, partial(_text_of, match), options)
            if is_cached_copy(source, match):
                require_whole_copy(source, match, chosen, split, options.split or "train")
            files += [file_in(match, name) for name in chosen]
            notes.append(note)
        check_found(files[earlier:])
    if named and options.subset:
        raise DataError(f"{named[0]}: is a file, and has no subsets. Give its folder, or leave --subset out.")
    if named and options.split:
        shared = "".join(os.path.commonprefix(named).rpartition("/")[:2])  # noqa: RUF071 - it may be a URI
        splits = splits_by_name([name.removeprefix(shared) for name in named])
        skipped = set(named) - {shared + name for name in choose_split(listed(named), splits, options.split)[1]}
        files = [file for file in files if file not in skipped]
        notes += [f"Skipped {listed(sorted(skipped))}: not in the split {options.split!r}."] if skipped else []
    return _each_once(files), notes


def _matches(source: str) -> list[str]:
    if source == STDIN or is_uri(source):
        return [source]
    # A name such as "run [2]" is a file first, and a glob only if there is none.
    path = str(Path(source).expanduser()) if source else ""
    if os.path.exists(path):  # noqa: PTH110 - Path.exists raises on a name that is too long
        return [path]
    if os.path.isfile(f"{path}.idx"):  # noqa: PTH113 - Megatron names its data by the prefix of two files
        return [f"{path}.idx"]
    return sorted(glob.glob(path, recursive=True)) or [hub_data_set(source)]  # noqa: PTH207


def _names_in(folder: str) -> list[str] | None:
    """List the files in a folder, or return None if it is itself a file."""
    if is_uri(folder):
        return files_at(folder)
    if folder == STDIN or not (path := Path(folder)).is_dir():
        return None
    return [
        each.relative_to(path).as_posix() for each in sorted(path.rglob("*")) if each.is_file() and not is_report(each)
    ]


def _text_of(folder: str, name: str) -> str:
    with open_file(file_in(folder, name)) as file:
        return file.read().decode("utf-8-sig", "replace")


def _each_once(files: Iterable[str]) -> list[str]:
    by_identity: dict[str, str] = {}
    for file in files:
        target = file if is_uri(file) else os.path.realpath(file)
        # The hub's cache links all files of equal content to one blob.
        is_blob = "snapshots" in Path(file).parts and "blobs" in Path(target).parts
        by_identity.setdefault(file if is_blob else target, file)
    return list(by_identity.values())
