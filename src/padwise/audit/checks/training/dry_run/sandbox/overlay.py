"""A view of the disk in which every change is kept aside.

Each file or folder in the view has a *real* path: where it was before the run, or a numbered one in a scratch folder.
A change is an entry in a table, which says for a real folder and a name which real path stands there. So a rename or a
removal touches no disk, and a write goes to a copy.
"""

import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from typing import NamedTuple

LARGEST_COPY = 2**31  # bytes
_MOST_LINKS = 40
_KERNEL = ("/proc/", "/sys/")


class Entry(NamedTuple):
    """A name in a folder."""

    folder: str  # a real path
    name: str
    real: str | None  # None if it was removed. A path need not exist
    is_redirected: bool  # the kernel would look for it elsewhere


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def mode_of(real: str | None) -> int:
    """Give a file's type and permissions, or 0 if there is no such file."""
    try:
        return os.lstat(real).st_mode if real else 0
    except (FileNotFoundError, NotADirectoryError):
        return 0


class Overlay:
    def __init__(self, scratch_for: Callable[[str], str], unguarded: str) -> None:
        """`scratch_for` gives the scratch folder for a new path. Under `unguarded`, changes are made for real."""
        self._scratch_for, self._unguarded = scratch_for, (*_KERNEL, f"{unguarded}/")
        self.changes: dict[str, dict[str, str | None]] = {}
        self.made: dict[str, None] = {}  # the real paths in scratch folders, the oldest first
        self._places: dict[str, tuple[str, str]] = {}  # the folder and the name of each real path that stands elsewhere
        self._links: dict[str, str | None] = {}
        self._numbers = count()

    def is_unguarded(self, real: str | None) -> bool:
        return real is not None and real.startswith(self._unguarded)

    def may_change(self, real: str) -> bool:
        return real in self.made or self.is_unguarded(real)

    def path_of(self, real: str) -> str:
        """Give the path by which the command knows a real one."""
        if real == "/":
            return real
        folder, name = self._place(real)
        return os.path.join(self.path_of(folder), name)

    def find(self, start: str, path: str, *, follows_link: bool, thread: int = 0) -> Entry:
        """Walk a path as the kernel would, from the real folder `start`. `thread` is what /proc/self means."""
        names = path.split("/")[::-1]
        real: str | None = "/" if path.startswith("/") else start
        folder, name, is_redirected, links = "", "", False, 0
        while names:
            if real is None:
                if any(names):
                    raise error(errno.ENOENT)
                break
            if (step := names.pop()) in ("", "."):
                continue
            if step == "..":
                is_redirected |= real in self._places
                real, folder = self._place(real)[0], ""
                continue
            folder, name = real, step
            if name in (changed := self.changes.get(folder, {})):
                real, is_redirected = changed[name], True
            else:
                real = f"{folder}/{name}" if folder != "/" else f"/{name}"
            if real and (names or follows_link) and (target := self._target(real, thread, is_last=not names)):
                if (links := links + 1) > _MOST_LINKS:
                    raise error(errno.ELOOP)
                names += target.split("/")[::-1]
                real, folder = "/" if target.startswith("/") else folder, ""
        if not folder and real is not None:
            folder, name = self._place(real)
        return Entry(folder, name, real, is_redirected)

    def listing(self, folder: str) -> dict[str, str]:
        """Give the real path of each name in a real folder."""
        names = {name: os.path.join(folder, name) for name in os.listdir(folder)}
        changed = {name: real if mode_of(real) else None for name, real in self.changes.get(folder, {}).items()}
        return {name: real for name, real in (names | changed).items() if real}

    def create(self, entry: Entry) -> str:
        """Give the real path at which to make an entry. If it exists, the kernel will refuse to make it again."""
        if entry.real and (self.may_change(entry.real) or mode_of(entry.real)):
            return entry.real
        self._require_folder(entry.folder)
        return self._allocate(entry)

    def writable(self, entry: Entry, *, keeps_content: bool, largest: int = LARGEST_COPY) -> str:
        """Give a real path to write an existing entry through. For a file from before the run, that is a copy."""
        if entry.real is None or not (mode := mode_of(entry.real)):
            raise error(errno.ENOENT)
        if stat.S_ISBLK(mode):
            raise error(errno.EACCES)
        if self.may_change(entry.real) or not stat.S_ISREG(mode):
            return entry.real
        if keeps_content and os.path.getsize(entry.real) > largest:
            raise error(errno.EFBIG)
        copy = self._new_path(entry)
        shutil.copyfile(entry.real if keeps_content else os.devnull, copy)
        shutil.copystat(entry.real, copy)
        self._put(entry, copy)
        return copy

    def link(self, source: Entry, target: Entry) -> None:
        """Give a file from before the run a second name."""
        if stat.S_ISDIR(self._existing(source)):
            raise error(errno.EPERM)
        if mode_of(target.real):
            raise error(errno.EEXIST)
        self._require_folder(target.folder)
        self.changes.setdefault(target.folder, {})[target.name] = source.real

    def remove(self, entry: Entry, *, is_folder: bool) -> None:
        self._existing(entry)
        self._require_removable(entry, is_folder=is_folder)
        self._put(entry, None)
        if entry.real in self.made and not is_folder:
            os.unlink(entry.real)

    def rename(self, source: Entry, target: Entry, *, may_replace: bool) -> None:
        is_folder = stat.S_ISDIR(self._existing(source))
        self._require_folder(target.folder)
        if mode_of(target.real):
            if not may_replace:
                raise error(errno.EEXIST)
            if target.real == source.real:
                return
            self._require_removable(target, is_folder=is_folder)
        if is_folder and f"{self.path_of(target.folder)}/".startswith(f"{self.path_of(str(source.real))}/"):
            raise error(errno.EINVAL)
        self._put(source, None)
        self._put(target, source.real)

    def differences(self) -> Iterator[tuple[str, str | None]]:
        """Give each path whose entry is not the one from before the run, with the real path that stands there.

        What is inside a folder that was itself made, moved or removed is left out.
        """
        for folder, changed in self.changes.items():
            with suppress(OSError):
                if folder not in self.made and self.find("/", folder, follows_link=False).real == folder:
                    for name, real in changed.items():
                        if real != (path := os.path.join(folder, name)):
                            yield path, real if mode_of(real) else None

    def _place(self, real: str) -> tuple[str, str]:
        return self._places.get(real) or os.path.split(real)

    def _target(self, real: str, thread: int, *, is_last: bool) -> str | None:
        """Give what a symbolic link points to, and None for any other file."""
        if real.startswith("/proc/"):
            return _target_in_proc(real, thread, is_last=is_last)
        if is_last or real in self.made:
            return _read_link(real)
        if real not in self._links:
            self._links[real] = _read_link(real)
        return self._links[real]

    def _new_path(self, entry: Entry) -> str:
        scratch = self._scratch_for(os.path.join(self.path_of(entry.folder), entry.name))
        self.made[real := f"{scratch}/{next(self._numbers)}"] = None
        return real

    def _allocate(self, entry: Entry) -> str:
        self._put(entry, real := self._new_path(entry))
        return real

    def _put(self, entry: Entry, real: str | None) -> None:
        self.changes.setdefault(entry.folder, {})[entry.name] = real
        if real is not None:
            self._places[real] = entry.folder, entry.name

    def _existing(self, entry: Entry) -> int:
        if not (mode := mode_of(entry.real)):
            raise error(errno.ENOENT)
        return mode

    def _require_folder(self, real: str) -> None:
        if not stat.S_ISDIR(os.stat(real).st_mode):
            raise error(errno.ENOTDIR)
        if not os.access(real, os.W_OK):
            raise error(errno.EACCES)

    def _require_removable(self, entry: Entry, *, is_folder: bool) -> None:
        if stat.S_ISDIR(mode_of(entry.real)) != is_folder:
            raise error(errno.ENOTDIR if is_folder else errno.EISDIR)
        if is_folder and self.listing(str(entry.real)):
            raise error(errno.ENOTEMPTY)


def _read_link(real: str) -> str | None:
    try:
        return os.readlink(real)
    except OSError:
        return None


def _target_in_proc(real: str, thread: int, *, is_last: bool) -> str | None:
    """Read a link in /proc. One to a pipe, a deleted file or a file that is open for writing is left to the kernel."""
    if real in ("/proc/self", "/proc/thread-self"):
        return str(thread)
    target = _read_link(real)
    is_open_for_writing = is_last and "/fd/" in real and mode_of(real) & stat.S_IWUSR
    return target if target and target.startswith("/") and mode_of(target) and not is_open_for_writing else None
