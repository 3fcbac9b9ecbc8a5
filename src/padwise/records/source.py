"""Data as rows and as shards of rows, and who applies a function to those."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Protocol, TypeVar

from padwise.errors import DataError, RecordError
from padwise.locations.choice import STDIN
from padwise.locations.paths import expand
from padwise.locations.stamps import changed_during_the_run, stamp_of
from padwise.options import DataSource
from padwise.records.copies import require_no_copies
from padwise.records.formats.streams import Piece
from padwise.records.options import ReadOptions
from padwise.records.reader import Row, read_file, read_memory
from padwise.records.record import size_of

ALIGNED_ROWS = 4096  # A piece of a file starts at a multiple of these, and so does a shard.

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Source:
    """All that another process needs to read some files."""

    files: tuple[str, ...]
    options: ReadOptions
    notes: tuple[str, ...] = ()  # on how the files were chosen. They come with the first row
    skipped: int = 0  # rows of the first file
    folder: Path = field(default_factory=Path.cwd)  # which relative names start from
    stamps: Mapping[str, str | None] = field(default_factory=dict)  # which the files had when they were chosen
    piece: Piece | None = None  # of its only file

    @staticmethod
    def of(names: Iterable[str], options: ReadOptions) -> "Source":
        files, notes = expand(names, options, lambda found: require_no_copies(found, options))
        return Source(tuple(files), options, tuple(notes), stamps={file: stamp_of(file) for file in files})

    def rows(self) -> Iterator[Row]:
        for part in self.by_file():
            (file,) = part.files
            rows = islice(
                read_file(file, self.options, self.folder, part.stamps.get(file), self.piece), part.skipped, None
            )
            yield from (row._replace(notes=part.notes + row.notes) for row in islice(rows, 1))
            yield from rows

    def by_file(self) -> list["Source"]:
        later = replace(self, notes=(), skipped=0)
        return [
            replace(later if index else self, files=(file,), stamps={file: self.stamps.get(file)})
            for index, file in enumerate(self.files)
        ]

    def after(self, rows: int) -> "Source":
        """Return this source without its first rows, which have to be read to be counted."""
        for index, part in enumerate(self.by_file()):
            if (found := sum(1 for _ in islice(part.rows(), rows + 1))) > rows:
                return replace(self, files=self.files[index:], skipped=part.skipped + rows)
            rows -= found
        return replace(self, files=())

    def require_unchanged(self, only: str | None = None) -> None:
        """Raise `DataError` if a file, or `only` that one, is not as it was when it was chosen."""
        for file in self.stamps if only is None else self.stamps.keys() & {only}:
            if stamp_of(file) != self.stamps[file]:
                raise changed_during_the_run(file)

    def require_shared(self) -> None:
        for file in self.files:
            if file == STDIN or (Path(file).exists() and not Path(file).is_file()):
                raise DataError(f"{file}: is a pipe, which a cluster cannot read. Save it as a file.")


def open_data(data: DataSource, options: ReadOptions) -> tuple[Iterator[Row], Source | None]:
    """Return the rows, and their source unless they are in memory. A missing file is reported at once."""
    given = data if isinstance(data, list | tuple) else [data]
    if given and all(isinstance(name, str | os.PathLike) for name in given):
        source = Source.of(map(os.fspath, given), options)  # type: ignore[arg-type]
        return source.rows(), source
    if options.split or options.subset:
        raise DataError(
            "split and subset choose among files, and these rows are in memory. Pass only the rows to read."
        )
    return read_memory(data, options), None


class ShardMapper(Protocol):
    def map(self, start: Callable[[], Callable[[list[Row]], Result]], source: Source, size: int) -> Iterator[Result]:
        """Yield each shard's result, in order. A worker calls `start` once, for the function that it applies."""


class Mapper(ShardMapper, Protocol):
    def map_items(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yield each item's result, in order. Only a few items are taken before their results are asked for."""


def in_shards(rows: Iterable[Row], size: int = 2**15) -> Iterator[list[Row]]:
    """Put rows in lists of about `size` characters. The default keeps a list's tokens in the processor's cache."""
    return in_lists(rows, size_of_row, size)


def size_of_row(row: Row) -> int:
    return 64 + (0 if isinstance(row.record, RecordError) else size_of(row.record))


def in_lists(items: Iterable[Item], size_of_item: Callable[[Item], int], size: int) -> Iterator[list[Item]]:
    some: list[Item] = []
    filled = 0
    for item in items:
        some.append(item)
        if (filled := filled + size_of_item(item)) >= size:
            yield some
            some, filled = [], 0
    if some:
        yield some


def shards_by_file(rows: Iterable[Row], size: int) -> Iterator[list[Row]]:
    """Yield the shards that a cluster would make of these rows, wherever it cuts their files."""
    for _, neighbours in groupby(rows, lambda row: (row.file, (row.number - 1) // ALIGNED_ROWS)):
        yield from in_shards(neighbours, size)
