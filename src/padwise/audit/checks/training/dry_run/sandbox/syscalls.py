"""The Linux system calls that the sandbox stops, and the seccomp filter that stops them."""

import errno
import platform
import struct
import sys
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = 0x100, 0x200, 0x400, 0x1000


class Machine(NamedTuple):
    """A processor's conventions. Registers are counted as PTRACE_GETREGSET lists them."""

    column: int  # in `Syscall.numbers`
    audit_arch: int
    registers: int
    arguments: tuple[int, ...]
    result: int
    number: int
    stack: int


X86_64 = Machine(0, 0xC000003E, 27, (14, 13, 12, 7, 9, 8), 10, 15, 19)
ARM64 = Machine(1, 0xC00000B7, 34, (0, 1, 2, 3, 4, 5), 0, 8, 31)
MACHINE = {"x86_64": X86_64, "aarch64": ARM64}.get(platform.machine()) if sys.platform == "linux" else None


class Action(Enum):
    READ = auto()
    OPEN = auto()
    OVERWRITE = auto()
    CREATE = auto()
    CHANGE = auto()  # a file's length
    SET_ATTRIBUTE = auto()
    LINK = auto()
    REMOVE = auto()
    REMOVE_FOLDER = auto()
    RENAME = auto()
    LIST = auto()
    GET_FOLDER = auto()
    BIND = auto()
    CONNECT = auto()
    SEND_TO = auto()
    SEND_MESSAGE = auto()
    SIGNAL = auto()
    EXECUTE = auto()
    EXIT = auto()


class Syscall(NamedTuple):
    """A system call that the sandbox stops. Its arguments are given by their positions."""

    numbers: tuple[int | None, int | None]  # on x86-64 and on ARM64
    action: Action
    paths: tuple[int, ...] = ()
    is_at: bool = False  # the argument before each path is the folder that it starts from
    flags: int | None = None
    follows_link: bool = True


SYSCALLS = {
    "stat": Syscall((4, None), Action.READ, (0,)),
    "lstat": Syscall((6, None), Action.READ, (0,), follows_link=False),
    "newfstatat": Syscall((262, 79), Action.READ, (1,), is_at=True, flags=3),
    "statx": Syscall((332, 291), Action.READ, (1,), is_at=True, flags=2),
    "statfs": Syscall((137, 43), Action.READ, (0,)),
    "access": Syscall((21, None), Action.READ, (0,)),
    "faccessat": Syscall((269, 48), Action.READ, (1,), is_at=True),
    "faccessat2": Syscall((439, 439), Action.READ, (1,), is_at=True, flags=3),
    "readlink": Syscall((89, None), Action.READ, (0,), follows_link=False),
    "readlinkat": Syscall((267, 78), Action.READ, (1,), is_at=True, follows_link=False),
    "getxattr": Syscall((191, 8), Action.READ, (0,)),
    "lgetxattr": Syscall((192, 9), Action.READ, (0,), follows_link=False),
    "listxattr": Syscall((194, 11), Action.READ, (0,)),
    "llistxattr": Syscall((195, 12), Action.READ, (0,), follows_link=False),
    "inotify_add_watch": Syscall((254, 27), Action.READ, (1,)),
    "chdir": Syscall((80, 49), Action.READ, (0,)),
    "open": Syscall((2, None), Action.OPEN, (0,), flags=1),
    "openat": Syscall((257, 56), Action.OPEN, (1,), is_at=True, flags=2),
    "creat": Syscall((85, None), Action.OVERWRITE, (0,)),
    "mkdir": Syscall((83, None), Action.CREATE, (0,), follows_link=False),
    "mkdirat": Syscall((258, 34), Action.CREATE, (1,), is_at=True, follows_link=False),
    "mknod": Syscall((133, None), Action.CREATE, (0,), follows_link=False),
    "mknodat": Syscall((259, 33), Action.CREATE, (1,), is_at=True, follows_link=False),
    "symlink": Syscall((88, None), Action.CREATE, (1,), follows_link=False),
    "symlinkat": Syscall((266, 36), Action.CREATE, (2,), is_at=True, follows_link=False),
    "truncate": Syscall((76, 45), Action.CHANGE, (0,)),
    "chmod": Syscall((90, None), Action.SET_ATTRIBUTE, (0,)),
    "fchmod": Syscall((91, 52), Action.SET_ATTRIBUTE),
    "fchmodat": Syscall((268, 53), Action.SET_ATTRIBUTE, (1,), is_at=True),
    "chown": Syscall((92, None), Action.SET_ATTRIBUTE, (0,)),
    "fchown": Syscall((93, 55), Action.SET_ATTRIBUTE),
    "lchown": Syscall((94, None), Action.SET_ATTRIBUTE, (0,), follows_link=False),
    "fchownat": Syscall((260, 54), Action.SET_ATTRIBUTE, (1,), is_at=True, flags=4),
    "utime": Syscall((132, None), Action.SET_ATTRIBUTE, (0,)),
    "utimes": Syscall((235, None), Action.SET_ATTRIBUTE, (0,)),
    "futimesat": Syscall((261, None), Action.SET_ATTRIBUTE, (1,), is_at=True),
    "utimensat": Syscall((280, 88), Action.SET_ATTRIBUTE, (1,), is_at=True, flags=3),
    "setxattr": Syscall((188, 5), Action.SET_ATTRIBUTE, (0,)),
    "lsetxattr": Syscall((189, 6), Action.SET_ATTRIBUTE, (0,), follows_link=False),
    "fsetxattr": Syscall((190, 7), Action.SET_ATTRIBUTE),
    "removexattr": Syscall((197, 14), Action.SET_ATTRIBUTE, (0,)),
    "lremovexattr": Syscall((198, 15), Action.SET_ATTRIBUTE, (0,), follows_link=False),
    "fremovexattr": Syscall((199, 16), Action.SET_ATTRIBUTE),
    "link": Syscall((86, None), Action.LINK, (0, 1), follows_link=False),
    "linkat": Syscall((265, 37), Action.LINK, (1, 3), is_at=True, flags=4, follows_link=False),
    "unlink": Syscall((87, None), Action.REMOVE, (0,), follows_link=False),
    "unlinkat": Syscall((263, 35), Action.REMOVE, (1,), is_at=True, flags=2, follows_link=False),
    "rmdir": Syscall((84, None), Action.REMOVE_FOLDER, (0,), follows_link=False),
    "rename": Syscall((82, None), Action.RENAME, (0, 1), follows_link=False),
    "renameat": Syscall((264, 38), Action.RENAME, (1, 3), is_at=True, follows_link=False),
    "renameat2": Syscall((316, 276), Action.RENAME, (1, 3), is_at=True, flags=4, follows_link=False),
    "getdents64": Syscall((217, 61), Action.LIST),
    "getcwd": Syscall((79, 17), Action.GET_FOLDER),
    "bind": Syscall((49, 200), Action.BIND),
    "connect": Syscall((42, 203), Action.CONNECT),
    "sendto": Syscall((44, 206), Action.SEND_TO),
    "sendmsg": Syscall((46, 211), Action.SEND_MESSAGE),
    "sendmmsg": Syscall((307, 269), Action.SEND_MESSAGE),
    "kill": Syscall((62, 129), Action.SIGNAL),
    "execve": Syscall((59, 221), Action.EXECUTE, (0,)),
    "execveat": Syscall((322, 281), Action.EXECUTE, (1,), is_at=True, flags=4),
    "exit_group": Syscall((231, 94), Action.EXIT),
}

# These would go around the tracer. They fail as on an old kernel, and so does each call that is newer than this table.
_MISSING = {
    "pivot_root": (155, 41),
    "chroot": (161, 51),
    "mount": (165, 40),
    "umount2": (166, 39),
    "open_by_handle_at": (304, 265),
    "setns": (308, 268),
    "pidfd_send_signal": (424, 424),
    "io_uring_setup": (425, 425),
    "open_tree": (428, 428),
    "move_mount": (429, 429),
    "fsopen": (430, 430),
    "openat2": (437, 437),
}
_FIRST_UNKNOWN = 452

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _TRACE, _FAIL = 0x7FFF0000, 0x7FF00000, 0x00050000 | errno.ENOSYS
_NUMBER, _ARCH, _ARGUMENTS = 0, 4, 16  # offsets in struct seccomp_data

Instruction = tuple[int, int, int, int]  # the operation, how many to skip if true and if false, and the operand


def seccomp_filter(machine: Machine) -> bytes:
    """Build the filter, as a program in classic BPF."""
    return b"".join(struct.pack("HBBI", *instruction) for instruction in _program(machine))


def _program(machine: Machine) -> Iterator[Instruction]:
    yield from [(_LOAD, 0, 0, _ARCH), (_IF_EQUAL, 1, 0, machine.audit_arch), (_RETURN, 0, 0, _FAIL)]
    yield from [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _FIRST_UNKNOWN), (_RETURN, 0, 0, _FAIL)]
    for numbers in _MISSING.values():
        yield from [(_IF_EQUAL, 0, 1, numbers[machine.column]), (_RETURN, 0, 0, _FAIL)]
    for syscall in SYSCALLS.values():
        if (number := syscall.numbers[machine.column]) is not None:
            verdict = _verdict(syscall)
            yield from [(_IF_EQUAL, 0, len(verdict), number), *verdict]
    yield _RETURN, 0, 0, _ALLOW


def _verdict(syscall: Syscall) -> list[Instruction]:
    """Return the filter's code for one call. `fstat`, and `send` on a connection, name nothing and so pass."""
    trace, allow = (_RETURN, 0, 0, _TRACE), (_RETURN, 0, 0, _ALLOW)
    if syscall.action is Action.READ and syscall.flags is not None:
        return [(_LOAD, 0, 0, _ARGUMENTS + 8 * syscall.flags), (_IF_ANY_BIT, 0, 1, AT_EMPTY_PATH), allow, trace]
    if syscall.action is Action.SEND_TO:
        return [(_LOAD, 0, 0, _ARGUMENTS + 8 * 5), (_IF_EQUAL, 0, 1, 0), allow, trace]
    return [trace]
