"""Write one choice of OpenAI's two completion routes, whole or as a part of a stream."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from padwise.messages.message import REASONING
from padwise.server.api_error import json_bytes
from padwise.server.wire.encoding import Ids
from padwise.server.wire.served_model import ServedModel

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Prompt(NamedTuple):
    ids: Ids
    text: str | None  # None if it came as ids, or as a chat


class Style(NamedTuple):
    """What a request wants in its choices."""

    is_chat: bool
    logprobs: int | None
    echoes: bool
    has_ids: bool
    stop_ids: list[int]
    has_parallel_calls: bool = True

    @property
    def scores_prompt(self) -> bool:
        return self.echoes and self.logprobs is not None


class Logprobs(NamedTuple):
    """The log-probabilities of some tokens and of their best alternatives, if they were asked for."""

    own: Sequence[float | None] | None
    best: Sequence[Mapping[int, float] | None] | None


@dataclass(frozen=True)
class ChoicePart:
    """A choice, or what one step added to it."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: Logprobs
    finish_reason: str | None
    prompt: Prompt | None  # only in a choice's first part
    prompt_logprobs: Logprobs
    offset: int = 0  # of its first token in the choice's text
    is_delta: bool = False
    message: Mapping[str, Any] | None = None  # of a chat: all of it, or a delta

    def size(self, style: Style) -> int:
        """Measure the work of writing it, as the bytes of a body that would take as long to read."""
        is_shown = style.echoes or (style.has_ids and not style.is_chat)
        tokens = len(self.token_ids) + (len(self.prompt.ids) if self.prompt and is_shown else 0)
        return tokens * (1 if style.logprobs is None else 4 * (1 + style.logprobs))


class _Token(NamedTuple):
    id: int
    logprob: float | None
    best: Mapping[int, float]


def write_choice(model: ServedModel, style: Style, part: ChoicePart) -> tuple[bytes, int]:
    """Return a part's JSON, and the offset for the part after it."""
    choice: dict[str, Any] = {"index": part.index}
    # Clients that score a prompt count on max_tokens tokens after it, so with an echo a stop token is listed too.
    tokens = [each for each in _scored(part.token_ids, part.logprobs) if style.echoes or each.id not in style.stop_ids]
    offset = part.offset
    if style.is_chat:
        choice |= _chat_choice(model, style, part, tokens)
    else:
        said, offset = _text_choice(model, style, part, tokens)
        choice |= said
    has_calls = part.finish_reason == "stop" and "tool_calls" in (part.message or {})
    choice["finish_reason"] = "tool_calls" if has_calls else part.finish_reason
    if style.has_ids:
        choice["token_ids"] = part.token_ids
        if part.prompt and not style.is_chat:  # as in vLLM: a chat has one prompt, and each completion its own
            choice["prompt_token_ids"] = part.prompt.ids.tolist()
    return json_bytes(choice), offset


def _scored(ids: Sequence[int], logprobs: Logprobs) -> list[_Token]:
    if logprobs.own is None:
        return []
    rows = zip(ids, logprobs.own, logprobs.best or [None] * len(ids), strict=True)
    return [_Token(each, None if own is None else max(own, _LEAST_LOGPROB), best or {}) for each, own, best in rows]


def _name(model: ServedModel, token_id: int) -> str:
    return model.spell(token_id).decode(errors="backslashreplace")


def _chat_choice(model: ServedModel, style: Style, part: ChoicePart, tokens: Sequence[_Token]) -> dict[str, Any]:
    def entry(token_id: int, logprob: float | None) -> dict[str, Any]:
        logprob = max(logprob or 0.0, _LEAST_LOGPROB)
        return {"token": _name(model, token_id), "logprob": logprob, "bytes": list(model.spell(token_id))}

    content = [
        entry(each.id, each.logprob) | {"top_logprobs": [entry(*pair) for pair in each.best.items()]} for each in tokens
    ]
    message = ({"role": "assistant"} if part.prompt else {}) | _message(style, part) | {"refusal": None}
    logprobs = None if style.logprobs is None else {"content": content, "refusal": None}
    return {"delta" if part.is_delta else "message": message, "logprobs": logprobs}


def _message(style: Style, part: ChoicePart) -> dict[str, Any]:
    parsed = part.message or {}
    calls = parsed.get("tool_calls", [])[: None if style.has_parallel_calls else 1]
    message = {"content": parsed.get("content") or (None if calls else "")}
    if REASONING in parsed:  # Clients know it by one of two names.
        message |= dict.fromkeys((REASONING, "reasoning"), parsed[REASONING])
    written = []
    for index, call in enumerate(calls):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        written.append(({"index": index} if part.is_delta else {}) | call | {"function": function})
    return message | ({"tool_calls": written} if written else {})


def _text_choice(
    model: ServedModel, style: Style, part: ChoicePart, tokens: Sequence[_Token]
) -> tuple[dict[str, Any], int]:
    echo, echoed, offsets = "", [], []
    if style.echoes and part.prompt:
        ids = part.prompt.ids.tolist()
        echo = part.prompt.text or model.backend.decode(ids, skip_special_tokens=False)
        echoed = _scored(ids, part.prompt_logprobs)
        offsets = list(_offsets_in(model, echo, ids)) if echoed else []
    if style.logprobs is None:
        return {"text": echo + part.text, "logprobs": None}, 0

    offset = part.offset + len(echo)
    for each in tokens:
        offsets.append(offset)
        offset += 0 if _is_control(model, each.id) else _characters(model.spell(each.id))
    tokens = [*echoed, *tokens]
    columns = {
        "tokens": [_name(model, each.id) for each in tokens],
        "token_logprobs": [each.logprob for each in tokens],
        "top_logprobs": [_alternatives(model, each) for each in tokens],
        "text_offset": offsets,
    }
    return {"text": echo + part.text, "logprobs": columns}, offset


def _alternatives(model: ServedModel, token: _Token) -> dict[str, float] | None:
    """Name a token's alternatives, best first. Of two spelled alike keep the likelier: clients seek the maximum."""
    if token.logprob is None:
        return None
    named: dict[str, float] = {}
    for token_id, logprob in {**token.best, token.id: token.logprob}.items():
        named.setdefault(_name(model, token_id), max(logprob, _LEAST_LOGPROB))
    return named


def _offsets_in(model: ServedModel, text: str, ids: Sequence[int]) -> Iterator[int]:
    """Yield where each token starts. A BOS, and the space that SentencePiece puts first, are not in the text."""
    whole, at, offset = text.encode(), 0, 0
    for token_id in ids:
        yield offset
        spelled = model.spell(token_id)
        if not whole.startswith(spelled, at):
            spelled = b"" if _is_control(model, token_id) else spelled.removeprefix(b" ") if at == 0 else spelled
        offset += _characters(whole[at : at + len(spelled)])
        at += len(spelled)


def _is_control(model: ServedModel, token_id: int) -> bool:
    control = model.encoder.control
    name = model.backend.id_to_token(token_id)
    return name in control.ids and not model.backend.decode([token_id], skip_special_tokens=True)


def _characters(spelled: bytes) -> int:
    """Count the characters that begin in these bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in spelled)
