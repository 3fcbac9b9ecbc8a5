"""Carry out the command's system calls on files in an overlay.

Each method returns the call's result, or None to let the kernel run it, perhaps on another path.
"""

import errno
import os
import stat
import struct
from collections import deque
from collections.abc import Callable
from pathlib import Path

from padwise.audit.checks.training.dry_run.sandbox.call import Call
from padwise.audit.checks.training.dry_run.sandbox.overlay import Entry, Overlay, error, mode_of
from padwise.audit.checks.training.dry_run.sandbox.syscalls import (
    AT_REMOVEDIR,
    AT_SYMLINK_FOLLOW,
    AT_SYMLINK_NOFOLLOW,
    Action,
)

_RENAME_NOREPLACE = 1
_FIRST_LINE = 256  # bytes, which the kernel reads of a script
_LARGEST_FOR_ATTRIBUTE = 2**26  # bytes. `chmod -R` on a folder of checkpoints must not fill the disk with copies


class Files:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self.too_large: dict[str, None] = {}  # files that could not be opened for writing, since they were not copied
        # For a process and a file descriptor: the folder that it is listing, and the entries that are still to come.
        self._listings: dict[tuple[int, int], tuple[str, deque[bytes]]] = {}
        self.handlers: dict[Action, Callable[[Call], int | None]] = {
            Action.READ: self.read,
            Action.OPEN: lambda call: self._open(call, call.flags),
            Action.OVERWRITE: lambda call: self._open(call, os.O_WRONLY | os.O_CREAT | os.O_TRUNC),
            Action.CHANGE: lambda call: self._open(call, os.O_WRONLY | (0 if call.arguments[1] else os.O_TRUNC)),
            Action.CREATE: self._create,
            Action.SET_ATTRIBUTE: self._set_attribute,
            Action.EXECUTE: self._execute,
            Action.LINK: self._link,
            Action.REMOVE: self._remove,
            Action.REMOVE_FOLDER: self._remove,
            Action.RENAME: self._rename,
            Action.LIST: self._list,
            Action.GET_FOLDER: self._get_folder,
        }

    def find(self, call: Call, path: str, *, follows_link: bool, start: int | None = None) -> Entry:
        """Find a path from the folder in the argument `start`, or else from the working directory."""
        if not path:
            raise error(errno.ENOENT)
        folder = "/" if path.startswith("/") else os.readlink(call.link_to(start))
        return self._overlay.find(folder, path, follows_link=follows_link, thread=call.thread)

    def read(self, call: Call, *, follows_link: bool | None = None) -> None:
        position = call.syscall.paths[0]
        if (path := call.path(position)) and (entry := self._entry(call, position, follows_link, path)).is_redirected:
            if entry.real is None:
                raise error(errno.ENOENT)
            call.replace_path(position, entry.real + ("/" if path.endswith("/") else ""))

    def _entry(self, call: Call, position: int, follows_link: bool | None = None, path: str | None = None) -> Entry:
        if follows_link is None:
            follows_link = call.syscall.follows_link and not call.flags & AT_SYMLINK_NOFOLLOW
        start = position - 1 if call.syscall.is_at else None
        return self.find(call, path or call.path(position), follows_link=follows_link, start=start)

    def _open(self, call: Call, flags: int) -> None:
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        follows_link = not (flags & os.O_NOFOLLOW or is_exclusive)
        writes = flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC)
        if flags & os.O_DIRECTORY:
            self._forget_closed_listings()
        if not (writes or flags & os.O_CREAT):
            self.read(call, follows_link=follows_link)
            return
        entry = self._entry(call, position := call.syscall.paths[0], follows_link)
        if flags & os.O_CREAT and (is_exclusive or not writes or not mode_of(entry.real)):
            call.replace_path(position, self._overlay.create(entry))
            return
        if entry.real and stat.S_ISREG(mode_of(entry.real)) and not os.access(entry.real, os.W_OK):
            raise error(errno.EACCES)  # the copy would be the user's own, and so writable
        try:
            call.replace_path(position, self._overlay.writable(entry, keeps_content=not flags & os.O_TRUNC))
        except OSError as failure:
            if failure.errno == errno.EFBIG:
                self.too_large[self._overlay.path_of(str(entry.real))] = None
            raise

    def _execute(self, call: Call) -> None:
        """Start a script's interpreter in the kernel's place.

        The kernel would name the script's copy to it, which breaks `dirname $0`, and would miss a new interpreter.
        """
        entry = None if call.syscall.is_at else self._entry(call, 0)
        if not (entry and entry.is_redirected and (words := _interpreter_of(entry.real))):
            self.read(call)
            return
        if (interpreter := self.find(call, os.fsdecode(words[0]), follows_link=True).real) is None:
            raise error(errno.ENOENT)
        pointers = [*(call.push(word + b"\0") for word in words), call.arguments[0], *call.pointers(1)[1:], 0]
        call.replace(1, struct.pack(f"{len(pointers)}P", *pointers))
        call.replace_path(0, interpreter)

    def _create(self, call: Call) -> None:
        position = call.syscall.paths[0]
        call.replace_path(position, self._overlay.create(self._entry(call, position)))

    def _set_attribute(self, call: Call) -> int | None:
        """Set a mode, an owner or times. A folder, a large file or an open file from before the run keeps its own."""
        if not call.syscall.paths or (call.syscall.is_at and not call.path(call.syscall.paths[0])):
            real = os.readlink(call.link_to(0))
            return None if self._overlay.may_change(real) else 0
        entry = self._entry(call, position := call.syscall.paths[0])
        try:
            real = self._overlay.writable(entry, keeps_content=True, largest=_LARGEST_FOR_ATTRIBUTE)
        except OSError as failure:
            if failure.errno == errno.EFBIG:
                return 0
            raise
        if not self._overlay.may_change(real):
            return 0
        call.replace_path(position, real)
        return None

    def _link(self, call: Call) -> int | None:
        first, second = call.syscall.paths
        source = self._entry(call, first, follows_link=bool(call.flags & AT_SYMLINK_FOLLOW))
        target = self._entry(call, second)
        if source.real is None or not self._overlay.may_change(source.real):
            self._overlay.link(source, target)
            return 0
        call.replace_path(first, source.real)
        call.replace_path(second, self._overlay.create(target))
        return None

    def _remove(self, call: Call) -> int | None:
        entry = self._entry(call, position := call.syscall.paths[0])
        if self._overlay.is_unguarded(entry.real):
            call.replace_path(position, str(entry.real))
            return None
        is_folder = call.syscall.action is Action.REMOVE_FOLDER or bool(call.flags & AT_REMOVEDIR)
        self._overlay.remove(entry, is_folder=is_folder)
        return 0

    def _rename(self, call: Call) -> int | None:
        source, target = entries = [self._entry(call, position) for position in call.syscall.paths]
        if all(self._overlay.is_unguarded(entry.real) for entry in entries):
            for position, entry in zip(call.syscall.paths, entries, strict=True):
                call.replace_path(position, str(entry.real))
            return None
        if call.flags & ~_RENAME_NOREPLACE:
            raise error(errno.EINVAL)  # as on a file system that cannot exchange two files
        self._overlay.rename(source, target, may_replace=not call.flags)
        return 0

    def _get_folder(self, call: Call) -> int | None:
        real = os.readlink(call.link_to(None))
        if (path := self._overlay.path_of(real)) == real:
            return None
        if len(text := os.fsencode(path) + b"\0") > call.arguments[1]:
            raise error(errno.ERANGE)
        call.write(call.arguments[0], text)
        return len(text)

    def _list(self, call: Call) -> int | None:
        folder = os.readlink(link := call.link_to(0))
        if folder not in self._overlay.changes:
            return None
        key = call.process, call.integer(0)
        if self._listings.get(key, ("",))[0] != folder:
            if int(Path(link.replace("/fd/", "/fdinfo/")).read_text().split()[1]):
                return None  # the kernel began this listing, before the folder was changed
            listing = {".": folder, "..": folder} | self._overlay.listing(folder)
            self._listings[key] = folder, deque(_dirent(name, real) for name, real in listing.items())
        entries, batch = self._listings[key][1], bytearray()
        if not entries:
            del self._listings[key]
            return 0
        while entries and len(batch) + len(entries[0]) <= call.integer(2):
            batch += entries.popleft()
        call.write(call.arguments[1], bytes(batch))
        return len(batch) or -errno.EINVAL

    def _forget_closed_listings(self) -> None:
        """Drop unfinished listings, so that the next listing with the same file descriptor does not take one up."""
        for (process, descriptor), (folder, _) in list(self._listings.items()):
            if os.path.realpath(f"/proc/{process}/fd/{descriptor}") != folder:
                del self._listings[process, descriptor]


def _interpreter_of(real: str | None) -> list[bytes]:
    """Give the program that an executable script names after `#!`, and its one argument. Another file has none."""
    if real is None or not stat.S_ISREG(mode_of(real)) or not os.access(real, os.R_OK | os.X_OK):
        return []
    with Path(real).open("rb") as file:
        line = file.readline(_FIRST_LINE)
    return line[2:].strip().split(maxsplit=1) if line.startswith(b"#!") else []


def _dirent(name: str, real: str) -> bytes:
    """Lay out one entry of a folder, as `getdents64` gives it."""
    status, text = os.lstat(real), os.fsencode(name)
    size = (struct.calcsize("QqHB") + len(text) + 8) & ~7
    return (struct.pack("QqHB", status.st_ino, 0, size, stat.S_IFMT(status.st_mode) >> 12) + text).ljust(size, b"\0")
