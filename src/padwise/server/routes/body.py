"""A route takes its body as bytes, and reads it in a lane. Left to FastAPI, it would be read on the event loop."""

from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import Request
from pydantic.json_schema import models_json_schema

from padwise.server.api_error import ApiError
from padwise.server.protocol import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    EmbeddingBody,
    RerankBody,
    TokenizeBody,
)
from padwise.server.service import service_of
from padwise.server.wire.served_model import ServedModel

Result = TypeVar("Result")

_REFERENCE = "#/components/schemas/{model}"
_BODIES = (ChatBody, CompletionBody, EmbeddingBody, RerankBody, TokenizeBody, DetokenizeBody)


def takes(kind: type[Body]) -> dict[str, Any]:
    """Describe a route's body for its entry in /openapi.json."""
    schema = {"$ref": _REFERENCE.format(model=kind.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def schemas() -> dict[str, Any]:
    """Return the schemas of the request bodies that `takes` refers to."""
    found: dict[str, Any] = models_json_schema([(kind, "validation") for kind in _BODIES], ref_template=_REFERENCE)[1]
    return {"schemas": found["$defs"]}


def body_of(request: Request) -> bytes:
    # A web page can make a browser post other types to a server on loopback, without that server's consent.
    given = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if not (given == "application/json" or (given.startswith("application/") and given.endswith("+json"))):
        raise ApiError(f"The body's Content-Type is {given or 'missing':.80}. Send JSON, as application/json.")
    raw: bytes = request.state.body
    return raw


async def read(request: Request, function: Callable[[ServedModel, bytes], Result]) -> Result:
    raw = body_of(request)
    return await service_of(request).lanes.run(len(raw), function, raw)
