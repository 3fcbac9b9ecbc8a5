"""Read what Python is about to send on a socket, and let only downloads through.

Every HTTP client in Python ends in the few methods that are replaced here. The sandbox refuses a connection to the
outside unless its socket is marked as one of these, so code that goes around them reaches nothing.
"""

from __future__ import annotations

import errno
import os
import re
import socket
import sys
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from .notes import INSPECTED, note_held_back

_HEAD = 8192  # bytes
_REQUEST = re.compile(rb"([A-Z]+) ([^ ?]+)\S* HTTP/")
_HOST = re.compile(rb"\r\nhost: *(\[[^]]*\]|[^:\r]*)", re.IGNORECASE)
_UPGRADE = re.compile(rb"\r\nupgrade:", re.IGNORECASE)
_TLS_RECORD = re.compile(rb"[\x14-\x17]\x03")  # as asyncio sends them, once `SSLObject.write` has read the request
_READING_METHODS = (b"GET", b"HEAD", b"OPTIONS", b"CONNECT")
_HUB_QUERY = re.compile(rb"/api/(models|datasets|spaces)/.+/paths-info/")  # a POST that only lists files
_ANSWER = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 2\r\nConnection: close\r\n\r\n{}"


class Connections:
    def __init__(self, folder: Path, allowed_hosts: Collection[str]) -> None:
        self._folder, self._allowed = folder, {host.lower() for host in allowed_hosts}
        self._may_go_on: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()  # with the body of a request

    def mark(self, connection: Any) -> None:
        """Tell the sandbox that this socket is read here. It takes the mark away if the peer is free to be sent to."""
        is_remote = isinstance(connection, socket.socket) and connection.family in (socket.AF_INET, socket.AF_INET6)
        if is_remote and not _is_in_compiled_loop():
            self._mark_of(connection).touch()

    def inspect(self, kind: Any, *methods: str) -> None:
        for name in methods:
            setattr(kind, name, self._inspecting(getattr(kind, name)))

    def _inspecting(self, send: Callable[..., Any]) -> Callable[..., Any]:
        def inspect_and_send(connection: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
            if send.__name__ == "sendmsg":
                data = [b"".join(data)]
            if not isinstance(connection, socket.socket) or self._mark_of(connection).exists():
                first = data[0] if isinstance(data, list) else b"a file" if send.__name__ == "sendfile" else data
                self._judge(connection, bytes(first[:_HEAD]))
            return send(connection, data, *args, **kwargs)

        return inspect_and_send

    def _mark_of(self, connection: socket.socket) -> Path:
        return self._folder / INSPECTED / str(os.fstat(connection.fileno()).st_ino)

    def _judge(self, connection: Any, head: bytes) -> None:
        if request := _REQUEST.match(head):
            method, path = request.groups()
            host = (found[1] if (found := _HOST.search(head)) else b"").decode("latin-1").lower().strip("[]")
            reads = (method in _READING_METHODS and not _UPGRADE.search(head)) or _HUB_QUERY.search(path)
            self._may_go_on[connection] = bool(reads) or host in self._allowed
            target = f"{method.decode()} to {host}"  # a path may be a secret, as a webhook's is
        else:
            self._may_go_on.setdefault(connection, not head or bool(_TLS_RECORD.match(head)))
            target = f"data to {_peer(connection)}"
        if self._may_go_on[connection]:
            return
        note_held_back(self._folder, "sending", target)
        if not request or not isinstance(connection, socket.socket) or connection.gettimeout() == 0:
            raise PermissionError(errno.EACCES, f"This is a dry run, so padwise held back {target}")
        _answer_in_place_of_peer(connection)


def _is_in_compiled_loop() -> bool:
    """Say whether an event loop such as uvloop is running, which writes to a socket without calling its methods."""
    asyncio = sys.modules.get("asyncio")
    loop = asyncio and asyncio._get_running_loop()
    return bool(asyncio and loop and not isinstance(loop, asyncio.BaseEventLoop))


def _peer(connection: Any) -> str:
    if isinstance(connection, socket.socket):
        return "{} port {}".format(*connection.getpeername())
    return str(connection.server_hostname)


def _answer_in_place_of_peer(connection: socket.socket) -> None:
    """Swap the connection for one that takes the request and says OK, so that the script goes on to its training."""
    near, far = socket.socketpair()
    with near:
        near.settimeout(connection.gettimeout())
        os.dup2(near.fileno(), connection.fileno(), inheritable=False)
    if hasattr(connection, "_sslobj"):
        connection._sslobj = None  # an SSLSocket without one sends and receives in the clear
    far.sendall(_ANSWER)

    def discard() -> None:
        with far, suppress(OSError):
            while far.recv(65536):
                pass

    threading.Thread(target=discard, daemon=True).start()
