"""One loaded model, with the batcher that suits it."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from fastapi import Request

from padwise.checkpoint.checkpoint import ROLES, Checkpoint
from padwise.checkpoint.heads import Head
from padwise.checkpoint.sentence_modules import MODULES
from padwise.checkpoint.settings import generation_setting
from padwise.checkpoint.spec import build_spec
from padwise.encoding.record_encoder import RecordEncoder
from padwise.errors import ModelError, PadwiseError
from padwise.options import AllowControl
from padwise.records.record import Text
from padwise.runtime.generation.generator import Generator
from padwise.runtime.pooling.classifier import Classifier
from padwise.runtime.pooling.embedder import Embedder
from padwise.runtime.pooling.runner import PooledOutput
from padwise.server.batchers.continuous import ContinuousBatcher
from padwise.server.batchers.dynamic import DynamicBatcher
from padwise.server.lanes.lanes import Lanes
from padwise.server.metrics import Metrics
from padwise.server.wire.served_model import ServedModel, ServedTask

_CPU_STEP_TOKENS = 128


@dataclass(frozen=True)
class ServiceOptions:
    task: ServedTask | None
    pooling: str | None
    max_batch_size: int
    max_batch_tokens: int | None
    batch_wait: float  # seconds
    cache_gb: float | None
    device: str | None
    dtype: str | None
    allow_control: AllowControl


class Service:
    def __init__(self, checkpoint: Checkpoint, name: str, options: ServiceOptions, most_characters: int) -> None:
        checkpoint.require_backend()
        self.started, self.metrics, self.tokenizer_info = int(time.time()), Metrics(), _tokenizer_info(checkpoint)
        task = options.task or ("embed" if options.pooling else _usual_task(checkpoint))
        if options.pooling and task != "embed":
            raise PadwiseError(f"--pooling is for embeddings, and --task is {task}. Leave one of them out.")
        # One thread loads and runs the model: a second would start a pool of its own, and the two slow each other.
        thread = ThreadPoolExecutor(1)
        engine = thread.submit(_engine, checkpoint, task, options).result()
        roles = {text: checkpoint.id_of(text) for text in checkpoint.role_texts.values()}
        self.model = ServedModel(
            name,
            task,
            RecordEncoder(checkpoint, engine.spec, allow_control=options.allow_control),
            engine.max_length,
            most_characters,
            frozenset(re.findall(r"\w+", checkpoint.template.text if checkpoint.template else "")),
            {text: token_id for text, token_id in roles.items() if token_id is not None},
            **_for_task(checkpoint, engine),
        )
        self.lanes = Lanes(self.model)
        for encoder in filter(None, (self.model.encoder, self.model.input_encoder)):
            _warm_up(encoder)
        self.continuous = self.dynamic = None
        if task == "generate":
            self.continuous = ContinuousBatcher(engine, thread, self.metrics)
        else:
            run = engine.run if task == "embed" else partial(_scores, engine)
            self.dynamic = DynamicBatcher(run, thread, self.metrics, engine.max_batch_tokens, options.batch_wait)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def _tokenizer_info(checkpoint: Checkpoint) -> dict[str, str | None]:
    """Describe the tokenizer with vLLM's keys."""
    return {
        "tokenizer_class": type(checkpoint.tokenizer).__name__,
        **{f"{role}_token": checkpoint.role_texts.get(role) for role in ROLES},
        "chat_template": checkpoint.template.text if checkpoint.template else None,
    }


def _for_task(checkpoint: Checkpoint, engine: Any) -> dict[str, Any]:
    if isinstance(engine, Generator):
        # Where the model's config is silent, transformers keeps 50 tokens, and OpenAI's API all of them.
        configured = generation_setting(checkpoint, "top_k")
        is_silent = not configured or configured.value is None
        return {
            "sampling": replace(engine.defaults, top_k=0) if is_silent else engine.defaults,
            "search": engine.search,
        }
    return {"input_encoder": engine.encoder, "dimension": getattr(engine, "dimension", None)}


def _warm_up(encoder: RecordEncoder) -> None:
    """Have the vocabulary copied now. Left to the first text that spells a control token, that stalls all requests."""
    with suppress(Exception):  # a request that needs the copy is told why there is none
        encoder.tokenize([encoder.plan(Text(" ".join(encoder.control.ids)), training=False)])


def _scores(classifier: Classifier, records: list[Any]) -> list[PooledOutput]:
    """Run the classifier, and give scores in place of logits."""
    return [
        each if each.error else replace(each, vector=np.array(classifier.read(each).scores, np.float32))
        for each in classifier.run(records)
    ]


def _usual_task(checkpoint: Checkpoint) -> ServedTask:
    architecture, files = build_spec(checkpoint).architecture, checkpoint.files
    if architecture.head is Head.TOKEN_CLASSIFIER:
        raise _no_route_for_entities(checkpoint)
    is_cross_encoder = checkpoint.sentence_modules.model_type == "CrossEncoder"
    if architecture.head is Head.SEQUENCE_CLASSIFIER or is_cross_encoder:
        return "rerank"
    return "generate" if architecture.generates and MODULES not in files.paths else "embed"


def _no_route_for_entities(checkpoint: Checkpoint) -> ModelError:
    return ModelError(
        f"{checkpoint.name}: is a token classifier, and the server has no route for entities. Use `padwise classify`."
    )


def _engine(checkpoint: Checkpoint, task: ServedTask, options: ServiceOptions) -> Any:
    shared: dict[str, Any] = {"device": options.device, "dtype": options.dtype, "allow_control": options.allow_control}
    if task == "generate":
        # A newcomer waits for the step that is running. On a CPU, a longer one is no quicker for each token.
        if options.device == "cpu" if options.device else not torch.cuda.is_available():
            shared["max_step_tokens"] = max(_CPU_STEP_TOKENS, 2 * options.max_batch_size)
        return Generator(checkpoint, options.max_batch_size, cache_gb=options.cache_gb, **shared)
    if task == "embed":
        return Embedder(checkpoint, options.pooling, max_batch_tokens=options.max_batch_tokens, **shared)
    classifier = Classifier(checkpoint, max_batch_tokens=options.max_batch_tokens, **shared)
    if classifier.finds_entities:
        raise _no_route_for_entities(checkpoint)
    if len(classifier.labels) > (2 if options.task else 1):
        raise ModelError(
            f"{checkpoint.name}: has {len(classifier.labels)} labels, and is no reranker. "
            "Use `padwise classify`; or, if the second of two means relevant, pass --task rerank."
        )
    return classifier
