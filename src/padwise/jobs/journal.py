"""The results of a run so far, kept beside its output so that the same command can go on after a kill.

It is JSONL: a header with the format's version and what the results depend on, then one entry for each row, in order.
"""

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from padwise.errors import PadwiseError
from padwise.locations.remote import is_uri, remote_stamp

FORMAT_VERSION = 1
_SYNC_SECONDS = 5.0
_KEEPS_EMPTY_ROWS = "keeps_empty_rows"  # a journal without this key gave an empty row no entry


class Journal:
    def __init__(self, file: IO[bytes], header: Mapping[str, Any]) -> None:
        """Take up the rows in the file, and raise if they are from a run with another header."""
        self._file, self._synced = file, time.monotonic()
        header = json.loads(json.dumps({"format_version": FORMAT_VERSION, **header}))
        file.seek(0)
        found, self.rows = _parsed(file.readline()), 0
        end = file.tell()
        for line in file:
            if _parsed(line) is None:  # cut short by the kill
                break
            self.rows, end = self.rows + 1, end + len(line)
        if self.rows and (changed := [key for key in header if _differ((found or {}).get(key), header[key])]):
            raise PadwiseError(
                f"{file.name}: holds {self.rows:,} rows of an unfinished run that differs in its {', '.join(changed)}. "
                "Repeat that run's command to finish it, or pass --restart."
            )
        file.truncate(end if self.rows else 0)
        file.seek(0, os.SEEK_END)
        self.keeps_empty_rows = not self.rows or _KEEPS_EMPTY_ROWS in (found or {})
        if not self.rows:
            self._write(header | {_KEEPS_EMPTY_ROWS: True})

    def keep_first(self, rows: int) -> None:
        """Discard all but the first `rows` entries."""
        self.rows = rows
        self._file.seek(0)
        self._file.truncate(sum(len(self._file.readline()) for _ in range(1 + rows)))
        self._file.seek(0, os.SEEK_END)

    def append(self, entry: Mapping[str, Any]) -> None:
        self._write(entry)
        self.rows += 1

    def entries(self) -> Iterator[Any]:
        self._file.seek(0)
        self._file.readline()
        return map(json.loads, self._file)

    def _write(self, value: Mapping[str, Any]) -> None:
        self._file.write(json.dumps(value).encode() + b"\n")
        self._file.flush()
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()


@contextmanager
def open_journal(name: str | Path, header: Mapping[str, Any] | None, *, restart: bool) -> Iterator[Journal]:
    """Open an output's journal, and delete it after success or if it has no rows. With no header it is temporary."""
    output = Path(name)
    if header is None or (output.exists() and not output.is_file()):
        with tempfile.TemporaryFile() as nameless:
            yield Journal(nameless, {})
        return
    path = (Path() if is_uri(name) else output.parent) / f".{output.name}.unfinished"
    lock, journal, is_done = FileLock(f"{path}.lock", timeout=0), None, False
    try:
        with lock:
            try:
                with path.open("w+b" if restart else "a+b") as file:
                    yield (journal := Journal(file, header))
                is_done = True
            finally:
                if is_done or (journal and not journal.rows):
                    path.unlink()
                    Path(lock.lock_file).unlink(missing_ok=True)
    except Timeout as error:
        raise PadwiseError(
            f"{output}: another padwise is writing it. Wait for that one, or choose another output."
        ) from error
    except OSError as error:
        raise PadwiseError(
            f"{path}: cannot be written ({error.strerror}). Mend that, and run this again to resume."
        ) from error


def fingerprint(files: Sequence[str]) -> list[str] | None:
    """Hash each file, or stamp a remote one. Return None if one is a pipe, which cannot be read twice."""
    if not all(is_uri(file) or Path(file).is_file() for file in files):
        return None
    return [str(remote_stamp(file)) if is_uri(file) else _digest(file) for file in files]


def _digest(name: str) -> str:
    digest = hashlib.sha256()
    try:
        with Path(name).open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
    except OSError as error:
        raise PadwiseError(f"{name}: cannot be read ({error.strerror}). Check its permissions.") from error
    return digest.hexdigest()


def _differ(stored: Any, given: Any) -> bool:
    """Compare two settings. A repeatable option that was not given is [] or null, by the version of typer."""
    return stored != given and not (stored in (None, []) and given in (None, []))


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(line)
    except ValueError:
        return None
    return value if isinstance(value, dict) and line.endswith(b"\n") else None
