"""Encode an embedder's or a classifier's inputs: with its prompt, its template, and its way to cut them."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from tokenizers import normalizers

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec
from padwise.encoding.example import Example
from padwise.encoding.frame import cut_to_fit
from padwise.encoding.record_encoder import NO_IMAGES_HERE, Form, Plan, RecordEncoder, require_sound
from padwise.encoding.tokenizing.tokens import Tokens
from padwise.errors import ModelError, PadwiseError, RecordError
from padwise.messages.values import TOO_DEEP
from padwise.options import AllowControl
from padwise.records.columns import Fields
from padwise.records.record import (
    Chat,
    Exchange,
    Record,
    Single,
    Text,
    Tokenized,
    has_images,
    is_text_pair,
    without_other_answers,
)
from padwise.records.shapes import to_record
from padwise.runtime.pooling.text_settings import TextSettings
from padwise.runtime.pooling.text_template import PAIR_ROLES, TEXT_ROLES, TextTemplate, as_chat, roles_of

_MOST_ENDINGS = 256


class InputEncoder(RecordEncoder):
    """An encoder with the model's default prompt. `for_call` gives one with another prompt. It needs no torch."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        spec: TokenSpec,
        settings: TextSettings,
        max_length: int | None,
        allow_control: AllowControl,
    ) -> None:
        super().__init__(checkpoint, spec, allow_control=allow_control)
        backend = self.pipeline.backend
        if settings.lower_case:
            own = [backend.normalizer] if backend.normalizer else []
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        self._settings, self._prompt = settings, settings.prompt()
        self._special_ids = set(checkpoint.require_tokenizer().all_special_ids)
        self.cuts_left = (settings.side or checkpoint.require_tokenizer().truncation_side) == "left"
        self._strategy = settings.strategy or ("longest_first" if max_length else None)
        self._task_lengths = {} if max_length else settings.task_lengths
        self._positions = _positions(checkpoint, spec)
        if max_length and max_length > max(self._positions or max_length, spec.context_length or max_length):
            raise PadwiseError(
                f"{checkpoint.name} has {self._positions:,} positions. Lower max_length from {max_length:,}."
            )
        usual = self._within_positions((settings.max_length or spec.context_length) if self._strategy else None)
        self.max_length = usual if max_length is None else max_length
        self._template = _template(checkpoint, settings, self)
        # A reward model would otherwise judge a reply that it has not seen.
        self._may_cut_chats = bool(max_length or settings.max_length or self._template)
        self._endings: dict[str, tuple[int, ...]] = {}

    def for_call(self, prompt: str | None, prompt_name: str | None, task: str | None = None) -> "InputEncoder":
        if task == "query" and self._settings.expands_queries:
            raise ModelError("padwise does not implement this model's query_expansion. Use sentence-transformers.")
        twin = copy.copy(self)
        twin._prompt = self._settings.prompt(prompt, prompt_name, task)
        try:
            require_sound(twin._prompt)
        except RecordError as error:
            raise PadwiseError(f"The prompt cannot be used: {error}.") from error
        if task:
            twin._template = self._template and replace(self._template, task=task)
            twin.max_length = self._within_positions(self._task_lengths.get(task, self.max_length))
        return twin

    @property
    def prompt_length(self) -> int:
        """How many of a sequence's first tokens its pooling may leave out. In a template, none."""
        if not self._prompt or self._template:
            return 0
        plan = self.plan(Text(""))
        ids = super().assemble(plan, self.tokenize([plan])[0], self.max_length).input_ids
        return len(ids) - (bool(ids) and ids[-1] in self._special_ids)

    def plan(self, record: Single, *, training: bool = False) -> Plan:
        if isinstance(record, Exchange):
            record = Text(record.prompt, record.answer)
        if isinstance(record, Tokenized):
            return super().plan(record, training=False)
        if has_images(record):
            raise RecordError(NO_IMAGES_HERE)
        if self._template:
            return self._templated(self._template, record)
        if isinstance(record, Chat):
            if not self.answers_are_chats:
                raise RecordError(_NO_TEXT)
            plan = super().plan(as_chat(record, self._prompt), training=False)
            plan.texts[0].require_whole()
            return plan
        plan = super().plan(replace(record, text=self._prompt + record.text), training=False)
        # The prompt is the developer's own, and may write the model's markers.
        return plan._replace(texts=(self.control.trusting(plan.texts[0], (0, len(self._prompt))), *plan.texts[1:]))

    def assemble(self, plan: Plan, tokens: Sequence[Tokens], limit: int | None = None) -> Example:
        """Build the example, cut as the model's settings say. Raises `RecordError` if they allow no cut that fits."""
        if plan.form is Form.CHAT and self._template:
            example = self._cut_between([], Example(tokens[0].ids), [], limit)
            if limit and len(example.input_ids) == limit and plan.ending:
                example.input_ids[-len(plan.ending) :] = plan.ending[-limit:]
        elif not self.cuts_left and self._strategy in ("longest_first", None):
            example = super().assemble(plan, tokens, limit)
        elif plan.form is Form.FRAMED:
            example = self._cut_texts(plan, tokens, limit)
        else:
            example = self._cut_between(self.frame.prefix, super().assemble(plan, tokens), self.frame.suffix, limit)
        if example.truncated and self._strategy is None:
            raise RecordError(
                f"it has more than {limit:,} tokens, and the model is set to cut nothing. Give max_length"
            )
        if example.truncated and plan.form is Form.CHAT and not self._may_cut_chats:
            raise RecordError(f"the chat has more than {limit:,} tokens. Shorten it, or give max_length to have it cut")
        return example

    def _within_positions(self, length: int | None) -> int | None:
        return min(filter(None, (length, self._positions)), default=None)

    def _templated(self, template: TextTemplate, record: Text | Chat) -> Plan:
        chat = as_chat(record, self._prompt)
        try:
            annotated = template.render(chat)
        except RecursionError as error:
            raise RecordError(TOO_DEEP) from error
        require_sound(annotated.text)
        key = repr([template.task, chat.tools, chat.variables])
        key += repr([each if each["role"] == "system" else {**each, "content": ""} for each in chat.messages])
        if (ending := self._endings.get(key)) is None:
            if isinstance(record, Text):
                template.require_written(roles_of(record))
            if len(self._endings) == _MOST_ENDINGS:
                self._endings.clear()
            ending = self._endings[key] = self._ending(template, chat)
        return Plan(Form.CHAT, (annotated,), ending=ending)

    def _ending(self, template: TextTemplate, chat: Chat) -> tuple[int, ...]:
        """Return the last ids that renderings of different texts share. A cut keeps them, since the last is pooled."""
        if not template.settings.keeps_ending:
            return ()
        renderings = [template.with_filler(chat, filler) for filler in ("0", "1 2 3 4")]
        first, second = (each.ids[::-1] for each in self.pipeline.tokenize(renderings))
        shared = [one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
        return tuple(shared[::-1]) if len(shared) < min(len(first), len(second)) else ()

    def _cut_texts(self, plan: Plan, tokens: Sequence[Tokens], limit: int | None) -> Example:
        whole = super().assemble(plan, tokens)
        if limit is None or (excess := len(whole.input_ids) - limit) <= 0:
            return whole
        step = -1 if self.cuts_left else 1
        texts = [each.ids[::step] for each in tokens]
        if self._strategy in ("only_first", "only_second"):
            which = int(self._strategy == "only_second")
            if which >= len(texts) or len(texts[which]) <= excess:
                raise RecordError(
                    f"it does not fit in {limit:,} tokens by the model's {self._strategy} cut. Shorten it"
                )
            texts[which] = texts[which][:-excess]
        elif (room := sum(map(len, texts)) - excess) >= len(texts):
            texts = cut_to_fit(texts, room)
        example = super().assemble(plan, [Tokens(ids[::step], list) for ids in texts], limit)
        return replace(example, truncated=len(whole.input_ids) - len(example.input_ids))

    def _cut_between(self, prefix: list[int], whole: Example, suffix: list[int], limit: int | None) -> Example:
        """Take tokens off one side, inside `prefix` and `suffix` if the example has those."""
        ids = whole.input_ids
        if limit is None or (excess := len(ids) - limit) <= 0:
            return whole
        if self.cuts_left:
            start = len(prefix) if len(prefix) < limit and ids[: len(prefix)] == prefix else 0
        else:
            start = limit - (len(suffix) if len(suffix) < limit and ids[len(ids) - len(suffix) :] == suffix else 0)

        def cut(values: list[int]) -> list[int]:
            return values[:start] + values[start + excess :]

        return Example(cut(ids), whole.token_type_ids and cut(whole.token_type_ids), truncated=excess)


_NO_TEXT = "it is neither a text nor a pair of texts. Name its column with --text-field"


def as_record(given: Any) -> Single:
    """Make a record of a text, a pair of texts, a chat or a row of data."""
    record = Text(*given) if is_text_pair(given) else given if isinstance(given, Record) else to_record(given, Fields())
    if not isinstance(record := without_other_answers(record), Single):
        raise RecordError(_NO_TEXT)
    return record


def _positions(checkpoint: Checkpoint, spec: TokenSpec) -> int | None:
    """Return the length past which the model cannot run at all, if there is one."""
    table = getattr(checkpoint.config, "max_position_embeddings", None)
    return table - spec.position_offset if table and spec.architecture.has_absolute_positions else None


def _template(checkpoint: Checkpoint, text: TextSettings, encoder: RecordEncoder) -> TextTemplate | None:
    if (settings := text.template) is None:
        return None
    if checkpoint.template is None:
        raise ModelError(
            f"{checkpoint.name}: puts its texts through a chat template, and has none. Restore its chat_template.jinja."
        )
    template = TextTemplate(checkpoint.template, settings, encoder.control)
    if settings.has_parts is None and not (template.writes(TEXT_ROLES) or template.writes(PAIR_ROLES)):
        return replace(template, settings=replace(settings, has_parts=True))
    return template
