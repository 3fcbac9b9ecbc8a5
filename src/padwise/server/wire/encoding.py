"""Encode what clients send, refuse early what cannot fit, and count what the tokenizer does to the rest."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from padwise.checkpoint.chat.template import MAX_SECONDS
from padwise.encoding.example import Example
from padwise.encoding.record_encoder import Plan, RecordEncoder
from padwise.encoding.tokenizing.lost_text import CharacterFate, unknown_runs
from padwise.encoding.tokenizing.tokens import Tokens
from padwise.errors import PadwiseError, RecordError, TemplateTimeoutError
from padwise.records.record import Chat, Single, Tokenized, size_of
from padwise.server.api_error import ApiError

Ids = NDArray[np.uint32]  # which, unlike a list, passes between processes in one piece

_PIECE = 2**15  # characters
_SLACK = 0.1  # of the tokens in a text's pieces, the share that may be due to the cuts between them


class Fit(NamedTuple):
    tokens: int | None
    remedy: str | None  # for an input with more; None cuts it


@dataclass
class InputTally:
    """What a request's inputs add to the metrics."""

    tokens: int = 0
    unk_tokens: int = 0
    inputs_cut: int = 0
    characters: int = 0
    lost_characters: int = 0
    control_text: int = 0


def encode(encoder: RecordEncoder, records: Sequence[Single], param: str, fit: Fit) -> tuple[list[Example], InputTally]:
    """Encode a request's records, and refuse the whole request at its first bad one."""
    examples, tally = [], InputTally()
    for index, record in enumerate(records):
        name = input_name(param, index, len(records))
        if not size_of(record):
            raise _empty(name, param)
        if isinstance(record, Tokenized):
            require_known(encoder, record.input_ids, name, param)
        elif isinstance(record, Chat):
            _refuse_if_far_too_long(encoder, _surely_rendered(record), name, param, fit)
        plan = plan_of(encoder, record, name, param)
        _refuse_if_far_too_long(encoder, [each.text for each in plan.texts], name, param, fit)
        (tokens,) = encoder.tokenize([plan])
        try:
            example = encoder.assemble(plan, tokens, fit.tokens)
        except RecordError as error:  # the model's own settings allow no cut that fits
            message = f"{name}: {str(error).partition('. ')[0]}. Shorten it."
            raise ApiError(message, param=param, code="context_length_exceeded") from error
        if example.truncated and fit.remedy:
            raise _too_long(name, f"{len(example.input_ids) + example.truncated:,}", param, fit)
        if not example.input_ids:
            raise _empty(name, param)
        _count(encoder, plan, tokens, example, tally)
        examples.append(example)
    return examples, tally


def input_name(param: str, index: int, inputs: int) -> str:
    return f"{param}[{index}]" if inputs > 1 else param


def plan_of(encoder: RecordEncoder, record: Single, name: str, param: str) -> Plan:
    try:
        plan = encoder.plan(record, training=False)
        for annotated in plan.texts:
            annotated.require_whole()
    except TemplateTimeoutError as error:
        message = f"The chat template took over {MAX_SECONDS:g} seconds on this chat. Send fewer messages or tools."
        raise ApiError(message, param=param) from error
    except PadwiseError as error:
        raise ApiError(f"{name}: {str(error).rstrip('.')}.", param=param) from error
    return plan


def require_known(encoder: RecordEncoder, ids: Sequence[int], name: str, param: str, advice: str = "") -> None:
    rows = encoder.spec.embedding_rows or encoder.pipeline.backend.get_vocab_size()
    if (highest := max(ids, default=0)) >= rows:
        advice = advice or "Send text, or ids of this model's tokenizer."
        raise ApiError(f"{name} has the id {highest}, and this model's ids end at {rows - 1}. {advice}", param=param)


def _surely_rendered(chat: Chat) -> list[str]:
    """List the texts that any template writes. One may trim a message, and drop an earlier turn's reasoning."""
    said = (each.get("content") for each in chat.messages if each["role"] != "assistant")
    parts = (part for each in said for part in (each if isinstance(each, list) else [{"text": each}]))
    return [part["text"].strip() for part in parts if isinstance(part["text"], str)]


def _refuse_if_far_too_long(encoder: RecordEncoder, texts: Iterable[str], name: str, param: str, fit: Fit) -> None:
    """Refuse a text far past the limit. It is counted in pieces, so that the limit bounds the work."""
    whole = "".join(texts)
    if fit.tokens is None or not fit.remedy or len(whole) <= max(_PIECE, fit.tokens):
        return
    found = 0
    for start in range(0, len(whole) - _PIECE, _PIECE):
        piece = whole[start : start + _PIECE].encode(errors="ignore").decode()
        found += len(encoder.pipeline.backend.encode(piece, add_special_tokens=False))
        if found * (1 - _SLACK) > fit.tokens + 64:
            raise _too_long(name, f"more than {int(found * (1 - _SLACK)):,}", param, fit)


def _too_long(name: str, length: str, param: str, fit: Fit) -> ApiError:
    message = f"{name} has {length} tokens, and the limit is {fit.tokens:,}. {fit.remedy}"
    return ApiError(message, param=param, code="context_length_exceeded")


def _empty(name: str, param: str) -> ApiError:
    return ApiError(f"There is no text in {name}. Give it some.", param=param)


def _count(
    encoder: RecordEncoder, plan: Plan, tokenized: Sequence[Tokens], example: Example, tally: InputTally
) -> None:
    pipeline = encoder.pipeline
    unknown = 0 if pipeline.unk_id is None else example.input_ids.count(pipeline.unk_id)
    tally.tokens += len(example.input_ids)
    tally.unk_tokens += unknown
    tally.inputs_cut += example.truncated > 0
    for annotated, tokens in zip(plan.texts, tokenized, strict=True):
        content = "".join(annotated.content)
        dropped = {ord(each): None for each in set(content) if pipeline.fates[each] is CharacterFate.DROPPED}
        if dropped:
            tally.lost_characters += len(content) - len(content.translate(dropped))
        if unknown:
            runs = unknown_runs(annotated.text, tokens, pipeline.unk_id, pipeline.backend.id_to_token(pipeline.unk_id))
            tally.lost_characters += sum(len(run) for _, run in runs)
        tally.characters += len(content)
        tally.control_text += len(tokens.kept_as_text)
