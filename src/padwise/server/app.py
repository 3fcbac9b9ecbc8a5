"""Put the routes behind the gate, and serve them until a signal comes."""

import asyncio
import gc
import signal
import socket
import sys
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import Response

from padwise.errors import PadwiseError
from padwise.server.api_error import ApiError, unexpected
from padwise.server.middleware import Limits, LimitsMiddleware
from padwise.server.routes import body, completions, info, pooling
from padwise.server.service import Service
from padwise.version import __version__

_ERRORS: dict[int | str, dict[str, Any]] = {"4XX": {"description": "A refusal, in OpenAI's shape"}}
_FAREWELL = 2  # seconds to tell the requests that were given up


def build_app(service: Service, limits: Limits) -> LimitsMiddleware:
    # FastAPI's documentation pages load scripts from another host.
    app = FastAPI(title="padwise", version=__version__, docs_url=None, redoc_url=None, responses=_ERRORS)
    app.state.service = service
    for routes in (completions, pooling, info):
        app.include_router(routes.router)
    app.openapi()["components"] = body.schemas()  # which FastAPI keeps
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    return LimitsMiddleware(app, limits, service.metrics)


async def _refuse(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.response()
        case HTTPException():
            asked = f"{request.method} {request.scope['path']:.80}"
            message = f"{asked}: {error.detail}. /openapi.json lists the routes, and what they take."
            return ApiError(message, status=error.status_code, headers=error.headers).response()
    return unexpected(error).response()


def listen(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)  # asyncio turns Nagle's delay off only if it sees the protocol
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "that is no host name")
        raise PadwiseError(
            f"Cannot listen on {host}, port {port} ({cause}). Choose another --host or --port."
        ) from error
    return listener


def serve(app: LimitsMiddleware, listener: socket.socket, drain_seconds: int) -> None:
    """Serve until SIGTERM or Ctrl-C, then take no more requests and finish those that have begun."""
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again when it is done
        signal.signal(number, lambda *_: None)
    sys.setswitchinterval(0.0005)  # the model's thread needs the interpreter after each kernel, and must not wait long
    gc.freeze()  # searching all that was imported for garbage would stall every stream
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=drain_seconds + _FAREWELL,
    )
    _DrainingServer(config, app, drain_seconds).run([listener])


class _DrainingServer(uvicorn.Server):
    """Tells the clients that are left why it stops. uvicorn would only cancel their requests."""

    def __init__(self, config: uvicorn.Config, app: LimitsMiddleware, drain_seconds: int) -> None:
        super().__init__(config)
        self._app, self._drain_seconds = app, drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        late = f"The server is shutting down, and this request did not end in its {self._drain_seconds} s to drain."
        asyncio.get_running_loop().call_later(self._drain_seconds, self._app.give_up, late)
        await super().shutdown(sockets)
        self._app.give_up("The server was told to stop at once.")  # by a second Ctrl-C, if any request is left
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_FAREWELL)
