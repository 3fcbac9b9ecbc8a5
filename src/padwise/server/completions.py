"""`/v1/chat/completions` and `/v1/completions`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response, StreamingResponse

from padwise.encoding.spelling import token_bytes
from padwise.errors import RecordError
from padwise.records.record import Single
from padwise.server.answers import Answer
from padwise.server.bodies import MOST_CHOICES, ChatBody, CompletionBody, GenerationBody
from padwise.server.inputs import as_chat, as_records
from padwise.server.refusal import Refusal, json_response
from padwise.server.service import Service, service_for

router = APIRouter()

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's


@router.post("/v1/chat/completions")
async def chat(body: ChatBody, request: Request) -> Response:
    if body.top_logprobs and not body.logprobs:
        raise Refusal("top_logprobs needs logprobs. Set that to true.", param="top_logprobs")
    if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
        raise Refusal("max_tokens and max_completion_tokens differ. Give one.", param="max_tokens")
    prompt = as_chat(body.messages, body.chat_template_kwargs, add_generation_prompt=True)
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
        raise Refusal(f"A request has at most {MOST_CHOICES} choices: n for each prompt. Send fewer.", param="n")
    encoded = [example.input_ids for example in await service.intake.encode(prompts, param)]
    _require_room(service, max(map(len, encoded)), most, param)

    settings = _sampling(body, generator.defaults.temperature) | {"stop": body.stop, "logprobs": logprobs}
    settings["max_new_tokens"] = most or (None if is_chat else _DEFAULT_COMPLETION_TOKENS)
    seeds = [None if body.seed is None else body.seed % 2**64 + (choice << 64) for choice in range(body.n)]
    choices = [(ids, settings | {"seed": seed}) for ids in encoded for seed in seeds]
    updates = service.continuous.submit(choices, request.state)

    spell = None if logprobs is None else partial(token_bytes, service.intake.encoder.pipeline.backend)
    answer = Answer(is_chat, service.name, sum(map(len, encoded)), spell, generator.defaults.stop_ids)
    if not body.stream:
        return json_response(await answer.whole(updates))
    events = answer.events(updates, with_usage=body.stream_options.include_usage)
    return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


def _require_room(service: Service, prompt: int, most: int | None, param: str) -> None:
    assert service.continuous is not None
    try:
        if (most or 0) > (room := service.continuous.generator.room(prompt)):
            raise RecordError(
                f"the prompt's {prompt:,} tokens leave room for {room:,} more, not {most:,}. Ask for fewer"
            )
    except RecordError as error:
        raise Refusal(f"{param}: {error}.", param=param, code="context_length_exceeded") from error


def _sampling(body: GenerationBody, usual_temperature: float) -> dict[str, Any]:
    """A model that is greedy by default gets OpenAI's temperature of 1 from a request that asks for draws."""
    asks_for_draws = body.n > 1 or any(each is not None for each in (body.top_p, body.top_k, body.min_p))
    default = usual_temperature or float(asks_for_draws)
    return {
        "temperature": default if body.temperature is None else body.temperature,
        "top_p": None if body.top_p is None else max(body.top_p, 1e-9),
        "top_k": body.top_k,
        "min_p": body.min_p,
        "repetition_penalty": body.repetition_penalty,
    }
