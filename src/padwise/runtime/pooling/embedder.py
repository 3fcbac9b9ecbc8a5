"""`Embedder`: one vector for each text, as sentence-transformers gives it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.reading import ModelSource
from padwise.errors import ModelError, require_one_of
from padwise.options import with_options
from padwise.runtime.arguments import EngineOptions
from padwise.runtime.model_watch import ModelWatch
from padwise.runtime.pooling.opening import RunnerOptions, open_runner, read_with_own_tokenizer
from padwise.runtime.pooling.readout import Readout
from padwise.runtime.pooling.runner import PooledOutput, warn_of_losses
from padwise.runtime.pooling.sentence_config import SentenceConfig, read_sentence_config
from padwise.runtime.pooling.steps import SENTENCE, TOKENS, FeatureStep, normalized, pooling_step, read_step
from padwise.runtime.pooling.text_settings import TASKS
from padwise.runtime.pooling.unsupported import refusing


@with_options
class Embedder:
    """Embeds texts in flat batches. A loaded model is left as it is, and run as it is at each call.

    >>> Embedder("sentence-transformers/all-MiniLM-L6-v2").embed(["A pad is no text.", "Yes."]).shape
    (2, 384)

    Pooling, dense layers, normalisation, prompts, the chat template and the way to cut a text come from the model's
    sentence-transformers files. A module or a setting there that padwise does not implement is refused. Without those
    files, a model with a [CLS] token gives its vector.

    Args:
        model: A hub id, a path, or a loaded transformers model or `SentenceTransformer`.
        pooling: How token states become one vector: "cls", "mean" or "last". By default the model's own way.
        normalize: Whether to scale each vector to length 1. By default as the model does.
        max_length: The most tokens in a text. A longer one is cut, with a warning. By default the model's own limit.
        max_batch_tokens: The most tokens in one batch: by default 1,024 on a CPU, and 32,768 on a GPU.
        tuned: On a CPU in float32, use padwise's own kernels. Their first use compiles them, in about half a minute.
    """

    def __init__(
        self,
        model: ModelSource,
        pooling: str | None = None,
        *,
        normalize: bool | None = None,
        max_length: int | None = None,
        max_batch_tokens: int | None = None,
        tuned: bool = True,
        **options: Unpack[EngineOptions],
    ) -> None:
        require_one_of("pooling", pooling, ("cls", "mean", "last", None))
        self._pooling, self._normalize = pooling, normalize
        self._options = RunnerOptions(max_length, max_batch_tokens, tuned, options)
        self._watch = ModelWatch(read_with_own_tokenizer(model, options))
        self._watch.refresh(self._open, thoroughly=False)

    def _open(self, checkpoint: Checkpoint) -> None:
        """Make all that depends on the model as it is now."""
        with refusing(checkpoint.name):
            config = read_sentence_config(checkpoint, "SentenceTransformer")
            if self._pooling and config.feature != TOKENS:  # in place of the model's own pooler
                config = replace(config, use="embed", output=(0,), feature=TOKENS)
            steps = _steps(checkpoint, config, self._pooling, self._normalize)
        readout = Readout(checkpoint.name, config.output, config.feature, steps, SENTENCE)
        self._runner = open_runner(checkpoint, config, readout, self._options)
        self.encoder, self.spec = self._runner.encoder, self._runner.encoder.spec
        if len(self._runner.shape) != 1:
            raise ModelError(f"{checkpoint.name}: gives a vector for each token. Pass --pooling (pooling= in Python).")
        self.dimension, self.max_length = self._runner.shape[0], self.encoder.max_length
        self.max_batch_tokens = self._runner.max_batch_tokens
        self.fallback, self.is_batch_invariant = self._runner.fallback, self._runner.is_batch_invariant

    def embed(
        self,
        texts: Iterable[Any],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        task: str | None = None,
    ) -> NDArray[np.float32]:
        """Return an array with a row for each text, in order.

        A text that fails gets a row of NaN. One warning counts those, and another the texts that were cut.

        Args:
            texts: Each is a text, a pair of texts, a chat, or a row such as `{"text": ...}` or `{"input_ids": ...}`.
            prompt: A text to put before each text; in a chat template, the system message.
            prompt_name: The name of one of the model's own prompts, such as "query". With neither, its default prompt
                applies.
            task: "query" or "document", for what sentence-transformers' `encode_query` or `encode_document` gives: the
                model's prompt and length for that task.
        """
        outputs = self.run(texts, prompt=prompt, prompt_name=prompt_name, task=task)
        warn_of_losses(outputs, self.encoder.for_call(prompt, prompt_name, task).max_length)
        failed = np.full(self.dimension, np.nan, np.float32)
        return np.array([failed if each.vector is None else each.vector for each in outputs], np.float32).reshape(
            -1, self.dimension
        )

    def run(
        self,
        texts: Iterable[Any],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        task: str | None = None,
    ) -> list[PooledOutput]:
        """Return each text's vector or error, with its counts of tokens. Gives no warnings.

        Args:
            texts: Each is a text, a pair of texts, a chat, or a row such as `{"text": ...}` or `{"input_ids": ...}`.
            prompt: A text to put before each text; in a chat template, the system message.
            prompt_name: The name of one of the model's own prompts, such as "query". With neither, its default prompt
                applies.
            task: "query" or "document", for what sentence-transformers' `encode_query` or `encode_document` gives: the
                model's prompt and length for that task.
        """
        require_one_of("task", task, (*TASKS, None))
        self._watch.refresh(self._open, thoroughly=True)
        return self._runner.run(texts, self.encoder.for_call(prompt, prompt_name, task))


def _steps(
    checkpoint: Checkpoint, config: SentenceConfig, pooling: str | None, normalize: bool | None
) -> tuple[FeatureStep, ...]:
    modes = ({"last": "lasttoken"}.get(pooling, pooling),) if pooling else None
    steps = [read_step(module, config.files, modes) for module in config.modules]
    if config.feature == TOKENS and not any(step.name == "Pooling" for step in steps):
        if not modes and "cls" not in checkpoint.role_texts:
            raise ModelError(
                f"{checkpoint.name}: does not say how to pool its tokens. "
                "Pass --pooling mean or last (pooling= in Python)."
            )
        place = next((index for index, step in enumerate(steps) if step.reads == SENTENCE), len(steps))
        steps.insert(place, pooling_step(modes or ("cls",)))
    if normalize is False:
        steps = [step for step in steps if (step.name, step.writes) != ("Normalize", SENTENCE)]
    if config.dimension:
        steps.append(FeatureStep("truncate_dim", SENTENCE, SENTENCE, lambda vector, _: vector[: config.dimension]))
    if normalize:
        steps.append(FeatureStep("Normalize", SENTENCE, SENTENCE, lambda vector, _: normalized(vector)))
    return tuple(steps)
