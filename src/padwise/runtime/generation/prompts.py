"""What a model's files say about generating, and prompts as its ids."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec
from padwise.encoding.control import AllowControl
from padwise.encoding.record_encoder import RecordEncoder
from padwise.encoding.tokenizing.tokens import MANY_TOKENS
from padwise.errors import ModelError, PadwiseWarning, RecordError
from padwise.records.columns import Fields
from padwise.records.record import (
    Chat,
    Exchange,
    Group,
    Packed,
    Preference,
    Record,
    Text,
    Tokenized,
    sequences_of,
    size_of,
)
from padwise.records.shapes import to_record
from padwise.runtime.generation.request import SAMPLING_PARAM_NAMES, SamplingParams

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


# What a generation config can ask for and we do not do, with the values that ask for nothing.
_UNSUPPORTED = {
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "typical_p": 1,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "exponential_decay_length_penalty": None,
    "forced_eos_token_id": None,
    "encoder_no_repeat_ngram_size": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}


def default_sampling_params(config: "PreTrainedConfig", checkpoint: Checkpoint, spec: TokenSpec) -> SamplingParams:
    """From a generation config. Where it is silent, they are transformers' own, except that nothing stops at 20."""
    unsupported = _UNSUPPORTED | ({"forced_bos_token_id": None} if spec.architecture.kind == "decoder" else {})
    if ignored := [name for name, plain in unsupported.items() if getattr(config, name, None) not in (None, plain)]:
        _warn(f"The generation config sets {', '.join(ignored)}, which padwise does not apply.")
    given = {name: getattr(config, name, None) for name in SAMPLING_PARAM_NAMES} | {"stop": config.stop_strings}
    if given["top_k"] == -1:  # vLLM's way to keep all
        given["top_k"] = 0
    given["stop_ids"] = list(spec.effective_stop_ids)
    for token_id in spec.effective_stop_ids:
        if token_id not in spec.stop_ids:
            token = checkpoint.text_of(token_id)
            _warn(f"{token} ends the model's output and is not among its stop ids. Stopping on it too.")
    try:
        settings = SamplingParams(temperature=1.0, top_k=50).changed(given)
    except RecordError as error:
        raise ModelError(f"{checkpoint.name}: in its generation config, {error}.") from error
    return settings if config.do_sample else replace(settings, temperature=0.0)


def warn_if_greedy(chosen: SamplingParams, given: Mapping[str, Any]) -> None:
    idle = [name for name in ("top_k", "top_p", "min_p") if given.get(name) is not None]
    if idle and chosen.temperature == 0 and given.get("temperature") is None:
        _warn(f"The model's generation config is greedy, so {idle[0]} does nothing. Give a temperature too.")


def _warn(message: str) -> None:
    warnings.warn(message, PadwiseWarning, stacklevel=5)


class PromptCodec:
    """Between prompts, ids and text. Without a tokenizer, prompts are ids and there is no text."""

    def __init__(
        self, checkpoint: Checkpoint, spec: TokenSpec, allow_control: AllowControl, use_template: bool
    ) -> None:
        self._rows, self._problem = spec.embedding_rows or 0, checkpoint.backend_problem
        self._encoder = self.unk_id = self.is_spare = None
        if checkpoint.backend is not None:
            self._encoder = RecordEncoder(checkpoint, spec, allow_control=allow_control, use_template=use_template)
            self.unk_id = self._encoder.pipeline.unk_id
            self.is_spare = ~np.isin(
                np.arange(self._rows), [*checkpoint.backend.get_vocab().values(), *spec.effective_stop_ids]
            )

    @property
    def answers_are_chats(self) -> bool:
        return self._encoder is not None and self._encoder.answers_are_chats

    def decode(self, ids: list[int]) -> str:
        return self._encoder.pipeline.backend.decode(ids, skip_special_tokens=True) if self._encoder else ""

    def encode(self, prompt: Any) -> list[int]:
        """Raises `RecordError`."""
        record = _unanswered(_as_record(prompt))
        if isinstance(record, Tokenized):
            ids = record.input_ids
        elif self._encoder is None:
            raise RecordError(f"it is text, and {self._problem}. Pass tokenizer=, or give ids")
        else:
            plan = self._encoder.plan(record, training=False)
            for fault in plan.texts[0].faults:
                _warn(f"The chat template {fault}.")
            is_empty = isinstance(record, Text | Exchange) and not size_of(record)
            context = self._encoder.spec.context_length
            example = self._encoder.assemble(plan, self._encoder.tokenize([plan])[0], context and context + MANY_TOKENS)
            ids = [] if is_empty else example.input_ids
            if example.truncated:  # far too many to hold on to
                length = len(ids) + example.truncated
                raise RecordError(f"the prompt has {length:,} tokens, and the context is {context:,}. Shorten it")
        if not ids:
            raise RecordError("the prompt is empty. Give it some text")
        if wrong := [each for each in ids if not 0 <= each < self._rows]:
            raise RecordError(
                f"the prompt has the id {wrong[0]}, outside 0 to {self._rows - 1}. Encode it for this model"
            )
        return ids


def _as_record(prompt: Any) -> Record:
    if isinstance(prompt, Record):
        return prompt
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(prompt, list | tuple) and all(isinstance(each, Integral) for each in prompt):
        return Tokenized(list(map(int, prompt)))
    if not isinstance(prompt, str | list | tuple | Mapping):
        raise RecordError(f"the prompt is {prompt!r:.40}, and should be a text, a list of messages or a list of ids")
    return to_record(list(prompt) if isinstance(prompt, tuple) else prompt, Fields())


def _unanswered(record: Record) -> Text | Exchange | Chat | Tokenized:
    """A row of training data as a prompt: without its last answer."""
    match record:
        case Packed():
            raise RecordError("it is several packed sequences. Give one prompt a row")
        case Preference() | Group():
            return _unanswered(sequences_of(record)[0])
        case Exchange():
            return replace(record, answer=None)
        case Chat(messages):
            asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
            if not any(message.get("content") for message in asked):
                raise RecordError("the prompt is empty. Give it a message from the user")
            return replace(record, messages=asked, add_generation_prompt=True)
    return record
