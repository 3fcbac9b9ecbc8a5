"""Errors, in the shape that OpenAI's clients read."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from padwise.errors import first_line

END_OF_STREAM = b"data: [DONE]\n\n"

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers
        kind = _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, self.headers)

    def last_events(self) -> bytes:
        """Return the events that end a stream with this error, where it is too late for a status."""
        return event(json_bytes(self.body)) + END_OF_STREAM


def cause_of(error: BaseException) -> str:
    name, line = type(error).__name__, first_line(error)
    return name if line == name else f"{name}: {line}"


def unexpected(error: BaseException) -> ApiError:
    return ApiError(f"padwise failed on this request ({cause_of(error)}). The server's log has more.", status=500)


def json_bytes(value: Any) -> bytes:
    return json.dumps(value).encode()


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Respond with JSON. Bytes are taken to be JSON already."""
    return Response(body if isinstance(body, bytes) else json_bytes(body), status, headers, "application/json")
