"""Which of a data set's files the user asked for, and the formats that a file's name can give."""

import re
from dataclasses import dataclass
from pathlib import PurePath

from padwise.errors import require_one_of

STDIN = "-"
FORMATS = {  # with their extensions
    "json": ("json", "jsonl", "ndjson", "jsonlines", "jl"),
    "csv": ("csv",),
    "tsv": ("tsv",),
    "plain-tsv": (),  # in which a quote is an ordinary character
    "parquet": ("parquet", "pq"),
    "arrow": ("arrow", "feather", "ipc"),
    "text": ("txt", "text"),
}
ID_TYPES = {"uint8": "u1", "uint16": "<u2", "uint32": "<u4", "int64": "<i8"}  # of a token file that does not store it
TOKEN_FORMATS = ("tokens", *ID_TYPES)
_BY_EXTENSION = {extension: name for name, extensions in FORMATS.items() for extension in extensions}
_COMPRESSED = ("gz", "gzip", "bz2", "xz", "zst", "zstd", "lz4", "zip")


@dataclass(frozen=True)
class FileChoice:
    data_format: str | None = None
    split: str | None = None
    subset: str | None = None
    documents: bool = False  # a text file is one row

    def __post_init__(self) -> None:
        if self.data_format is not None:
            object.__setattr__(self, "data_format", _BY_EXTENSION.get(self.data_format, self.data_format))
            require_one_of("--data-format", self.data_format, (*FORMATS, *TOKEN_FORMATS))


def without_format(name: str) -> str:
    """Return a file's path without the extensions that tell its format and its compression."""
    folder, slash, file = name.rpartition("/")
    stem, *extensions = file.split(".")
    kept = [each for each in extensions if each.lower() not in (*_BY_EXTENSION, *_COMPRESSED)]
    return folder + slash + ".".join([stem, *kept])


def format_by_name(name: str) -> str | None:
    """Tell a file's format by its extension. Only a compression or a number may follow it, so a.jsonl.bak has none."""
    _, *extensions = PurePath(name.lower()).name.split(".")
    return _BY_EXTENSION.get(next((e for e in reversed(extensions) if e not in _COMPRESSED and not e.isdigit()), ""))


def token_file_of(name: str) -> str:
    """Return the token file that an index or another file beside it belongs to, and any other name as it is."""
    return re.sub(r"\.idx$", ".bin", re.sub(r"(?<=\.ds)\.(index|metadata|loss)$", "", name))


def is_token_name(name: str) -> bool:
    return token_file_of(name).endswith((".bin", ".npy", ".ds"))
