"""Read the bodies of `/v1/embeddings` and `/v1/rerank`, and write their answers."""

import base64
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from padwise.records.record import Single, Text, Tokenized
from padwise.server.api_error import ApiError, json_bytes
from padwise.server.protocol import EmbeddingBody, RerankBody
from padwise.server.wire.encoding import Fit, Ids, InputTally, encode, input_name, require_known
from padwise.server.wire.inputs import as_records
from padwise.server.wire.parsing import parse
from padwise.server.wire.served_model import ServedModel
from padwise.server.wire.sizes import Larger

_SEND_TEXT = (
    "Send text, or ids of this model's tokenizer. "
    "LangChain's OpenAIEmbeddings sends tiktoken's ids, unless it has check_embedding_ctx_length=False."
)


class Input(NamedTuple):
    ids: Ids
    type_ids: Ids | None


@dataclass(frozen=True)
class EmbeddingRequest:
    inputs: list[Input]
    tally: InputTally
    as_floats: bool


@dataclass(frozen=True)
class RerankRequest:
    inputs: list[Input]
    tally: InputTally
    top_n: int | None
    documents: list[str] | None  # if the answer repeats them


def read_embedding(model: ServedModel, raw: bytes) -> EmbeddingRequest:
    body = parse(model, raw, EmbeddingBody, "embed")
    if body.dimensions not in (None, model.dimension):
        message = f"This model's vectors have {model.dimension} dimensions. Leave dimensions out."
        raise ApiError(message, param="dimensions", code="unsupported_parameter")
    records = as_records(body.input)
    for index, record in enumerate(records):
        if isinstance(record, Tokenized) and record.input_ids:
            _require_own_ids(model, record.input_ids, input_name("input", index, len(records)))
    return EmbeddingRequest(*_inputs(model, records, "input", may_cut=body.truncate), body.encoding_format == "float")


def read_reranking(model: ServedModel, raw: bytes, most_work: int | None = None) -> RerankRequest:
    """Read a body. Raise `Larger` past `most_work`, since a small body can repeat its query for many documents."""
    body = parse(model, raw, RerankBody, "rerank")
    if (repeated := len(body.query) * len(body.documents)) > model.most_characters:
        message = f"The query, once for each document, has {repeated:,} characters, which is over the limit of a body."
        raise ApiError(f"{message} Send fewer documents.", status=413, param="query")
    if most_work is not None and len(raw) + repeated > most_work:
        raise Larger(len(raw) + repeated)
    pairs = [Text(body.query, document) for document in body.documents]
    inputs, tally = _inputs(model, pairs, "documents", may_cut=body.truncate)
    return RerankRequest(inputs, tally, body.top_n or None, body.documents if body.return_documents else None)


def write_embedding(model: ServedModel, vectors: NDArray[np.float32], tokens: int, as_floats: bool) -> bytes:
    written = vectors.tolist() if as_floats else [base64.b64encode(each).decode() for each in vectors.astype("<f4")]
    data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(written)]
    return json_bytes({"object": "list", "data": data, "model": model.name, "usage": _usage(tokens)})


def write_reranking(
    model: ServedModel, scores: Sequence[float], tokens: int, top_n: int | None, documents: Sequence[str] | None
) -> bytes:
    results: list[dict[str, Any]] = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": documents[index]}} if documents else {})
        for index in sorted(range(len(scores)), key=lambda index: -scores[index])[:top_n]
    ]
    identity = {"id": f"rerank-{secrets.token_hex(12)}", "model": model.name}
    return json_bytes(identity | {"results": results, "usage": _usage(tokens)})


def _require_own_ids(model: ServedModel, ids: list[int], name: str) -> None:
    """Refuse another tokenizer's ids, which would give a vector that looks like any other and means nothing."""
    frame, backend = model.encoder.frame, model.backend
    if ids[: len(frame.prefix)] != frame.prefix or ids[len(ids) - len(frame.suffix) :] != frame.suffix:
        message = f"{name} is ids without this model's frame, {frame.opening} ... {frame.closing}".rstrip()
        raise ApiError(f"{message}. {_SEND_TEXT}", param="input")
    require_known(model.encoder, ids, name, "input", _SEND_TEXT)
    if not frame.tokens:  # then the only sign is that this tokenizer would part their text in another way
        seen = ids[: model.max_length]
        again = backend.encode(backend.decode(seen, skip_special_tokens=False), add_special_tokens=False).ids
        checked = len(seen) if len(seen) == len(ids) else len(seen) // 2  # the cut may go through a character
        if again[:checked] != seen[:checked]:
            raise ApiError(f"{name} is ids that this model's tokenizer gives for no text. {_SEND_TEXT}", param="input")


def _inputs(
    model: ServedModel, records: Sequence[Single], param: str, *, may_cut: bool
) -> tuple[list[Input], InputTally]:
    fit = Fit(model.max_length, None if may_cut else "Shorten it, or set truncate.")
    examples, tally = encode(model.input_encoder or model.encoder, records, param, fit)
    inputs = [
        Input(
            np.array(each.input_ids, np.uint32),
            None if each.token_type_ids is None else np.array(each.token_type_ids, np.uint32),
        )
        for each in examples
    ]
    return inputs, tally


def _usage(tokens: int) -> dict[str, int]:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
