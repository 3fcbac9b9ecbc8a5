"""Expand what the user typed into data files, and tell their formats by name."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from padwise.errors import DataError
from padwise.records.remote import files_at, is_uri, local_path

STDIN = "-"

_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".txt", ".text"), "text"),
    ".csv": "csv",
    ".tsv": "tsv",
}
_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip")
# What `datasets` and publishers keep beside the data.
_NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict", "state")


def format_by_name(name: str) -> str | None:
    path = Path(name.lower())
    return _FORMATS.get(path.with_suffix("").suffix if path.suffix in _COMPRESSED else path.suffix)


def expand(sources: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Files, folders and globs as a list of files, each once, in a stable order."""
    files: dict[str, str] = {}
    for source in (os.fspath(each) for each in sources):
        path = Path(source).expanduser()
        if source == STDIN:
            files[STDIN] = STDIN
            continue
        if is_uri(source):
            inside = files_at(source)
            found = (
                [source]
                if inside is None
                else [f"{source.rstrip('/')}/{quote(name)}" for name in _data_among(inside, source)]
            )
            files |= {file: file for file in found}
            continue
        # A name such as "run [2]" is a file first, and a glob only if there is none.
        is_there = os.path.exists(path) and source  # noqa: PTH110 - Path.exists raises on a name that is too long
        matches = [path] if is_there else sorted(map(Path, glob.glob(str(path), recursive=True) if source else ()))  # noqa: PTH207
        if not matches:
            raise DataError(f"{source}: no such file or folder. Check the path; DATA is read from disk, not the hub.")
        for match in matches:
            for file in _files_in(match) if match.is_dir() else [match]:
                files.setdefault(os.path.realpath(file), str(file))
    return list(files.values())


def files_named(data: Any) -> list[Path]:
    """The files that `data` stands for; none if it is rows in memory."""
    items = data if isinstance(data, list | tuple) else [data]
    is_named = all(isinstance(item, str | os.PathLike) for item in items)
    return list(filter(None, map(local_path, expand(items)))) if is_named else []


def _files_in(folder: Path) -> list[Path]:
    names = [path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file()]
    return [folder / name for name in _data_among(names, folder)]


def _data_among(names: Iterable[str], folder: object) -> list[str]:
    files = [
        name
        for name in names
        if format_by_name(name) and Path(name).stem.lower() not in _NOT_DATA
        if not any(part.startswith((".", "__MACOSX")) for part in name.split("/"))
    ]
    if not files:
        raise DataError(f"{folder}: has no JSONL, JSON, CSV, TSV, Parquet, Arrow or text files. Name the files.")
    return files
