"""What stands before every route: the key, the limits, and a watch for the client's leaving."""

import asyncio
import hmac
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from padwise.server.api_error import ApiError
from padwise.server.metrics import Metrics
from padwise.server.wire.sizes import LARGE

_PATIENCE = 30  # seconds for a client to send its body, or to read on
_LARGE_BYTES_A_SECOND = 32 * 2**20  # for all together. Reading them at full speed would take a core from the model
_EVENTS = "text/event-stream"


@dataclass(frozen=True)
class Limits:
    api_key: str | None
    max_body_bytes: int
    max_requests: int


class LimitsMiddleware:
    """Admits requests. A POST's state has its `body`, when it `arrived`, and `cleanup`, which always runs."""

    def __init__(self, app: ASGIApp, limits: Limits, metrics: Metrics) -> None:
        self._app, self._limits, self._metrics = app, limits, metrics
        self._large = 0  # of the requests inside, those with a large body
        self._large_read_until = 0.0
        self._last_words: ApiError | None = None
        self._alarms: set[asyncio.Event] = set()  # one for each request inside
        metrics.requests.set_function(lambda: len(self._alarms))

    def give_up(self, cause: str) -> None:
        """End every request, and tell its client why."""
        self._last_words = ApiError(f"{cause} Send it again later.", status=503, code="shutting_down")
        for alarm in self._alarms:
            alarm.set()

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
        if len(self._alarms) >= self._limits.max_requests:
            raise _too_many(f"{len(self._alarms)} requests")
        alarm, reply = asyncio.Event(), _ResponseState(send)
        self._alarms.add(alarm)
        try:
            with ExitStack() as cleanup:
                scope["state"] = {"arrived": time.monotonic(), "cleanup": cleanup}
                work = asyncio.ensure_future(self._read_and_run(scope, receive, reply))
                await _first_of(work, asyncio.ensure_future(alarm.wait()))
                if not work.cancelled():
                    work.result()
                elif self._last_words:
                    await reply.break_off(self._last_words)
        finally:
            self._alarms.remove(alarm)

    async def _read_and_run(self, scope: Scope, receive: Receive, reply: "_ResponseState") -> None:
        state = scope["state"]
        try:
            state["body"] = await asyncio.wait_for(self._read_body(receive, state["cleanup"]), _PATIENCE)
        except asyncio.TimeoutError as error:
            raise ApiError(f"The body took over {_PATIENCE} seconds. Send it again.", status=408) from error
        if state["body"] is None:
            return
        work = asyncio.ensure_future(self._app(scope, asyncio.Queue[Message]().get, reply.send))
        await _first_of(work, asyncio.ensure_future(receive()), asyncio.ensure_future(reply.stalled()))
        if not work.cancelled():
            work.result()

    async def _read_body(self, receive: Receive, cleanup: ExitStack) -> bytes | None:
        """Read the whole body, or return None if the client has left."""
        chunks, size, most = [], 0, self._limits.max_body_bytes
        while (message := await receive())["type"] == "http.request":
            chunks.append(message.get("body", b""))
            before, size = size, size + len(chunks[-1])
            if size > most:
                raise ApiError(f"The body is over the limit of {most:,} bytes. Send less at a time.", status=413)
            if before <= LARGE < size:
                cleanup.enter_context(self._place_for_large())
            if size > LARGE:
                await self._pace(len(chunks[-1]))
            if not message.get("more_body"):
                return b"".join(chunks)
        return None

    async def _pace(self, size: int) -> None:
        now = time.monotonic()
        self._large_read_until = max(self._large_read_until, now) + size / _LARGE_BYTES_A_SECOND
        await asyncio.sleep(self._large_read_until - now)

    @contextmanager
    def _place_for_large(self) -> Iterator[None]:
        """Hold a place for a large body. Those wait for each other and could fill the queue, so they get half."""
        if self._large >= max(self._limits.max_requests // 2, 1):
            raise _too_many(f"{self._large} bodies of over {LARGE:,} bytes")
        self._large += 1
        try:
            yield
        finally:
            self._large -= 1


class _ResponseState:
    """How far the answer to one request has come."""

    def __init__(self, send: Send) -> None:
        self._send, self._sending_since = send, math.inf
        self._has_begun = self._is_open_stream = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._has_begun = True
            self._is_open_stream = Headers(raw=message["headers"]).get("content-type", "").startswith(_EVENTS)
        elif not message.get("more_body"):
            self._is_open_stream = False
        self._sending_since = time.monotonic()
        await self._send(message)
        self._sending_since = math.inf

    async def stalled(self) -> None:
        """Return once the client has stopped reading."""
        while time.monotonic() - self._sending_since <= _PATIENCE:
            await asyncio.sleep(_PATIENCE / 4)

    async def break_off(self, error: ApiError) -> None:
        if not self._has_begun:
            raise error
        if self._is_open_stream and self._sending_since == math.inf:  # or else the client is not reading
            await self._send({"type": "http.response.body", "body": error.last_events()})


async def _first_of(*tasks: asyncio.Future[Any]) -> None:
    """Wait for the first task to end, then cancel the others and wait for them too."""
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def _too_many(held: str) -> ApiError:
    message = f"The server holds {held}, which is its limit. Try again shortly."
    return ApiError(message, status=429, code="rate_limit_exceeded", headers={"Retry-After": "1"})
