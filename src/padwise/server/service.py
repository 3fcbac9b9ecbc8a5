"""One loaded model, with the batcher that suits it."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

from fastapi import Request

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.heads import Head
from padwise.checkpoint.settings import generation_setting
from padwise.checkpoint.spec import build_spec
from padwise.encoding.control import AllowControl
from padwise.encoding.record_encoder import RecordEncoder
from padwise.errors import ModelError
from padwise.runtime.generation.generator import Generator
from padwise.runtime.pooling.classifier import Classifier
from padwise.runtime.pooling.embedder import Embedder
from padwise.server.api_error import ApiError
from padwise.server.batchers.continuous import ContinuousBatcher
from padwise.server.batchers.dynamic import DynamicBatcher
from padwise.server.metrics import Metrics
from padwise.server.protocol import Body
from padwise.server.request_encoder import RequestEncoder

ServedTask = Literal["generate", "embed", "rerank"]

_ROUTES = {"generate": "/v1/chat/completions and /v1/completions", "embed": "/v1/embeddings", "rerank": "/v1/rerank"}


@dataclass(frozen=True)
class EngineOptions:
    task: ServedTask | None
    pooling: str | None
    max_batch_size: int
    max_batch_tokens: int
    batch_wait: float  # seconds
    cache_gb: float | None
    device: str | None
    dtype: str | None
    allow_control: AllowControl


class Service:
    def __init__(self, checkpoint: Checkpoint, name: str, options: EngineOptions, most_characters: int) -> None:
        checkpoint.require_backend()
        self.name, self.most_characters, self.started, self.metrics = name, most_characters, int(time.time()), Metrics()
        self.task = options.task or ("embed" if options.pooling else _usual_task(checkpoint))
        # One thread loads and runs the model: a second would start a pool of its own, and the two slow each other.
        thread = ThreadPoolExecutor(1)
        self.engine = thread.submit(_engine, checkpoint, self.task, options).result()
        self.request_encoder = RequestEncoder(
            RecordEncoder(checkpoint, self.engine.spec, allow_control=options.allow_control), self.metrics
        )
        self.max_length: int | None = self.engine.max_length
        self.template = checkpoint.template.text if checkpoint.template else ""
        # Where the model's config is silent, transformers keeps 50 tokens, and OpenAI's API all of them.
        configured = generation_setting(checkpoint, "top_k")
        self.top_k = None if configured and configured.value is not None else 0
        self.continuous = self.dynamic = None
        if self.task == "generate":
            self.continuous = ContinuousBatcher(self.engine, thread, self.metrics)
        else:
            self.dynamic = DynamicBatcher(
                self.engine.run, thread, self.metrics, options.max_batch_tokens, options.batch_wait
            )

    @property
    def routes(self) -> str:
        return _ROUTES[self.task]


def service_for(request: Request, body: Body | None = None, task: ServedTask | None = None) -> Service:
    service: Service = request.app.state.service
    if body and body.model not in (None, service.name):
        message = f"This server has no model {body.model!r:.80}. Ask for {service.name!r}."
        raise ApiError(message, status=404, param="model", code="model_not_found")
    if task not in (None, service.task):
        raise ApiError(f"{service.name} is not served to {task}. Use {service.routes}.", param="model")
    return service


def _usual_task(checkpoint: Checkpoint) -> ServedTask:
    architecture, files = build_spec(checkpoint).architecture, checkpoint.files
    if architecture.head is Head.SEQUENCE_CLASSIFIER:
        return "rerank"
    return "generate" if architecture.generates and "modules.json" not in files.paths else "embed"


def _engine(checkpoint: Checkpoint, task: ServedTask, options: EngineOptions) -> Any:
    shared: dict[str, Any] = {"device": options.device, "dtype": options.dtype}
    if task == "generate":
        return Generator(checkpoint, options.max_batch_size, cache_gb=options.cache_gb, **shared)
    if task == "embed":
        return Embedder(checkpoint, options.pooling, max_batch_tokens=options.max_batch_tokens, **shared)
    classifier = Classifier(checkpoint, max_batch_tokens=options.max_batch_tokens, **shared)
    if len(classifier.labels) > (2 if options.task else 1):
        raise ModelError(
            f"{checkpoint.name}: has {len(classifier.labels)} labels, and is no reranker. "
            "Use `padwise classify`; or, if the second of two means relevant, pass --task rerank."
        )
    return classifier
