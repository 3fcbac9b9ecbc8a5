"""All that reading a body and writing an answer need to know of the model."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from tokenizers import Tokenizer

from padwise.encoding.record_encoder import RecordEncoder
from padwise.encoding.spelling import token_bytes
from padwise.errors import TemplateError
from padwise.runtime.generation.request import SamplingParams
from padwise.server.api_error import ApiError

ServedTask = Literal["generate", "embed", "rerank"]

_ROUTES = {"generate": "/v1/chat/completions and /v1/completions", "embed": "/v1/embeddings", "rerank": "/v1/rerank"}


@dataclass(frozen=True)
class ServedModel:
    """The model's tokenizer and limits, which are pickled for the worker processes."""

    name: str
    task: ServedTask
    encoder: RecordEncoder
    max_length: int | None
    most_characters: int
    template_words: frozenset[str]
    role_ids: Mapping[str, int]  # by their text, the tokens that /tokenizer_info names
    sampling: SamplingParams = field(default_factory=SamplingParams)  # for what a request leaves out
    search: str | None = None  # a setting such as "num_beams=4", under which a request must give a temperature
    dimension: int | None = None
    input_encoder: RecordEncoder | None = None  # an embedder's or a reranker's own, with its prompt and template
    _spellings: dict[int, bytes] = field(default_factory=dict)

    @property
    def routes(self) -> str:
        return _ROUTES[self.task]

    @property
    def backend(self) -> Tokenizer:
        return self.encoder.pipeline.backend

    @property
    def is_decoder(self) -> bool:
        return self.encoder.spec.architecture.kind == "decoder"

    @property
    def has_reasoning(self) -> bool:
        with suppress(TemplateError):
            return self.encoder.replies.syntax.reasoning is not None
        return False

    def spell(self, token_id: int) -> bytes:
        if token_id not in self._spellings:
            self._spellings[token_id] = token_bytes(self.backend, token_id)
        return self._spellings[token_id]

    def require(self, name: str | None, task: ServedTask | None = None) -> None:
        if name not in (None, self.name):
            message = f"This server has no model {name!r:.80}. Ask for {self.name!r}."
            raise ApiError(message, status=404, param="model", code="model_not_found")
        if task not in (None, self.task):
            raise ApiError(f"{self.name} is not served to {task}. Use {self.routes}.", param="model")
