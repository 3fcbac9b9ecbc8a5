"""Errors, in the shape that OpenAI's clients read."""

import json
import re
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

_TYPE_NAME = re.compile(r"str|int|constrained-\w+|.*\[.*\]")
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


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


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


def invalid_body(problems: list[dict[str, Any]]) -> ApiError:
    """From pydantic's problems. Of a value that fits no type of a union, the deepest says most."""
    first = problems[0]["loc"][:2]
    problem = max((each for each in problems if each["loc"][:2] == first), key=lambda each: len(each["loc"]))
    # Its paths also name the union's types, such as list[str].
    steps = [step for step in problem["loc"][1:] if not _TYPE_NAME.fullmatch(str(step))]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")
    if problem["type"] == "json_invalid" or not param:
        return ApiError("The body is no JSON object. Send one, with Content-Type: application/json.")
    if problem["type"] == "extra_forbidden":
        return ApiError(f"padwise cannot honour {param:.80}. Leave it out.", param=param, code="unsupported_parameter")
    return ApiError(f"{param:.80}: {problem['msg']}.", param=param, code="invalid_value")
