"""Which connections the command may make.

The kernel cannot tell a download from an upload. So a connection to the outside is made only by Python, where the
recorder reads each request before it is sent, or by a program whose command line shows that it downloads.
"""

import errno
import os
import re
import socket
import struct
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import Any

import psutil

from padwise.audit.checks.training.dry_run.sandbox.call import Call
from padwise.audit.checks.training.dry_run.sandbox.files import Files
from padwise.audit.checks.training.dry_run.sandbox.overlay import Overlay, error, mode_of
from padwise.audit.checks.training.dry_run.sandbox.syscalls import Action
from padwise.errors import PadwiseError

Address = IPv4Address | IPv6Address

_DNS = 53
_LONGEST_ADDRESS = 128  # bytes
# Services that look up hosts and users, the system's log, and the GPU driver's daemons.
_SYSTEM_SOCKETS = re.compile(r"nscd|/sss/|winbind|/systemd/(resolve|userdb|journal)|/dev/log|nvidia")
_UPLOAD_OPTIONS = {
    "curl": re.compile(r"-[a-zA-Z]*[dFTXK]|--(data|form|json|upload-file|request|config)"),
    "wget": re.compile(r"-[a-zA-Z]*e$|--(post|body|method|execute|config)"),
}
_DOWNLOAD_COMMANDS = {"git": {"clone", "fetch", "pull", "ls-remote"}, "uv": {"run", "sync", "pip", "venv"}}


class Network:
    def __init__(
        self, overlay: Overlay, files: Files, processes: Collection[int], inspected: Path, hosts: Collection[str]
    ) -> None:
        """In the folder `inspected`, the recorder names each socket whose requests it reads. `hosts` may be sent to."""
        self._overlay, self._files, self._processes, self._inspected = overlay, files, processes, inspected
        self._allowed = {address for host in hosts for address in _addresses_of(host)}
        self.refused: dict[str, None] = {}
        self.handlers: dict[Action, Callable[[Call], int | None]] = {
            Action.BIND: self._bind,
            Action.CONNECT: lambda call: self._reach(call, call.arguments[1], call.integer(2), position=1),
            Action.SEND_TO: lambda call: self._reach(call, call.arguments[4], call.integer(5), position=4),
            Action.SEND_MESSAGE: lambda call: self._reach(call, *struct.unpack("PI", call.read(call.arguments[1], 12))),
        }

    def _bind(self, call: Call) -> None:
        if path := _socket_path(_read_address(call, call.arguments[1], call.integer(2))):
            _replace_path(call, 1, self._overlay.create(self._files.find(call, path, follows_link=False)))

    def _reach(self, call: Call, pointer: int, size: int, position: int | None = None) -> None:
        """Connect or send to an address, if allowed. `position` is the argument that points to it, if one does."""
        address = _read_address(call, pointer, size)
        if path := _socket_path(address):
            entry = self._files.find(call, path, follows_link=True)
            if entry.real is None or not mode_of(entry.real):
                raise error(errno.ENOENT)
            if not self._overlay.may_change(entry.real) and not _SYSTEM_SOCKETS.search(entry.real):
                self._refuse(call, path)
            if entry.is_redirected and position is not None:
                _replace_path(call, position, entry.real)
        elif peer := _peer(address):
            self._reach_host(call, *peer)

    def _reach_host(self, call: Call, host: Address, port: int) -> None:
        link = Path(call.link_to(0))
        mark = self._inspected / str(link.stat().st_ino)
        is_local = _is_local(host)
        if port == _DNS or host in self._allowed or (is_local and port in self._own_ports()):
            mark.unlink(missing_ok=True)
        elif not mark.exists() and not _downloads(call.process):
            # To sort a host's addresses, the C library connects a UDP socket to each. And a rank tries a port again and
            # again, until another has opened it. Neither is worth a line in the report.
            is_udp = os.getxattr(link, "system.sockprotoname").startswith(b"UDP")
            if is_udp or (is_local and port not in _ports(psutil.net_connections("tcp"))):
                raise error(errno.ECONNREFUSED)
            self._refuse(call, f"{host} port {port}")

    def _own_ports(self) -> set[int]:
        ports: set[int] = set()
        for number in self._processes:
            with suppress(psutil.Error):
                ports |= _ports(psutil.Process(number).net_connections("inet"))
        return ports

    def _refuse(self, call: Call, peer: str) -> None:
        self.refused[f"{Path(f'/proc/{call.process}/comm').read_text().strip()} to {peer}"] = None
        raise error(errno.ECONNREFUSED)


def _ports(connections: Collection[Any]) -> set[int]:
    return {each.laddr.port for each in connections if each.laddr and not each.raddr}


def _addresses_of(host: str) -> Iterator[Address]:
    try:
        yield from (ip_address(each[4][0]) for each in socket.getaddrinfo(host, None))
    except (OSError, UnicodeError) as failure:
        raise PadwiseError(
            f"Cannot find the host {host!r}. --allow-host takes a name or an address alone."
        ) from failure


def _is_local(host: Address) -> bool:
    own = (each.address.partition("%")[0] for addresses in psutil.net_if_addrs().values() for each in addresses)
    return host.is_loopback or host.is_unspecified or str(host) in own


def _downloads(process: int) -> bool:
    """Say whether a process is a known program that was told to download, or one of git's helpers under such."""
    with suppress(psutil.Error, ValueError):
        current: psutil.Process | None = psutil.Process(process)
        while current:
            program, *arguments = current.cmdline()
            name = Path(program).name
            if name in _UPLOAD_OPTIONS:
                return not any(map(_UPLOAD_OPTIONS[name].match, arguments))
            if not _DOWNLOAD_COMMANDS.get(name, set()).isdisjoint(arguments[:3]):
                return True
            current = current.parent() if name.startswith("git") else None
    return False


def _read_address(call: Call, pointer: int, size: int) -> bytes:
    return call.read(pointer, min(size, _LONGEST_ADDRESS)) if pointer and size > 2 else b""


def _socket_path(address: bytes) -> str:
    """Give the file that a Unix socket's address names. Any other address names none."""
    is_unix = address[:2] == struct.pack("H", socket.AF_UNIX)
    return os.fsdecode(address[2:].partition(b"\0")[0]) if is_unix else ""


def _replace_path(call: Call, position: int, path: str) -> None:
    address = struct.pack("H", socket.AF_UNIX) + os.fsencode(path) + b"\0"
    call.replace(position, address)
    call.replace(position + 1, len(address))


def _peer(address: bytes) -> tuple[Address, int] | None:
    port = int.from_bytes(address[2:4], "big")
    if address[:2] == struct.pack("H", socket.AF_INET) and len(address) >= 8:
        return IPv4Address(address[4:8]), port
    if address[:2] == struct.pack("H", socket.AF_INET6) and len(address) >= 24:
        host = IPv6Address(address[8:24])
        return host.ipv4_mapped or host, port
    return None
