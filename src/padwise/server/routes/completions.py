"""`/v1/chat/completions` and `/v1/completions`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response, StreamingResponse

from padwise.encoding.spelling import token_bytes
from padwise.records.record import Single
from padwise.server.api_error import ApiError, json_response
from padwise.server.protocol import MOST_CHOICES, ChatBody, CompletionBody, GenerationBody
from padwise.server.request_encoder import Fit
from padwise.server.routes.answers import Answer
from padwise.server.routes.inputs import as_chat, as_records
from padwise.server.service import Service, service_for

router = APIRouter()

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's


@router.post("/v1/chat/completions")
async def chat(body: ChatBody, request: Request) -> Response:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs. Set that to true.", param="top_logprobs")
    if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
        raise ApiError("max_tokens and max_completion_tokens differ. Give one.", param="max_tokens")
    prompt = as_chat(
        service_for(request, body, "generate"), body.messages, body.chat_template_kwargs, add_generation_prompt=True
    )
    most = body.max_completion_tokens or body.max_tokens
    return await _answer(body, request, [prompt], most, body.top_logprobs if body.logprobs else None)


@router.post("/v1/completions")
async def complete(body: CompletionBody, request: Request) -> Response:
    return await _answer(body, request, as_records(body.prompt), body.max_tokens, body.logprobs)


async def _answer(
    body: GenerationBody, request: Request, prompts: Sequence[Single], most: int | None, logprobs: int | None
) -> Response:
    service, is_chat = service_for(request, body, "generate"), isinstance(body, ChatBody)
    assert service.continuous is not None
    param, generator = "messages" if is_chat else "prompt", service.continuous.generator
    if len(prompts) * body.n > MOST_CHOICES:
        raise ApiError(f"A request has at most {MOST_CHOICES} choices: n for each prompt. Send fewer.", param="n")
    if body.stream_options and not body.stream:
        raise ApiError("stream_options needs stream. Set that to true.", param="stream_options")
    if body.return_token_ids and body.stream:
        raise ApiError("Ids come only with a whole answer. Set stream to false.", param="return_token_ids")
    fit = _fit(service, most)
    encoded = [example.input_ids for example in await service.request_encoder.encode(prompts, param, fit)]

    settings = _sampling(body, service) | {"stop": body.stop, "logprobs": logprobs}
    settings["max_new_tokens"] = most or (None if is_chat else _DEFAULT_COMPLETION_TOKENS)
    seeds = [None if body.seed is None else body.seed % 2**64 + (choice << 64) for choice in range(body.n)]
    choices = [(ids, settings | {"seed": seed}) for ids in encoded for seed in seeds]
    updates = service.continuous.submit(choices, request.state)

    spell = None if logprobs is None else partial(token_bytes, service.request_encoder.encoder.pipeline.backend)
    prompt_ids = [ids for ids, _ in choices] if body.return_token_ids else None
    answer = Answer(is_chat, service.name, sum(map(len, encoded)), spell, generator.defaults.stop_ids, prompt_ids)
    if not body.stream:
        return json_response(await answer.whole(updates))
    events = answer.events(updates, with_usage=bool(body.stream_options and body.stream_options.include_usage))
    return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


def _fit(service: Service, most: int | None) -> Fit:
    """A decoder's prompt shares the context with its answer."""
    total, is_decoder = service.max_length or 0, service.engine.spec.architecture.kind == "decoder"
    if (most or 0) >= total:
        message = f"The context and the cache allow {total:,} tokens in all. Ask for fewer than {most:,}."
        raise ApiError(message, param="max_tokens", code="context_length_exceeded")
    remedy = f"The context and the cache allow {total:,}, with the answer. Shorten it, or ask for fewer."
    return Fit(total - (most or 1) if is_decoder else total, remedy)


def _sampling(body: GenerationBody, service: Service) -> dict[str, Any]:
    """A model that is greedy by default gets OpenAI's temperature of 1 from a request that asks for draws."""
    asks_for_draws = body.n > 1 or any(each is not None for each in (body.top_p, body.top_k, body.min_p))
    default = service.engine.defaults.temperature or float(asks_for_draws)
    return {
        "temperature": default if body.temperature is None else body.temperature,
        "top_p": None if body.top_p is None else max(body.top_p, 1e-9),
        "top_k": service.top_k if body.top_k is None else body.top_k,
        "min_p": body.min_p,
        "repetition_penalty": body.repetition_penalty,
    }
