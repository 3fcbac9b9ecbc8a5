"""`/v1/embeddings` and `/v1/rerank`."""

import base64
import secrets
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from padwise.encoding.example import Example
from padwise.records.record import Text
from padwise.runtime.pooling.runner import PooledOutput
from padwise.server.api_error import ApiError, json_response
from padwise.server.protocol import EmbeddingBody, RerankBody
from padwise.server.request_encoder import Fit
from padwise.server.routes.inputs import as_records
from padwise.server.service import Service, service_for

router = APIRouter()


@router.post("/v1/embeddings")
async def embed(body: EmbeddingBody, request: Request) -> Response:
    service = service_for(request, body, "embed")
    assert service.dynamic is not None
    embedder = service.engine
    if body.dimensions not in (None, embedder.dimension):
        message = f"This model's vectors have {embedder.dimension} dimensions. Leave dimensions out."
        raise ApiError(message, param="dimensions", code="unsupported_parameter")
    records = [embedder.prepare(each) if isinstance(each, Text) else each for each in as_records(body.input)]
    examples = await service.request_encoder.encode(records, "input", _fit(service, body.truncate))

    def written(vector: Any) -> Any:
        is_float = body.encoding_format == "float"
        return vector.tolist() if is_float else base64.b64encode(vector.astype("<f4").tobytes()).decode()

    vectors = await service.dynamic.vectors(examples)
    data = [{"object": "embedding", "index": index, "embedding": written(each)} for index, each in enumerate(vectors)]
    return json_response({"object": "list", "data": data, "model": service.name, "usage": _usage(examples)})


@router.post("/v1/rerank")
async def rerank(body: RerankBody, request: Request) -> Response:
    service = service_for(request, body, "rerank")
    assert service.dynamic is not None
    classifier, pairs = service.engine, [Text(body.query, document) for document in body.documents]
    if len(body.query) * len(pairs) > service.most_characters:
        raise ApiError("The query, once for each document, is over the limit of a body. Send fewer.", status=413)
    examples = await service.request_encoder.encode(pairs, "documents", _fit(service, body.truncate))
    results: list[dict[str, Any]] = [
        {"index": index, "relevance_score": classifier.read(PooledOutput(logits)).scores[-1]}
        | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
        for index, logits in enumerate(await service.dynamic.vectors(examples))
    ]
    results.sort(key=lambda result: -result["relevance_score"])
    identity = {"id": f"rerank-{secrets.token_hex(12)}", "model": service.name}
    return json_response(identity | {"results": results[: body.top_n], "usage": _usage(examples)})


def _fit(service: Service, may_cut: bool) -> Fit:
    return Fit(service.max_length, None if may_cut else "Shorten it, or set truncate.")


def _usage(examples: Sequence[Example]) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(len(example.input_ids) for example in examples))
