"""Read a body of `/v1/chat/completions` or `/v1/completions`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from padwise.errors import PadwiseError
from padwise.records.record import Single, Text
from padwise.runtime.generation.prompts import ChatFacts
from padwise.runtime.generation.request import asks_for_draws
from padwise.server.api_error import ApiError
from padwise.server.protocol import MOST_CHOICES, ChatBody, CompletionBody, GenerationBody
from padwise.server.wire.choices import Prompt, Style
from padwise.server.wire.encoding import Fit, InputTally, encode
from padwise.server.wire.inputs import as_chat, as_records
from padwise.server.wire.parsing import parse
from padwise.server.wire.served_model import ServedModel

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's
_MOST_ECHOED = 2**22  # tokens and their alternatives, each of which takes about 30 bytes of the answer


@dataclass(frozen=True)
class GenerationRequest:
    """A request that the model can run."""

    choices: list[tuple[Prompt, dict[str, Any]]]  # each with its settings for `Generator.add`
    style: Style
    streams: bool
    streams_usage: bool
    tally: InputTally
    chat: ChatFacts | None = None


def read_chat(model: ServedModel, raw: bytes) -> GenerationRequest:
    body = parse(model, raw, ChatBody, "generate")
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs. Set that to true.", param="top_logprobs")
    if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
        raise ApiError("max_tokens and max_completion_tokens differ. Give one.", param="max_tokens")
    if body.tool_choice not in ("auto", "none"):
        message = "padwise cannot force a call. Set tool_choice to 'auto' or 'none'."
        raise ApiError(message, param="tool_choice", code="unsupported_parameter")
    chat = as_chat(model, body.messages, body, continues=_continues(body))
    if body.tool_choice == "none" and "tools" not in model.template_words:
        chat = replace(chat, tools=None)
    # With no tool on offer, whatever looks like a call stays text.
    facts = ChatFacts.of(chat)._replace(tools=chat.tools if chat.tools and body.tool_choice == "auto" else [])
    logprobs = body.top_logprobs if body.logprobs else None
    style = Style(True, logprobs, False, body.return_token_ids, _stop_ids(model, body), body.parallel_tool_calls)
    request = _generation(model, body, [chat], body.max_completion_tokens or body.max_tokens, style)
    try:
        model.encoder.replies.require_readable(facts.tools)
    except PadwiseError as error:
        raise ApiError(f"The reply could not be parsed: {str(error).rstrip('.')}.", param="messages") from error
    return replace(request, chat=facts)


def _continues(body: ChatBody) -> bool:
    """Tell whether the model is to go on with the last message. By default it does with an assistant's text."""
    last, continues = body.messages[-1], body.continue_final_message
    if continues is None:
        has_calls = last.tool_calls or last.function_call
        continues = last.role == "assistant" and not has_calls and not body.add_generation_prompt
    if not continues and body.add_generation_prompt is False:
        message = "A chat needs a generation prompt, unless its last message is continued. Leave this out."
        raise ApiError(message, param="add_generation_prompt", code="unsupported_parameter")
    return continues


def read_completion(model: ServedModel, raw: bytes) -> GenerationRequest:
    body = parse(model, raw, CompletionBody, "generate")
    style = Style(False, body.logprobs, body.echo, body.return_token_ids, _stop_ids(model, body))
    if style.scores_prompt and not model.is_decoder:
        raise ApiError("An encoder-decoder gives its prompt no log-probabilities. Leave echo out.", param="echo")
    return _generation(model, body, as_records(body.prompt), body.max_tokens, style)


def _generation(
    model: ServedModel, body: GenerationBody, records: Sequence[Single], most: int | None, style: Style
) -> GenerationRequest:
    param = "messages" if style.is_chat else "prompt"
    if len(records) * body.n > MOST_CHOICES:
        message = f"n times the prompts is {len(records) * body.n:,}, and a request has at most {MOST_CHOICES} choices."
        raise ApiError(f"{message} Send fewer.", param="n" if len(records) <= MOST_CHOICES else param)
    if body.stream_options and not body.stream:
        raise ApiError("stream_options needs stream. Set that to true.", param="stream_options")
    if body.return_token_ids and body.stream:
        raise ApiError("Ids come only with a whole answer. Set stream to false.", param="return_token_ids")
    if model.search and body.temperature is None and most != 0:
        message = f"This model's generation config sets {model.search}, and padwise has no such search."
        raise ApiError(f"{message} Give a temperature: 0 decodes greedily, and more samples.", param="temperature")
    examples, tally = encode(model.encoder, records, param, _fit(model, most))
    if style.echoes and (echoed := tally.tokens * body.n * (1 + (style.logprobs or 0))) > _MOST_ECHOED:
        message = f"The echo would have {echoed:,} tokens and alternatives, and the limit is {_MOST_ECHOED:,}."
        raise ApiError(f"{message} Send fewer prompts, or lower n or logprobs.", param="echo")

    prompts = [
        Prompt(np.array(example.input_ids, np.uint32), record.text if isinstance(record, Text) else None)
        for record, example in zip(records, examples, strict=True)
    ]
    settings = _sampling(model, body) | {
        "max_new_tokens": _DEFAULT_COMPLETION_TOKENS if most is None and not style.is_chat else most,
        "stop": body.stop,
        "stop_ids": style.stop_ids,
        "logprobs": style.logprobs,
    }
    if style.scores_prompt:
        settings["prompt_logprobs"] = style.logprobs
    seeds = [None if body.seed is None else body.seed % 2**64 + (choice << 64) for choice in range(body.n)]
    choices = [(prompt, settings | {"seed": seed}) for prompt in prompts for seed in seeds]
    streams_usage = bool(body.stream_options and body.stream_options.include_usage)
    return GenerationRequest(choices, style, body.stream, streams_usage, tally)


def _fit(model: ServedModel, most: int | None) -> Fit:
    """Work out how long a prompt may be. A decoder's prompt shares the context with its answer."""
    total, answer = model.max_length or 0, 1 if most is None else most
    if answer >= total:
        message = f"The context and the cache allow {total:,} tokens in all. Ask for fewer than {answer:,}."
        raise ApiError(message, param="max_tokens", code="context_length_exceeded")
    remedy = f"The context and the cache allow {total:,}, with the answer. Shorten it, or ask for fewer."
    return Fit(total - answer if model.is_decoder else total, remedy)


def _stop_ids(model: ServedModel, body: GenerationBody) -> list[int]:
    return [*(() if body.ignore_eos else model.sampling.stop_ids), *body.stop_token_ids]


def _sampling(model: ServedModel, body: GenerationBody) -> dict[str, Any]:
    """Choose the sampling settings. A greedy model gets OpenAI's temperature of 1 if the request asks for draws."""
    top_k = None if body.top_k is None else max(body.top_k, 0)
    filters = {"top_k": top_k, "top_p": body.top_p, "min_p": body.min_p}
    default = model.sampling.temperature or float(body.n > 1 or asks_for_draws(filters))
    return {
        "temperature": default if body.temperature is None else body.temperature,
        "top_p": None if body.top_p is None else max(body.top_p, 1e-9),
        "top_k": model.sampling.top_k if top_k is None else top_k,
        "min_p": body.min_p,
        "repetition_penalty": body.repetition_penalty,
    }
