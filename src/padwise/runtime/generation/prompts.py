"""Prompts as a model's ids, and its ids as text."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec
from padwise.encoding.detokenizer import TextStream
from padwise.encoding.record_encoder import RecordEncoder
from padwise.encoding.replies.stream import ReplyStream
from padwise.encoding.tokenizing.tokens import MANY_TOKENS
from padwise.errors import ModelError, RecordError, TemplateError
from padwise.messages.message import call_ids_in
from padwise.options import AllowControl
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
    as_chat,
    sequences_of,
    size_of,
)
from padwise.records.shapes import to_record
from padwise.runtime.generation.request import SamplingParams

_HEADER_TOKENS = 32  # more than any template puts before a reply


class ChatFacts(NamedTuple):
    """What the answer's parser needs to know of a chat."""

    tools: Sequence[Any] | None
    call_ids: frozenset[str]

    @classmethod
    def of(cls, chat: Chat) -> "ChatFacts":
        return cls(chat.tools, call_ids_in(chat.messages))


@dataclass(frozen=True)
class EncodedPrompt:
    ids: list[int]
    chat: ChatFacts | None


class PromptCodec:
    """A converter between prompts, ids and text. Without a tokenizer, prompts are ids and there is no text."""

    def __init__(
        self, checkpoint: Checkpoint, spec: TokenSpec, allow_control: AllowControl, use_template: bool
    ) -> None:
        self._rows, self._problem = spec.embedding_rows or 0, checkpoint.backend_problem
        self._encoder = self.unk_id = self.is_spare = None
        self._is_decoder = spec.architecture.kind == "decoder"
        self._specials: dict[str, int] = {}
        self._headers: tuple[str, ...] = ()  # after which a reply begins, without their spaces
        if checkpoint.backend is not None:
            self._specials = {text: token.id for text, token in checkpoint.added_tokens.items() if token.special}
            if checkpoint.chat_format:
                headers = ("".join(each.text.split()) for each in checkpoint.chat_format.headers.values())
                self._headers = tuple(filter(None, headers))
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

    def text_after(self, prompt: list[int], stops: Sequence[str]) -> TextStream:
        """Start an answer's text. A completion goes on from its prompt, so it may open with a space. A reply is new."""
        is_new_text = not self._is_decoder or self._opens_reply(prompt)
        return TextStream(self.decode, stops, () if is_new_text else prompt, self._specials)

    def _opens_reply(self, prompt: list[int]) -> bool:
        if not self._encoder or not self._headers:
            return False
        ending = self._encoder.pipeline.backend.decode(prompt[-_HEADER_TOKENS:], skip_special_tokens=False)
        return "".join(ending.split()).endswith(self._headers)

    def reply_to(self, prompt: EncodedPrompt, settings: SamplingParams) -> ReplyStream | None:
        """Start to parse the answer to a chat. An answer that cannot be parsed still has its text."""
        if prompt.chat is None or self._encoder is None:
            return None
        tools, taken = prompt.chat
        with suppress(TemplateError, ModelError):
            return self._encoder.replies.stream(
                tools,
                prompt.ids,
                taken_ids=taken,
                stops=settings.stop,
                stop_ids=settings.stop_ids,
                keeps_all_tokens=False,
            )
        return None

    def encode(self, prompt: Any) -> EncodedPrompt:
        """Raises `RecordError` if the prompt cannot be run."""
        if isinstance(prompt, EncodedPrompt):
            return prompt
        record = _unanswered(as_record(prompt))
        chat = as_chat(record) if isinstance(record, Exchange) and self.answers_are_chats else record
        return EncodedPrompt(self._ids_of(record), ChatFacts.of(chat) if isinstance(chat, Chat) else None)

    def _ids_of(self, record: Text | Exchange | Chat | Tokenized) -> list[int]:
        if isinstance(record, Tokenized):
            ids = record.input_ids
        elif self._encoder is None:
            raise RecordError(f"it is text, and {self._problem}. Pass tokenizer=, or give ids")
        else:
            plan = self._encoder.plan(record, training=False)
            plan.texts[0].require_whole()
            is_empty = isinstance(record, Text | Exchange) and not size_of(record)
            context = self._encoder.spec.context_length
            example = self._encoder.example(plan, context and context + MANY_TOKENS)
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


def as_record(prompt: Any) -> Record:
    if isinstance(prompt, Record):
        return prompt
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(prompt, list | tuple) and all(isinstance(each, Integral) for each in prompt):
        return Tokenized(list(map(int, prompt)))
    if not isinstance(prompt, str | list | tuple | Mapping):
        raise RecordError(f"the prompt is {prompt!r:.40}, and should be a text, a list of messages or a list of ids")
    return to_record(list(prompt) if isinstance(prompt, tuple) else prompt, Fields())


def _unanswered(record: Record) -> Text | Exchange | Chat | Tokenized:
    """Make a prompt of a row of training data, by leaving out its last answer."""
    match record:
        case Packed():
            raise RecordError("it is several packed sequences. Give one prompt a row")
        case Preference() | Group():
            return _unanswered(sequences_of(record)[0])
        case Tokenized(rollout=rollout, stored=stored) if rollout and stored:
            return Tokenized(record.input_ids[: sum(stored["attention_mask"][: rollout.prompt_width])])
        case Exchange():
            return replace(record, answer=None)
        case Chat(messages):
            asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
            if not any(message.get("content") for message in asked):
                raise RecordError("the prompt is empty. Give it a message from the user")
            return replace(record, messages=asked, add_generation_prompt=True)
    return record
