"""A system call that is stopped: read its arguments, give it others, or answer in the kernel's place."""

import ctypes
import errno
import os
import struct
import sys
from contextlib import suppress
from functools import cache, cached_property
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from padwise.audit.checks.training.dry_run.sandbox.syscalls import ARM64, SYSCALLS, Machine, Syscall

_GETREGSET, _SETREGSET = 0x4204, 0x4205
_NT_PRSTATUS, _NT_ARM_SYSTEM_CALL = 1, 0x404
_PATH_MAX, _POINTER = 4096, 8  # bytes
_RED_ZONE = 128  # bytes under the stack pointer, which a function may be using
_AT_FDCWD = -100


@cache
def _ptrace() -> Any:
    function = ctypes.CDLL(None, use_errno=True).ptrace
    function.argtypes, function.restype = (
        [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p],
        ctypes.c_long,
    )
    return function


def ptrace(request: int, thread: int, address: int = 0, data: Any = 0) -> None:
    if _ptrace()(request, thread, address, data) == -1:
        raise OSError(ctypes.get_errno(), f"ptrace: {os.strerror(ctypes.get_errno())}")


@cache
def _by_number(machine: Machine) -> dict[int | None, Syscall]:
    return {syscall.numbers[machine.column]: syscall for syscall in SYSCALLS.values()}


class Call:
    def __init__(self, thread: int, machine: Machine) -> None:
        self.thread, self._machine = thread, machine
        self._registers = (ctypes.c_long * machine.registers)()
        self._transfer(_GETREGSET, _NT_PRSTATUS, self._registers)
        self.syscall = _by_number(machine)[self._registers[machine.number]]
        self.arguments: list[int] = [self._registers[register] for register in machine.arguments]
        self._free = self._registers[machine.stack] - _RED_ZONE
        self._overwritten: list[tuple[int, bytes]] = []

    @property
    def flags(self) -> int:
        return 0 if self.syscall.flags is None else self.integer(self.syscall.flags)

    @cached_property
    def process(self) -> int:
        return int(Path(f"/proc/{self.thread}/status").read_bytes().partition(b"\nTgid:")[2].split()[0])

    def integer(self, position: int) -> int:
        """Read an argument that is a C `int`, whose register may hold anything in its upper half."""
        return ctypes.c_int(self.arguments[position]).value

    def path(self, position: int) -> str:
        address = self.arguments[position]
        return os.fsdecode(self.read(address, _PATH_MAX).partition(b"\0")[0]) if address else ""

    def link_to(self, position: int | None) -> str:
        """Name, under /proc, the file descriptor in an argument. None stands for the working directory."""
        descriptor = _AT_FDCWD if position is None else self.integer(position)
        return f"/proc/{self.thread}/{'cwd' if descriptor == _AT_FDCWD else f'fd/{descriptor}'}"

    def read(self, address: int, size: int) -> bytes:
        """Read up to `size` bytes of the process's memory."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)

    def write(self, address: int, data: bytes) -> None:
        memory = os.open(f"/proc/{self.thread}/mem", os.O_WRONLY)
        try:
            if os.pwrite(memory, data, address) != len(data):
                raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))
        finally:
            os.close(memory)

    def pointers(self, position: int) -> list[int]:
        """Read an argument that is a list of pointers, up to the null one that ends it."""
        addresses = count(start, _POINTER) if (start := self.arguments[position]) else ()
        return list(takewhile(bool, (int.from_bytes(self.read(each, _POINTER), sys.byteorder) for each in addresses)))

    def push(self, data: bytes) -> int:
        """Put bytes on the thread's stack until `restore`, and give their address."""
        self._free = (self._free - len(data)) & ~15
        self._overwritten.append((self._free, self.read(self._free, len(data))))
        self.write(self._free, data)
        return self._free

    def replace(self, position: int, value: int | bytes) -> None:
        """Give the call another argument: a number, or a pointer to bytes."""
        self._registers[self._machine.arguments[position]] = self.push(value) if isinstance(value, bytes) else value
        self._transfer(_SETREGSET, _NT_PRSTATUS, self._registers)

    def replace_path(self, position: int, path: str) -> None:
        self.replace(position, os.fsencode(path) + b"\0")

    @property
    def is_rewritten(self) -> bool:
        return bool(self._overwritten)

    def restore(self) -> None:
        """Put back what `replace` changed, once the call has run. A program counts on its registers being kept."""
        self._transfer(_GETREGSET, _NT_PRSTATUS, self._registers)
        self._undo()
        self._transfer(_SETREGSET, _NT_PRSTATUS, self._registers)

    def answer(self, result: int) -> None:
        """Skip the call, and have it return `result`."""
        self._undo()
        self._registers[self._machine.result] = result
        if self._machine is ARM64:
            self._transfer(_SETREGSET, _NT_ARM_SYSTEM_CALL, ctypes.c_int(-1))
        else:
            self._registers[self._machine.number] = -1
        self._transfer(_SETREGSET, _NT_PRSTATUS, self._registers)

    def _undo(self) -> None:
        while self._overwritten:
            with suppress(OSError):  # the process may have been killed
                self.write(*self._overwritten.pop())
        for register, value in zip(self._machine.arguments, self.arguments, strict=True):
            if register != self._machine.result:
                self._registers[register] = value

    def _transfer(self, request: int, kind: int, registers: Any) -> None:
        ptrace(request, self.thread, kind, struct.pack("PN", ctypes.addressof(registers), ctypes.sizeof(registers)))
