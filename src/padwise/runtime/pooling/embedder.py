"""`Embedder`: one vector for each text, as sentence-transformers gives it."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from padwise.checkpoint.reading import ModelSource, read_checkpoint
from padwise.encoding.control import AllowControl
from padwise.encoding.record_encoder import RecordEncoder
from padwise.errors import ModelError, PadwiseError, require_one_of
from padwise.records.record import Text
from padwise.runtime.loading import open_model
from padwise.runtime.pooling.runner import PooledOutput, Runner, warn_of_losses
from padwise.runtime.pooling.sentence_config import Dense, read_sentence_config
from padwise.sources import TokenizerSource


def _weighted_mean(states: Tensor, weights: Tensor) -> Tensor:
    return (weights[:, None] @ states)[:, 0] / weights.sum(1, keepdim=True).clamp(min=1e-9)


def _at(states: Tensor, columns: Tensor) -> Tensor:
    return states[torch.arange(len(states), device=states.device), columns]


# From states, [rows, width, size], and a mask of 0.0 and 1.0.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: _at(states, mask.argmax(1)),
    "mean": _weighted_mean,
    "lasttoken": lambda states, mask: _at(states, mask.cumsum(1).argmax(1)),
    "max": lambda states, mask: states.masked_fill(mask[..., None] == 0, -torch.inf).amax(1),
    "mean_sqrt_len_tokens": lambda states, mask: _weighted_mean(states, mask) * mask.sum(1, keepdim=True).sqrt(),
    "weightedmean": lambda states, mask: _weighted_mean(states, mask * torch.ones_like(mask).cumsum(1)),
}


class Embedder:
    """Embeds texts in flat batches. A model that is passed in is left as it is.

    >>> Embedder("sentence-transformers/all-MiniLM-L6-v2").embed(["A pad is no text.", "Yes."]).shape
    (2, 384)

    Pooling, normalisation, prompts and the maximum length come from the model's sentence-transformers files. Without
    them, a model with a [CLS] token gives its vector.

    Args:
        model: A hub id, a path, or a loaded transformers model.
        pooling: How token states become one vector: "cls", "mean" or "last". By default the model's own way.
        normalize: Whether to scale each vector to length 1. By default as the model does.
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
        pooling: str | None = None,
        *,
        normalize: bool | None = None,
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
        require_one_of("pooling", pooling, ("cls", "mean", "last", None))
        checkpoint = read_checkpoint(model, tokenizer=tokenizer, revision=revision, trust_remote_code=trust_remote_code)
        self._config = config = read_sentence_config(checkpoint)
        self._modes = ({"last": "lasttoken"}.get(pooling, pooling),) if pooling else config.modes
        if not self._modes and "cls" not in checkpoint.role_texts:
            raise ModelError(
                f"{checkpoint.name}: does not say how to pool its tokens. "
                "Pass --pooling mean or last (pooling= in Python)."
            )
        if unknown := set(self._modes) - _POOLINGS.keys():
            raise ModelError(f"{checkpoint.name}: padwise has no pooling {unknown.pop()!r}. Pass --pooling.")
        checkpoint.require_backend()
        loaded, self.spec = open_model(checkpoint, "embed", device, dtype)

        steps = [step for step in config.after_pooling if step or normalize is not False]
        if normalize:
            steps.append(None)
        self._after = [_dense(step, loaded.device) if step else torch.nn.functional.normalize for step in steps]
        self._encoder = RecordEncoder(checkpoint, self.spec, allow_control=allow_control)
        limit = max_length if max_length is not None else config.max_length or self.spec.context_length
        self._runner = Runner(checkpoint.name, loaded, self._encoder, self._pool, limit, max_batch_tokens, tuned=tuned)
        self.dimension, self.max_length, self.fallback = self._runner.width, limit, self._runner.fallback

    def embed(
        self, texts: Iterable[Any], *, prompt: str | None = None, prompt_name: str | None = None
    ) -> NDArray[np.float32]:
        """An array with a row for each text, in order.

        A text that fails gets a row of NaN. One warning counts those, and another the texts that were cut.

        Args:
            texts: Each is a text, a pair of texts, or a row of data such as `{"text": ...}` or `{"input_ids": ...}`.
            prompt: A text to put before each text.
            prompt_name: The name of one of the model's own prompts, such as "query". With neither, its default prompt
                applies.
        """
        outputs = self.run(texts, prompt=prompt, prompt_name=prompt_name)
        warn_of_losses(outputs, self.max_length)
        failed = np.full(self.dimension, np.nan, np.float32)
        return np.array([failed if each.vector is None else each.vector for each in outputs], np.float32).reshape(
            -1, self.dimension
        )

    def run(
        self, texts: Iterable[Any], *, prompt: str | None = None, prompt_name: str | None = None
    ) -> list[PooledOutput]:
        """Each text's vector or error, with its counts of tokens. Gives no warnings.

        Args:
            texts: Each is a text, a pair of texts, or a row of data such as `{"text": ...}` or `{"input_ids": ...}`.
            prompt: A text to put before each text.
            prompt_name: The name of one of the model's own prompts, such as "query". With neither, its default prompt
                applies.
        """
        prompt, skipped = self._prompt(prompt, prompt_name), 0
        prepare = partial(self.prepare, prompt=prompt)
        if prompt and not self._config.pools_prompt:
            (tokens,) = self._encoder.tokenize([self._encoder.plan(prepare(Text("")), training=False)])[0]
            skipped = len(self._encoder.frame.prefix) + len(tokens.ids)
        return self._runner.run(texts, prepare, partial(self._pool, skipped=skipped))

    def prepare(self, text: Text, prompt: str | None = None) -> Text:
        """A text as it is tokenized: after its prompt, and in the model's case.

        Args:
            text: A text, with its pair if it has one.
            prompt: A text to put before it. By default the model's default prompt.
        """
        parts = [self._prompt(prompt, None) + text.text, *([] if text.pair is None else [text.pair])]
        return Text(*(part.lower() if self._config.lower_case else part for part in parts))

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        prompts = self._config.prompts
        if prompt is not None or not (name := name or self._config.default_prompt):
            return prompt or ""
        if name not in prompts:
            raise PadwiseError(f"The model has no prompt {name!r}. It has: {', '.join(prompts) or 'none'}.")
        return prompts[name]

    def _pool(self, model: PreTrainedModel, batch: Mapping[str, Tensor], skipped: int = 0) -> Tensor:
        states, mask = model(**batch)[0].float(), batch["attention_mask"].float()
        mask = mask * (mask.cumsum(1) > skipped)
        vectors = torch.cat([_POOLINGS[mode](states, mask) for mode in self._modes or ["cls"]], dim=1)
        for step in self._after:
            vectors = step(vectors)
        return vectors[:, : self._config.dimension]


def _dense(dense: Dense, device: torch.device) -> Callable[[Tensor], Tensor]:
    weights = {name: tensor.float().to(device) for name, tensor in load_file(dense.weights).items()}
    if not hasattr(torch.nn, dense.activation) or not weights.keys() <= {"linear.weight", "linear.bias"}:
        raise ModelError(f"{dense.weights}: is no plain dense layer. Use sentence-transformers for this model.")
    activate = getattr(torch.nn, dense.activation)()
    return lambda x: activate(torch.nn.functional.linear(x, weights["linear.weight"], weights.get("linear.bias")))
