"""Put the seccomp filter in place, prove that it holds, and become the command.

This runs as a script, with no package around it. Its first argument is a socket, on which it waits for the tracer to
attach, and says why it could not go on.
"""

import ctypes
import os
import signal
import struct
import sys
from pathlib import Path

NO_SANDBOX, NO_COMMAND = "sandbox", "command"
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_MODE_FILTER = 22, 38, 2


def _install(program: bytes) -> None:
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    instructions = ctypes.create_string_buffer(program)
    header = ctypes.create_string_buffer(struct.pack("HP", len(program) // 8, ctypes.addressof(instructions)))
    zero = ctypes.c_ulong(0)
    if prctl(_PR_SET_NO_NEW_PRIVS, ctypes.c_ulong(1), zero, zero, zero) or prctl(
        _PR_SET_SECCOMP, ctypes.c_ulong(_SECCOMP_MODE_FILTER), header, zero, zero
    ):
        raise OSError(ctypes.get_errno(), f"seccomp: {os.strerror(ctypes.get_errno())}")


def _prove(canary: Path) -> None:
    """Overwrite, move and delete a file. A descriptor that was opened first shows what became of the real one."""
    with canary.open("rb") as real:
        canary.write_bytes(b"changed")
        moved = canary.rename(canary.with_suffix(".moved"))
        is_seen = moved.read_bytes() == b"changed" and not canary.exists()
        moved.unlink()
        if not is_seen or real.read() or not os.fstat(real.fileno()).st_nlink:
            raise OSError(0, "a trial write was not held back")


def main(tracer: int, program: str, canary: str, *command: str) -> None:
    os.set_inheritable(tracer, False)
    if not os.read(tracer, 1):
        return
    stage = NO_SANDBOX
    try:
        _install(bytes.fromhex(program))
        _prove(Path(canary))
        stage = NO_COMMAND
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
            signal.signal(number, signal.SIG_DFL)
        os.execvp(command[0], command)
    except OSError as error:
        os.write(tracer, f"{stage} {error.strerror}".encode())


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
