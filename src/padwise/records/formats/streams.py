"""Open a data file as bytes, whatever its compression, and as lines, whatever its encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any, NamedTuple

from padwise.errors import DataError, RecordError
from padwise.locations.choice import STDIN
from padwise.locations.remote import local_path, open_file
from padwise.locations.stamps import open_unchanging
from padwise.records.record import MAX_ROW_CHARACTERS

HEAD_BYTES = 2**16
EMPTY_ROW = object()  # a reader's value for a blank line, or for a row of nothing but separators
TOO_LONG = f"it is longer than the limit of {MAX_ROW_CHARACTERS:,} characters a row. Split it"

_BYTE_ORDER_MARKS = (  # UTF-32's begins with UTF-16's, so it goes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODED = re.compile("[\udc00-\udcff]")


def _keep_bad_bytes(error: UnicodeError) -> tuple[str, int]:
    """Act as "surrogateescape" in every encoding, so that a row with bad bytes is reported and the rest is read."""
    assert isinstance(error, UnicodeDecodeError)
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error("padwise.keep", _keep_bad_bytes)


class Piece(NamedTuple):
    """A part of a file: a span of JSONL's bytes, or of Parquet's rows."""

    start: int
    stop: int
    first_row: int  # how many rows stand before it
    first_line: int = 0


class _Replayed(io.RawIOBase):
    """A stream that cannot seek, with the bytes that were read to identify it put back."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class _Span(io.RawIOBase):
    """The next so many bytes of a stream, which must have them."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream, self._left = stream, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(min(len(buffer), self._left))
        if self._left and not data:
            raise EOFError("this machine's copy is shorter")
        buffer[: len(data)], self._left = data, self._left - len(data)
        return len(data)


def open_bytes(name: str, stamp: str | None, stack: ExitStack) -> tuple[bytes, IO[bytes]]:
    """Return a file's first bytes and a stream of all of them, decompressed. `stack` closes what is opened."""
    stream: Any = sys.stdin.buffer
    if name != STDIN:
        path = local_path(name)
        stream = stack.enter_context(open_file(name) if path is None else open_unchanging(path, stamp))
    elif stream.seekable() and isinstance(stream, io.BufferedReader):  # a file, given with the shell's <
        stream = stack.enter_context(open_unchanging(stream.fileno()))
    head, stream = _peek(stream, rewind=name != STDIN and stream.seekable())
    if head.startswith(b"\x1f\x8b"):
        inner: Any = gzip.GzipFile(fileobj=stream)
    elif head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        inner = bz2.BZ2File(stream)
    elif head.startswith(b"\xfd7zXZ\x00"):
        inner = lzma.LZMAFile(stream)  # noqa: SIM115
    elif codec := {b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}.get(head[:4]):
        import pyarrow

        inner = pyarrow.CompressedInputStream(stream, codec)
    elif head.startswith(b"PK\x03\x04"):
        inner = _only_member(stream, stack)
    else:
        return head, stream
    return _peek(stack.enter_context(inner), rewind=False)


def open_piece(stream: IO[bytes], piece: Piece) -> IO[str]:
    """Open the lines of a piece of a file in UTF-8."""
    stream.seek(piece.start)
    return io.TextIOWrapper(io.BufferedReader(_Span(stream, piece.stop - piece.start)), "utf-8", "padwise.keep", "\n")


def _peek(stream: IO[bytes], *, rewind: bool) -> tuple[bytes, IO[bytes]]:
    head = stream.read(HEAD_BYTES)
    if head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:257]:
        raise DataError("is a tar archive. Unpack it first")
    if rewind:
        stream.seek(0)
        return head, stream
    return head, io.BufferedReader(_Replayed(head, stream), HEAD_BYTES)


def _only_member(stream: IO[bytes], stack: ExitStack) -> IO[bytes]:
    archive = stack.enter_context(zipfile.ZipFile(stream))
    members = [member for member in archive.namelist() if not member.endswith("/") and "__MACOSX" not in member]
    if "[Content_Types].xml" in members or "mimetype" in members:
        raise DataError("is a spreadsheet or an office document. Export it as CSV")
    if len(members) != 1 or archive.getinfo(members[0]).flag_bits & 1:
        raise DataError("is a zip archive that has a password, or more than one file. Unpack it first")
    return archive.open(members[0])


def detect_encoding(head: bytes, given: str | None) -> str:
    """Choose by a byte-order mark, else by `given`. Otherwise take UTF-8, or UTF-16 if every other byte is zero."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    if given:
        return given
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) < max(even, odd) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def open_text(stream: IO[bytes], encoding: str, head: str, *, is_prose: bool) -> IO[str]:
    """Open a stream as text whose lines keep their ends. A lone CR ends a line only in a file that is saved so."""
    has_cr_ends = "\n" not in head if is_prose else re.match("[^\r\n]*\r+[^\r\n]", head)
    return io.TextIOWrapper(stream, encoding, errors="padwise.keep", newline=None if has_cr_ends else "\n")


def lines_of(text: IO[str]) -> Iterator[str | RecordError]:
    """Yield each line with its end, or an error in the place of one that is too long to hold."""
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) <= MAX_ROW_CHARACTERS or line.endswith("\n"):
            yield line
            continue
        while line and not line.endswith("\n"):
            line = text.readline(2**20)
        yield RecordError(TOO_LONG)


def encoding_problem(text: str) -> RecordError | None:
    """Return an error if `text` holds bytes that its file's encoding could not decode."""
    if text.isascii() or not (bad := _UNDECODED.search(text)):
        return None
    return RecordError(
        f"it has a byte ({ord(bad[0]) - 0xDC00:#04x}) that is not valid in the file's encoding. "
        "Save the file as UTF-8, or name its encoding, as in --encoding cp1252"
    )
