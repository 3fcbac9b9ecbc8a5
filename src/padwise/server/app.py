"""Put the routes behind the gate, and serve them until a signal comes."""

import gc
import signal
import socket
import sys
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp

from padwise.errors import PadwiseError
from padwise.server.api_error import ApiError, invalid_body
from padwise.server.middleware import Limits, LimitsMiddleware
from padwise.server.routes import completions, info, pooling
from padwise.server.service import Service
from padwise.version import __version__

_ERRORS: dict[int | str, dict[str, Any]] = {"4XX": {"description": "A refusal, in OpenAI's shape"}}


def build_app(service: Service, limits: Limits) -> ASGIApp:
    # FastAPI's documentation pages load scripts from another host.
    app = FastAPI(title="padwise", version=__version__, docs_url=None, redoc_url=None, responses=_ERRORS)
    app.state.service = service
    for routes in (completions, pooling, info):
        app.include_router(routes.router)
    for kind in (ApiError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    return LimitsMiddleware(app, limits, service.metrics)


async def _refuse(_: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.response()
        case RequestValidationError():
            return invalid_body(list(error.errors())).response()
        case HTTPException():
            message = f"{error.detail}. /openapi.json lists the routes, and what they take."
            return ApiError(message, status=error.status_code, headers=error.headers).response()
    return ApiError("padwise failed on this request. The server's log has the cause.", status=500).response()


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


def serve(app: ASGIApp, listener: socket.socket, drain_seconds: int) -> None:
    """On SIGTERM or Ctrl-C it takes no more requests, finishes those that it has, and returns."""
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
        timeout_graceful_shutdown=drain_seconds,
    )
    uvicorn.Server(config).run([listener])
