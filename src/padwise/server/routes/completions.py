"""`/v1/chat/completions` and `/v1/completions`."""

from fastapi import APIRouter, Request
from starlette.responses import Response, StreamingResponse

from padwise.server.api_error import json_response
from padwise.server.protocol import ChatBody, CompletionBody
from padwise.server.routes.answers import Answer
from padwise.server.routes.body import read, takes
from padwise.server.service import service_of
from padwise.server.wire.generation import GenerationRequest, read_chat, read_completion

router = APIRouter()


@router.post("/v1/chat/completions", openapi_extra=takes(ChatBody))
async def chat(request: Request) -> Response:
    return await _answer(await read(request, read_chat), request)


@router.post("/v1/completions", openapi_extra=takes(CompletionBody))
async def complete(request: Request) -> Response:
    return await _answer(await read(request, read_completion), request)


async def _answer(asked: GenerationRequest, request: Request) -> Response:
    service = service_of(request)
    assert service.continuous is not None
    service.metrics.count_inputs(asked.tally)
    choices = [(prompt.ids, settings) for prompt, settings in asked.choices]
    updates = service.continuous.submit(choices, request.state, asked.chat)
    answer = Answer(asked, service.model.name, service.lanes)
    if not asked.streams:
        return json_response(await answer.whole(updates))
    headers = {"Cache-Control": "no-cache"}
    return StreamingResponse(answer.events(updates), media_type="text/event-stream", headers=headers)
