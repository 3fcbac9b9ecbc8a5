"""The ids that training gives a text or a chat, with which a server's are compared."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property

from tokenizers import Tokenizer

from padwise.audit.measure.samples import SampleChat
from padwise.audit.measure.server.client import Prompt
from padwise.checkpoint.chat.format import ChatFormat
from padwise.checkpoint.chat.template import ChatTemplate
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.copying import fresh_backend
from padwise.checkpoint.spec import TokenSpec
from padwise.checkpoint.vocabulary import saved_pipeline
from padwise.encoding.annotated_text import AnnotatedText
from padwise.encoding.chat.losses import PieceKind
from padwise.encoding.chat.renderer import ChatRenderer, chat_renderer
from padwise.encoding.record_encoder import Form, Plan, RecordEncoder
from padwise.errors import RecordError
from padwise.messages.message import is_text_part
from padwise.messages.normaliser import Normaliser
from padwise.records.record import Chat, Text


@dataclass(frozen=True)
class Expected:
    text: str
    ids: list[int]
    lengths: tuple[int, ...]  # also with the BOS that padwise gives a chat whose template has none


class TrainingView:
    def __init__(self, checkpoint: Checkpoint, spec: TokenSpec) -> None:
        self.checkpoint, self.spec, self.encoder = checkpoint, spec, RecordEncoder(checkpoint, spec)
        self._backend = self.encoder.pipeline.backend
        self._other_days: list[ChatRenderer] = []
        self._prints_time = False
        template, chat = checkpoint.template, checkpoint.chat_format
        if template and chat and "strftime_now" in template.whole_text:
            self._allow_for_clocks(template, chat)

    def readings(self, prompt: Prompt) -> list[Expected]:
        """List each right encoding, transformers' first. Raise `RecordError` if training gives none."""
        if isinstance(prompt, str):
            plan = self.encoder.plan(Text(prompt), training=False)
            return self._of(plan.texts[0], Form.FRAMED)
        chat = self._as_record(prompt)
        rendered = self.encoder.plan(chat, training=False).texts[0]
        # A server may make up a way to render these, and training has none to hold it against.
        for part in (PieceKind.TOOL.value, PieceKind.CALL.value, "system messages"):
            if part in rendered.left_out:
                raise RecordError(f"the model's template has no place for {part}")
        renderings = [rendered, *(renderer.render(chat)[0] for renderer in self._other_days)]
        return [reading for each in renderings for reading in self._of(each, Form.CHAT)]

    def decode(self, ids: list[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=skip_special_tokens)
        return text

    def saved_ids(self, text: str, *, is_framed: bool) -> list[int] | None:
        """Encode with tokenizer.json as it is written, since transformers may build another pipeline from it."""
        return None if self._saved is None else list(self._saved.encode(text, add_special_tokens=is_framed).ids)

    @cached_property
    def _saved(self) -> Tokenizer | None:
        saved = saved_pipeline(self.checkpoint.tokenizer_files)
        return fresh_backend(saved) if saved else None

    def is_control(self, token_id: int) -> bool:
        return token_id in self.encoder.control.ids.values()

    @property
    def end_ids(self) -> set[int]:
        """Every id that the model's files give for the end of a text or a reply."""
        roles = (self.spec.eos, self.spec.sep)
        return {*self.spec.effective_stop_ids, *self.encoder.frame.suffix, *(role.id for role in roles if role)}

    def _as_record(self, chat: SampleChat) -> Chat:
        if isinstance(self.checkpoint.chat, Exception):
            raise RecordError("the model's chat template fails")
        if self._prints_time:
            raise RecordError("the model's template prints the time of day")
        for content in (message.get("content") for message in chat.messages):
            has_text_parts = isinstance(content, list) and all(map(is_text_part, content))
            if not (isinstance(content, str | None) or has_text_parts):
                raise RecordError("padwise sends a server only text, and a message has something else")
        normaliser = Normaliser()
        messages = normaliser.messages(chat.messages, "messages")
        return Chat(messages, normaliser.tools(chat.tools), add_generation_prompt=True)

    def _of(self, annotated: AnnotatedText, form: Form) -> list[Expected]:
        """List a text's encodings: a control token that content spells may be parsed, as transformers does, or not."""
        tokenizer = self.checkpoint.require_tokenizer()
        readings = [tokenizer.encode(annotated.text, add_special_tokens=form is Form.FRAMED, verbose=False)]
        plan = Plan(form, (annotated,))
        tokens = self.encoder.tokenize([plan])[0]
        if annotated.spelled:
            readings.append(tokens[0].ids if form is Form.CHAT else self.encoder.assemble(plan, tokens).input_ids)
        return [Expected(annotated.text, ids, (len(ids), self.encoder.length(plan, tokens))) for ids in readings]

    def _allow_for_clocks(self, template: ChatTemplate, chat: ChatFormat) -> None:
        """Also render chats as of yesterday and tomorrow, since the server may be in another time zone."""

        def renderer_at(moment: datetime) -> ChatRenderer:
            dated = replace(template, variables={**template.variables, "strftime_now": moment.strftime})
            return chat_renderer(dated, chat, self.encoder.control, self.checkpoint, self.spec)

        now, greeting = datetime.now(), Chat([{"role": "user", "content": "Hello"}], add_generation_prompt=True)
        self._other_days = [renderer_at(now + timedelta(days=days)) for days in (-1, 1)]
        early, late = (renderer_at(now.replace(hour=each, minute=each, second=each)) for each in (1, 22))
        self._prints_time = early.render(greeting)[0].text != late.render(greeting)[0].text
