"""Refuse a folder or a glob that holds the same rows in two formats, which would be read twice."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations, product
from pathlib import Path, PurePosixPath

from padwise.errors import DataError
from padwise.locations.choice import without_format
from padwise.locations.stamps import stamp_of
from padwise.records.options import ReadOptions
from padwise.records.reader import read_file


def require_no_copies(files: Sequence[str], options: ReadOptions) -> None:
    """Raise `DataError` if two files of different formats have the same name, or the same first row."""
    by_format: dict[frozenset[str], list[str]] = {}
    for file in files:
        by_format.setdefault(_extensions_of(file), []).append(file)
    if len(by_format) < 2:
        return
    names, first_rows = {file: without_format(file) for file in files}, {f: _first_row(f, options) for f in files}
    for formats in combinations(by_format.values(), 2):
        for one, other in product(*formats):
            if names[one] == names[other] or first_rows[one] == first_rows[other]:
                raise DataError(
                    f"{one} and {other} seem to be one file in two formats, whose rows would be read twice. "
                    "Name the files to read."
                )


def _extensions_of(file: str) -> frozenset[str]:
    """Return the extensions that tell a file's format and its compression."""
    return frozenset(PurePosixPath(file).suffixes).difference(PurePosixPath(without_format(file)).suffixes)


def _first_row(file: str, options: ReadOptions) -> object:
    """Read a file's first record. A pipe, which can be read only once, or a broken file gives a unique value."""
    with suppress(DataError):  # which is reported when the file is read
        if stamp := stamp_of(file):
            return next(read_file(file, options, Path.cwd(), stamp)).record
    return object()
