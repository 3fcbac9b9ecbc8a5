"""`Classifier`: a sequence classifier's or a reranker's scores, or a token classifier's entities."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedConfig
from typing_extensions import Unpack

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.heads import Head, read_head
from padwise.checkpoint.reading import ModelSource
from padwise.errors import ModelError, PadwiseError, require_one_of
from padwise.options import with_options
from padwise.runtime.arguments import EngineOptions
from padwise.runtime.model_watch import ModelWatch
from padwise.runtime.pooling.activations import Activation, identity, named_activation, sigmoid, softmax
from padwise.runtime.pooling.entities import AGGREGATIONS, Entity, EntityFinder
from padwise.runtime.pooling.opening import RunnerOptions, open_runner, read_with_own_tokenizer
from padwise.runtime.pooling.readout import Readout
from padwise.runtime.pooling.runner import PooledOutput, warn_of_losses
from padwise.runtime.pooling.sentence_config import SentenceConfig, read_sentence_config
from padwise.runtime.pooling.steps import SCORES, read_step
from padwise.runtime.pooling.tagger import Tagger
from padwise.runtime.pooling.unsupported import refusing

_WINDOW_OVERLAP = 4  # by default, a token classifier's windows share one part in so many


@dataclass(frozen=True)
class Classification:
    """One text's result.

    Attributes:
        label: The label with the highest score. None if the text failed, and for a token classifier.
        scores: One for each of `Classifier.labels`: a softmax, a sigmoid or the logits themselves, as the model's
            config asks.
        logits: The model's raw outputs, in the same order.
        error: Why the text failed. None if it did not.
        entities: What a token classifier marked in the text, in place of scores and logits. None for any other model.
    """

    label: str | None
    scores: list[float]
    logits: list[float]
    error: str | None = None
    entities: list[Entity] | None = None


@with_options
class Classifier:
    """Classifies texts, scores pairs of a query and a document, or finds entities, in flat batches.

    >>> Classifier("distilbert/distilbert-base-uncased-finetuned-sst-2-english").classify(["A fine film."])[0].label
    'POSITIVE'

    A model that sentence-transformers' `CrossEncoder` saved gives what that gives, or is refused. Any other gives what
    transformers' `pipeline` gives.

    Args:
        model: A hub id, a path, or a loaded transformers model or `CrossEncoder`. A loaded model is left as it is, and
            run as it is at each call.
        max_length: The most tokens in a text. A longer one is cut, with a warning. By default the model's own limit.
        aggregation: How a token classifier's labels become entities, as the pipeline's `aggregation_strategy`. By
            default "simple", which joins neighbouring tokens of one kind. "first", "max" and "average" first give each
            word one label, and "none" gives each token as it is.
        stride: How many tokens the windows share in which a token classifier reads a long text. By default a quarter
            of a window. With `max_length` and no `stride`, the text is cut.
        max_batch_tokens: The most tokens in one batch: by default 1,024 on a CPU, and 32,768 on a GPU.
        tuned: On a CPU in float32, use padwise's own kernels. Their first use compiles them, in about half a minute.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        max_length: int | None = None,
        aggregation: str | None = None,
        stride: int | None = None,
        max_batch_tokens: int | None = None,
        tuned: bool = True,
        **options: Unpack[EngineOptions],
    ) -> None:
        require_one_of("aggregation", aggregation, (*AGGREGATIONS, None))
        if stride is not None and (type(stride) is not int or stride < 0):
            raise PadwiseError(f"stride is a number of tokens, not {stride!r}.")
        self._options = RunnerOptions(max_length, max_batch_tokens, tuned, options)
        self._aggregation, self._stride = aggregation, stride
        self._watch = ModelWatch(read_with_own_tokenizer(model, options))
        self._watch.refresh(self._open, thoroughly=False)

    def _open(self, checkpoint: Checkpoint) -> None:
        """Make all that depends on the model as it is now."""
        with refusing(checkpoint.name):
            saved = read_sentence_config(checkpoint, "CrossEncoder")
            steps = tuple(read_step(module, saved.files) for module in saved.modules)
        self.finds_entities = not saved.is_saved and read_head(checkpoint) is Head.TOKEN_CLASSIFIER
        if self.finds_entities:
            saved = replace(saved, use="tag")
        elif self._aggregation is not None or self._stride is not None:
            raise PadwiseError(f"{checkpoint.name}: is no token classifier. Leave aggregation and stride out.")

        readout = Readout(checkpoint.name, saved.output, saved.feature, steps, SCORES)
        self._runner = open_runner(checkpoint, saved, readout, self._options)
        self.encoder, config = self._runner.encoder, self._runner.config
        if len(self._runner.shape) != 1 + self.finds_entities:
            raise ModelError(f"{checkpoint.name}: gives scores of an unexpected shape. Check the class in its config.")
        self.spec, self.max_length = self.encoder.spec, self.encoder.max_length
        self.max_batch_tokens = self._runner.max_batch_tokens
        self.fallback, self.is_batch_invariant = self._runner.fallback, self._runner.is_batch_invariant
        self.labels = _labels(config, self._runner.shape[-1])
        with refusing(checkpoint.name):
            self._activation = _activation(saved, config, len(self.labels))
        self._tagger = None
        if self.finds_entities:
            backend, unk_id = checkpoint.require_backend(), checkpoint.require_tokenizer().unk_token_id
            finder = EntityFinder(backend, unk_id, self.labels, self._aggregation or "simple")
            stride = self._stride
            if stride is None and self._options.max_length is None:
                stride = (self.max_length or 0) // _WINDOW_OVERLAP
            self._tagger = Tagger(self._runner, self.encoder, finder, stride)

    def classify(
        self, texts: Iterable[Any], *, prompt: str | None = None, prompt_name: str | None = None
    ) -> list[Classification]:
        """Return a result for each text, in order. Texts that fail or are cut give a warning.

        Args:
            texts: Each is a text, a pair of texts, a chat, or a row such as `{"text": ...}` or `{"input_ids": ...}`.
            prompt: A text to put before each text or query; in a chat template, the system message.
            prompt_name: The name of one of the model's own prompts. With neither, its default prompt applies.
        """
        outputs = self.run(texts, prompt=prompt, prompt_name=prompt_name)
        warn_of_losses(outputs, self.max_length)
        return list(map(self.read, outputs))

    def run(
        self, texts: Iterable[Any], *, prompt: str | None = None, prompt_name: str | None = None
    ) -> list[PooledOutput]:
        """Return each text's logits or error, with its counts of tokens. Gives no warnings.

        Args:
            texts: Each is a text, a pair of texts, a chat, or a row such as `{"text": ...}` or `{"input_ids": ...}`.
            prompt: A text to put before each text or query; in a chat template, the system message.
            prompt_name: The name of one of the model's own prompts. With neither, its default prompt applies.
        """
        self._watch.refresh(self._open, thoroughly=True)
        encoder = self.encoder.for_call(prompt, prompt_name)
        if self._tagger is None:
            return self._runner.run(texts, encoder)
        if prompt:
            raise PadwiseError("A token classifier takes no prompt, whose tokens would have no span. Leave it out.")
        return self._tagger.run(texts)

    def read(self, outcome: PooledOutput) -> Classification:
        """Turn logits into a label and scores.

        Args:
            outcome: One of the results of `run`.
        """
        if self.finds_entities:
            return Classification(None, [], [], outcome.error, outcome.entities or [])
        if (logits := outcome.vector) is None:
            return Classification(None, [], [], outcome.error)
        return Classification(self.labels[int(logits.argmax())], self._activation(logits).tolist(), logits.tolist())


def _labels(config: PreTrainedConfig, width: int) -> list[str]:
    """Name the labels by the config, or by number for a head that stands outside the model."""
    names: dict[Any, str] = config.id2label if config.id2label and config.num_labels == width else {}
    return [names.get(index, f"LABEL_{index}") for index in range(width)]


def _activation(saved: SentenceConfig, config: PreTrainedConfig, labels: int) -> Activation:
    """Choose the activation as `CrossEncoder` does for a model it saved, or else as transformers' pipeline does."""
    named = (
        saved.activation
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    if named:
        return named_activation(named)
    if saved.is_saved:
        return sigmoid if labels == 1 else identity
    if config.problem_type == "regression":
        return identity
    return sigmoid if labels == 1 or config.problem_type == "multi_label_classification" else softmax
