"""`Classifier`: a sequence classifier's or a reranker's scores."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from padwise.checkpoint.reading import read_checkpoint
from padwise.encoding.control import AllowControl
from padwise.encoding.record_encoder import RecordEncoder
from padwise.runtime.loading import open_model
from padwise.runtime.pooling.runner import PooledOutput, Runner, warn_of_losses


@dataclass(frozen=True)
class Classification:
    label: str | None  # the one with the highest score; None if the text failed
    scores: list[float]  # in the order of `Classifier.labels`
    logits: list[float]
    error: str | None = None


class Classifier:
    """Classifies texts, or scores pairs of a query and a document, in flat batches.

    >>> Classifier("distilbert/distilbert-base-uncased-finetuned-sst-2-english").classify(["A fine film."])[0].label
    'POSITIVE'
    """

    def __init__(
        self,
        model: Any,
        *,
        max_length: int | None = None,
        max_batch_tokens: int = 1024,
        device: str | None = None,
        dtype: Any = None,
        tuned: bool = True,
        allow_control: AllowControl = None,
        tokenizer: Any = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        checkpoint = read_checkpoint(model, tokenizer=tokenizer, revision=revision, trust_remote_code=trust_remote_code)
        checkpoint.require_backend()
        loaded, self.spec = open_model(checkpoint, "classify", device, dtype)
        self._activation = _activation(loaded.config)
        self.labels: list[str] = [loaded.config.id2label[index] for index in range(loaded.config.num_labels)]
        self.max_length = self.spec.context_length if max_length is None else max_length
        encoder = RecordEncoder(checkpoint, self.spec, allow_control=allow_control)
        self._runner = Runner(
            checkpoint.name,
            loaded,
            encoder,
            lambda model, batch: model(**batch).logits,
            self.max_length,
            max_batch_tokens,
            tuned=tuned,
        )
        self.fallback = self._runner.fallback

    def classify(self, texts: Iterable[Any]) -> list[Classification]:
        """Each is a text or a pair of texts. Those that fail or are cut give a warning."""
        outputs = self.run(texts)
        warn_of_losses(outputs, self.max_length)
        return list(map(self.read, outputs))

    def run(self, texts: Iterable[Any]) -> list[PooledOutput]:
        """Each text's logits or error, with its counts of tokens. Gives no warnings."""
        return self._runner.run(texts)

    def read(self, outcome: PooledOutput) -> Classification:
        if outcome.vector is None:
            return Classification(None, [], [], outcome.error)
        logits = torch.from_numpy(outcome.vector)
        return Classification(self.labels[int(logits.argmax())], self._activation(logits).tolist(), logits.tolist())


def _activation(config: Any) -> torch.nn.Module:
    """As transformers' pipeline chooses it, unless a reranker's config asks for its logits as they are."""
    named = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
    named = named or getattr(config, "sbert_ce_default_activation_function", None) or ""
    if config.problem_type == "regression" or named.endswith("Identity"):
        return torch.nn.Identity()
    is_independent = config.num_labels == 1 or config.problem_type == "multi_label_classification"
    return torch.nn.Sigmoid() if is_independent else torch.nn.Softmax(dim=-1)
