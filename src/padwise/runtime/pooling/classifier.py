"""`Classifier`: a sequence classifier's or a reranker's scores."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig

from padwise.checkpoint.reading import ModelSource, read_checkpoint
from padwise.encoding.control import AllowControl
from padwise.encoding.record_encoder import RecordEncoder
from padwise.runtime.loading import open_model
from padwise.runtime.pooling.runner import PooledOutput, Runner, warn_of_losses
from padwise.sources import TokenizerSource


@dataclass(frozen=True)
class Classification:
    """One text's result.

    Attributes:
        label: The label with the highest score. None if the text failed.
        scores: One for each of `Classifier.labels`: a softmax, a sigmoid or the logits themselves, as the model's
            config asks.
        logits: The model's raw outputs, in the same order.
        error: Why the text failed. None if it did not.
    """

    label: str | None
    scores: list[float]
    logits: list[float]
    error: str | None = None


class Classifier:
    """Classifies texts, or scores pairs of a query and a document, in flat batches.

    >>> Classifier("distilbert/distilbert-base-uncased-finetuned-sst-2-english").classify(["A fine film."])[0].label
    'POSITIVE'

    Args:
        model: A hub id, a path, or a loaded transformers model.
        max_length: The most tokens in a text. A longer one is cut, with a warning. By default the model's own limit.
        max_batch_tokens: The most tokens in one batch. Raise it on a GPU.
        device: Where to run, such as "cuda:1". By default a loaded model's own device, or else CUDA if there is any.
        dtype: "float32", "bfloat16" or "float16", or the torch dtype. By default float32 on a CPU, and the model's own
            on a GPU. In 16 bits, rounding depends on the batch.
        tuned: On a CPU in float32, use padwise's own kernels. Their first use compiles them, in about half a minute.
        allow_control: Control tokens that content may write by spelling them, or "all" for text that is already
            rendered. By default such text is encoded as ordinary text.
        tokenizer: A hub id, a path or a loaded tokenizer, to use in place of the model's own.
        revision: The branch, tag or commit of a hub model.
        trust_remote_code: Run Python code that comes with the model. Without this, none runs.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        max_length: int | None = None,
        max_batch_tokens: int = 1024,
        device: str | None = None,
        dtype: str | torch.dtype | None = None,
        tuned: bool = True,
        allow_control: AllowControl = None,
        tokenizer: TokenizerSource | None = None,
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
        """A result for each text, in order. Texts that fail or are cut give a warning.

        Args:
            texts: Each is a text, a pair of texts, or a row of data such as `{"text": ...}` or `{"input_ids": ...}`.
        """
        outputs = self.run(texts)
        warn_of_losses(outputs, self.max_length)
        return list(map(self.read, outputs))

    def run(self, texts: Iterable[Any]) -> list[PooledOutput]:
        """Each text's logits or error, with its counts of tokens. Gives no warnings.

        Args:
            texts: Each is a text, a pair of texts, or a row of data such as `{"text": ...}` or `{"input_ids": ...}`.
        """
        return self._runner.run(texts)

    def read(self, outcome: PooledOutput) -> Classification:
        """Turn logits into a label and scores.

        Args:
            outcome: One of the results of `run`.
        """
        if outcome.vector is None:
            return Classification(None, [], [], outcome.error)
        logits = torch.from_numpy(outcome.vector)
        return Classification(self.labels[int(logits.argmax())], self._activation(logits).tolist(), logits.tolist())


def _activation(config: PreTrainedConfig) -> torch.nn.Module:
    """As transformers' pipeline chooses it, unless a reranker's config asks for its logits as they are."""
    named = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
    named = named or getattr(config, "sbert_ce_default_activation_function", None) or ""
    if config.problem_type == "regression" or named.endswith("Identity"):
        return torch.nn.Identity()
    is_independent = config.num_labels == 1 or config.problem_type == "multi_label_classification"
    return torch.nn.Sigmoid() if is_independent else torch.nn.Softmax(dim=-1)
