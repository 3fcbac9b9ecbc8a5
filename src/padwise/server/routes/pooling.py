"""`/v1/embeddings` and `/v1/rerank`."""

import numpy as np
from fastapi import APIRouter, Request
from starlette.responses import Response

from padwise.server.api_error import json_response
from padwise.server.protocol import EmbeddingBody, RerankBody
from padwise.server.routes.body import body_of, read, takes
from padwise.server.service import service_of
from padwise.server.wire.pooling import read_embedding, read_reranking, write_embedding, write_reranking
from padwise.server.wire.sizes import SMALL, Larger

router = APIRouter()


@router.post("/v1/embeddings", openapi_extra=takes(EmbeddingBody))
async def embed(request: Request) -> Response:
    service, asked = service_of(request), await read(request, read_embedding)
    assert service.dynamic is not None
    service.metrics.count_inputs(asked.tally)
    vectors = np.stack(await service.dynamic.vectors(asked.inputs, "input"))
    size = vectors.size if asked.as_floats else vectors.size // 32 + 4 * len(vectors)
    return json_response(await service.lanes.write(size, write_embedding, vectors, asked.tally.tokens, asked.as_floats))


@router.post("/v1/rerank", openapi_extra=takes(RerankBody))
async def rerank(request: Request) -> Response:
    service, raw = service_of(request), body_of(request)
    try:
        asked = await service.lanes.run(len(raw), read_reranking, raw, SMALL if len(raw) <= SMALL else None)
    except Larger as larger:
        asked = await service.lanes.run(larger.size, read_reranking, raw)
    assert service.dynamic is not None
    service.metrics.count_inputs(asked.tally)
    scores = [float(each[-1]) for each in await service.dynamic.vectors(asked.inputs, "documents")]
    size = 4 * len(scores) + sum(map(len, asked.documents or ())) // 64
    answer = await service.lanes.write(size, write_reranking, scores, asked.tally.tokens, asked.top_n, asked.documents)
    return json_response(answer)
