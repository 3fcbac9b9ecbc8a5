"""Answer `/tokenize` and `/detokenize`, which need no model."""

from padwise.records.record import Chat, Text
from padwise.server.api_error import ApiError, json_bytes
from padwise.server.protocol import DetokenizeBody, TokenizeBody
from padwise.server.wire.encoding import plan_of
from padwise.server.wire.inputs import as_chat
from padwise.server.wire.parsing import parse
from padwise.server.wire.served_model import ServedModel


def tokenize(model: ServedModel, raw: bytes) -> bytes:
    body = parse(model, raw, TokenizeBody)
    if (body.prompt is None) == (body.messages is None):
        raise ApiError("Give either prompt or messages.", param="prompt")
    ids = _chat_ids(model, body) if body.messages else _prompt_ids(model, body)
    name_of = {each: model.backend.id_to_token(each) for each in set(ids)}
    names = list(map(name_of.__getitem__, ids))
    return json_bytes({"count": len(ids), "max_model_len": model.max_length, "tokens": ids, "token_strs": names})


def detokenize(model: ServedModel, raw: bytes) -> bytes:
    ids = parse(model, raw, DetokenizeBody).tokens
    for token_id in (each for each in set(ids) if model.backend.id_to_token(each) is None):
        raise ApiError(f"No token has the id {token_id}. Send ids of this model's vocabulary.", param="tokens")
    return json_bytes({"prompt": model.backend.decode(ids, skip_special_tokens=False)})


def _chat_ids(model: ServedModel, body: TokenizeBody) -> list[int]:
    if body.add_special_tokens:
        raise ApiError("A chat's special tokens come from its template. Leave this out.", param="add_special_tokens")
    chat = as_chat(model, body.messages or (), body, continues=bool(body.continue_final_message))
    return _ids(model, chat, "messages", is_framed=True)


def _prompt_ids(model: ServedModel, body: TokenizeBody) -> list[int]:
    for name in ("tools", "chat_template_kwargs", "reasoning_effort", "continue_final_message"):
        if getattr(body, name):
            raise ApiError(f"{name} is for a chat. Give messages.", param="prompt")
    text, is_framed = body.prompt or "", body.add_special_tokens is not False
    if not is_framed and text in model.role_ids:
        # /tokenizer_info gives only such a token's text, and this is how lm-evaluation-harness asks for its id.
        return [model.role_ids[text]]
    return _ids(model, Text(text), "prompt", is_framed=is_framed)


def _ids(model: ServedModel, record: Chat | Text, param: str, *, is_framed: bool) -> list[int]:
    plan = plan_of(model.encoder, record, param, param)
    (tokens,) = model.encoder.tokenize([plan])
    return model.encoder.assemble(plan, tokens).input_ids if is_framed else tokens[0].ids
