"""The routes that do not run the model."""

from fastapi import APIRouter, Request
from prometheus_client import generate_latest
from starlette.responses import Response

from padwise.server.api_error import json_response
from padwise.server.protocol import DetokenizeBody, TokenizeBody
from padwise.server.routes.body import read, takes
from padwise.server.service import Service, service_of
from padwise.server.wire import tokens

router = APIRouter()


@router.get("/health")
async def health() -> Response:
    return json_response({"status": "ok"})


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    return Response(
        generate_latest(service_of(request).metrics.registry), media_type="text/plain; version=0.0.4; charset=utf-8"
    )


@router.get("/v1/models")
async def models(request: Request) -> Response:
    return json_response({"object": "list", "data": [_described(service_of(request))]})


@router.get("/v1/models/{name:path}")
async def model(name: str, request: Request) -> Response:
    service = service_of(request)
    service.model.require(name)
    return json_response(_described(service))


@router.post("/tokenize", openapi_extra=takes(TokenizeBody))
async def tokenize(request: Request) -> Response:
    return json_response(await read(request, tokens.tokenize))


@router.post("/detokenize", openapi_extra=takes(DetokenizeBody))
async def detokenize(request: Request) -> Response:
    return json_response(await read(request, tokens.detokenize))


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    return json_response(service_of(request).tokenizer_info)


def _described(service: Service) -> dict[str, object]:
    return {"id": service.model.name, "object": "model", "created": service.started, "owned_by": "padwise"}
