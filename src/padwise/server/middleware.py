"""What stands before every route: the key, the limits, and a watch for the client's leaving."""

import asyncio
import hmac
import math
import time
from contextlib import ExitStack
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from padwise.server.api_error import ApiError
from padwise.server.metrics import Metrics

_PATIENCE = 30  # seconds for a client to send its body, or to read on


@dataclass(frozen=True)
class Limits:
    api_key: str | None
    max_body_bytes: int
    max_requests: int


class LimitsMiddleware:
    """A POST route finds `arrived` in its request's state, and `cleanup`, which runs however the request ends."""

    def __init__(self, app: ASGIApp, limits: Limits, metrics: Metrics) -> None:
        self._app, self._limits, self._metrics, self._inside = app, limits, metrics, 0
        metrics.requests.set_function(lambda: self._inside)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["path"], scope["method"]) == ("/health", "GET"):
            return await self._app(scope, receive, send)

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start" and scope["method"] == "POST":
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        try:
            self._require_key(Headers(scope=scope))
            await (self._admit if scope["method"] == "POST" else self._app)(scope, receive, counted)
        except ApiError as error:
            await error.response()(scope, receive, counted)

    def _require_key(self, headers: Headers) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        key = self._limits.api_key
        if key and not (scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), key.encode())):
            message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
            raise ApiError(message, status=401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._inside >= self._limits.max_requests:
            message = f"The server holds {self._inside} requests, which is its limit. Try again shortly."
            raise ApiError(message, status=429, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        self._inside += 1
        try:
            with ExitStack() as cleanup:
                scope["state"] = {"arrived": time.monotonic(), "cleanup": cleanup}
                try:
                    body = await asyncio.wait_for(self._read_body(receive), _PATIENCE)
                except asyncio.TimeoutError as error:
                    raise ApiError(f"The body took over {_PATIENCE} seconds. Send it again.", status=408) from error
                if body is not None:
                    await self._run_while_connected(scope, body, receive, send)
        finally:
            self._inside -= 1

    async def _read_body(self, receive: Receive) -> bytes | None:
        """None if the client has left."""
        body, most = bytearray(), self._limits.max_body_bytes
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > most:
                raise ApiError(f"The body is over the limit of {most:,} bytes. Send less at a time.", status=413)
            if not message.get("more_body"):
                return bytes(body)
        return None

    async def _run_while_connected(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        sending_since = math.inf

        async def timed(message: Message) -> None:
            nonlocal sending_since
            sending_since = time.monotonic()
            await send(message)
            sending_since = math.inf

        work, leaving = asyncio.ensure_future(self._app(scope, replay.get, timed)), asyncio.ensure_future(receive())
        try:
            while not (work.done() or leaving.done() or time.monotonic() - sending_since > _PATIENCE):
                await asyncio.wait([work, leaving], timeout=_PATIENCE / 4, return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            leaving.cancel()
