"""The routes that do not run the model."""

from fastapi import APIRouter, Request
from prometheus_client import generate_latest
from starlette.responses import Response

from padwise.records.record import Text
from padwise.server.api_error import ApiError, json_response
from padwise.server.protocol import Body, DetokenizeBody, TokenizeBody
from padwise.server.routes.inputs import as_chat
from padwise.server.service import Service, service_for

router = APIRouter()


@router.get("/health")
async def health() -> Response:
    return json_response({"status": "ok"})


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    return Response(
        generate_latest(service_for(request).metrics.registry), media_type="text/plain; version=0.0.4; charset=utf-8"
    )


@router.get("/v1/models")
async def models(request: Request) -> Response:
    return json_response({"object": "list", "data": [_described(service_for(request))]})


@router.get("/v1/models/{name:path}")
async def model(name: str, request: Request) -> Response:
    return json_response(_described(service_for(request, Body(model=name))))


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, request: Request) -> Response:
    service = service_for(request, body)
    if (body.prompt is None) == (body.messages is None):
        raise ApiError("Give either prompt or messages.", param="prompt")
    chat = body.messages and as_chat(service, body.messages, None, add_generation_prompt=body.add_generation_prompt)
    param = "messages" if chat else "prompt"
    (example,) = await service.request_encoder.encode([chat or Text(body.prompt or "")], param, None)
    encoder, ids = service.request_encoder.encoder, example.input_ids
    names = list(map(encoder.pipeline.backend.id_to_token, ids))
    return json_response({"count": len(ids), "max_model_len": service.max_length, "tokens": ids, "token_strs": names})


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, request: Request) -> Response:
    backend = service_for(request, body).request_encoder.encoder.pipeline.backend
    for token_id in (each for each in set(body.tokens) if backend.id_to_token(each) is None):
        raise ApiError(f"No token has the id {token_id}. Send ids of this model's vocabulary.", param="tokens")
    return json_response({"prompt": backend.decode(body.tokens, skip_special_tokens=False)})


def _described(service: Service) -> dict[str, object]:
    return {"id": service.name, "object": "model", "created": service.started, "owned_by": "padwise"}
