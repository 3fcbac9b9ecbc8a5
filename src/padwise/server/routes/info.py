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
    ids = await (_chat_ids if body.messages else _prompt_ids)(service, body)
    names = list(map(service.request_encoder.encoder.pipeline.backend.id_to_token, ids))
    return json_response({"count": len(ids), "max_model_len": service.max_length, "tokens": ids, "token_strs": names})


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, request: Request) -> Response:
    backend = service_for(request, body).request_encoder.encoder.pipeline.backend
    for token_id in (each for each in set(body.tokens) if backend.id_to_token(each) is None):
        raise ApiError(f"No token has the id {token_id}. Send ids of this model's vocabulary.", param="tokens")
    return json_response({"prompt": backend.decode(body.tokens, skip_special_tokens=False)})


async def _chat_ids(service: Service, body: TokenizeBody) -> list[int]:
    if body.add_special_tokens:
        raise ApiError("A chat's special tokens come from its template. Leave this out.", param="add_special_tokens")
    chat = as_chat(
        service,
        body.messages or (),
        body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        tools=body.tools,
    )
    (example,) = await service.request_encoder.encode([chat], "messages", None)
    return example.input_ids


async def _prompt_ids(service: Service, body: TokenizeBody) -> list[int]:
    if body.tools or body.chat_template_kwargs:
        raise ApiError("tools and chat_template_kwargs are for a chat. Give messages.", param="prompt")
    text = Text(body.prompt or "")
    if body.add_special_tokens is False:
        return await service.request_encoder.without_frame(text, "prompt")
    (example,) = await service.request_encoder.encode([text], "prompt", None)
    return example.input_ids


def _described(service: Service) -> dict[str, object]:
    return {"id": service.name, "object": "model", "created": service.started, "owned_by": "padwise"}
