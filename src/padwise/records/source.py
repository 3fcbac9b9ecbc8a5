"""Data as shards, each within one file, and who applies a function to them."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Protocol, TypeVar

from padwise.errors import DataError
from padwise.records.columns import Fields
from padwise.records.paths import STDIN, expand
from padwise.records.reader import Row, in_shards, read_file, require_known_encoding
from padwise.sources import DataSource

Result = TypeVar("Result")


@dataclass(frozen=True)
class Source:
    """All that another process needs to read some files."""

    files: tuple[str, ...]
    fields: Fields
    encoding: str | None
    skipped: int = 0  # rows of the first file
    folder: Path = field(default_factory=Path.cwd)  # which relative names start from

    @staticmethod
    def of(data: DataSource, fields: Fields, encoding: str | None) -> "Source":
        given = data if isinstance(data, list | tuple) else [data]
        names = [name for name in given if isinstance(name, str | os.PathLike)]
        if len(names) < len(given):
            raise DataError("A cluster reads files, and these rows are in memory. Save them where it can read them.")
        require_known_encoding(encoding)
        return Source(tuple(expand(names)), fields, encoding)

    def rows(self) -> Iterator[Row]:
        return (row for part in self.by_file() for row in part._rows())

    def by_file(self) -> list["Source"]:
        return [replace(self, files=(file,), skipped=0 if n else self.skipped) for n, file in enumerate(self.files)]

    def after(self, rows: int) -> "Source":
        """Without its first rows, which have to be read to be counted."""
        for index, part in enumerate(self.by_file()):
            if (found := sum(1 for _ in islice(part._rows(), rows + 1))) > rows:
                return replace(self, files=self.files[index:], skipped=part.skipped + rows)
            rows -= found
        return replace(self, files=())

    def require_shared(self) -> None:
        for file in self.files:
            if file == STDIN or (Path(file).exists() and not Path(file).is_file()):
                raise DataError(f"{file}: is a pipe, which a cluster cannot read. Save it as a file.")

    def _rows(self) -> Iterator[Row]:
        return islice(read_file(self.files[0], self.fields, self.encoding, self.folder), self.skipped, None)


class ShardMapper(Protocol):
    def map(self, start: Callable[[], Callable[[list[Row]], Result]], source: Source, size: int) -> Iterator[Result]:
        """Each shard's result, in order. A worker calls `start` once, for the function that it applies."""


def shards_by_file(rows: Iterable[Row], size: int) -> Iterator[list[Row]]:
    """The shards that a cluster would make of these rows."""
    for _, of_one_file in groupby(rows, lambda row: row.file):
        yield from in_shards(of_one_file, size)
