"""Choose what each of a model's sequences is compared with."""

from dataclasses import replace
from functools import cached_property

from padwise.audit.measure.reference.chats import ChatReference
from padwise.audit.measure.reference.difference import Cause, Difference, FoundSequence, LossScope, Verdict
from padwise.audit.measure.reference.documents import DocumentReference
from padwise.audit.measure.reference.frames import FrameReference
from padwise.audit.measure.reference.roles import RoleIds
from padwise.checkpoint.architecture import shifts_labels
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.settings import config_value
from padwise.checkpoint.spec import TokenSpec, build_spec
from padwise.checkpoint.stops import unstopped_endings
from padwise.errors import TemplateError


class Reference:
    """All that is learned of one model, for any number of batches."""

    def __init__(self, checkpoint: Checkpoint, spec: TokenSpec | None = None) -> None:
        self.checkpoint, self.spec = checkpoint, spec or build_spec(checkpoint)
        self.roles = RoleIds.of(checkpoint, self.spec)

    def __reduce__(self) -> tuple[object, ...]:
        return Reference, (self.checkpoint, self.spec)

    @cached_property
    def problem(self) -> str | None:
        """Why no sequence can be compared."""
        if self.checkpoint.backend is None:
            return self.checkpoint.backend_problem
        if self.spec.architecture.kind != "decoder" or self.checkpoint.chat is None:
            return None
        try:
            is_sound = self.chats is not None and self.chats.reads_own_sample
        except TemplateError:
            is_sound = False
        return None if is_sound else "the chat template fails, or its turns cannot be found in ids"

    @cached_property
    def shifts_labels(self) -> bool | None:
        return shifts_labels(self.checkpoint)

    @cached_property
    def chats(self) -> ChatReference | None:
        chat = self.checkpoint.chat_format
        return ChatReference(self.checkpoint, self.spec, chat, self.roles) if chat else None

    @cached_property
    def documents(self) -> DocumentReference:
        return DocumentReference(self.checkpoint, self.spec, self.roles)

    @cached_property
    def inputs(self) -> FrameReference:
        architecture = self.spec.architecture
        takes_pairs = architecture.kind == "encoder" or not architecture.generates
        return FrameReference(self.checkpoint, self.roles, takes_pairs=takes_pairs)

    @cached_property
    def answers(self) -> FrameReference:
        return FrameReference(self.checkpoint, self.roles, takes_pairs=False, is_answer=True)

    @cached_property
    def foreign(self) -> frozenset[int]:
        """The special tokens that neither a template nor a frame writes, and that have no role."""
        is_decoder = self.spec.architecture.kind == "decoder"
        known = (self.chats.control if self.chats else self.roles.special) if is_decoder else self.inputs.control
        return self.roles.special - known - self.roles.media - ({self.spec.mask.id} if self.spec.mask else set())

    @cached_property
    def is_chat_model(self) -> bool:
        """Whether it stops at its template's turn end. A base model that only ships a template does not."""
        return self.chats is not None and not unstopped_endings(self.checkpoint, self.spec.stop_ids)

    @cached_property
    def sure_stops(self) -> frozenset[int]:
        """The stop ids that any sampler is given: the tokenizer's EOS, and what ends a reply or a tool call."""
        chat, eos = self.checkpoint.chat_format, self.spec.eos
        endings = [self.checkpoint.id_of(each.last) for each in (chat.reply, chat.call) if each] if chat else []
        return frozenset(each for each in self.spec.stop_ids if each in endings or (eos and each == eos.id))

    @cached_property
    def has_token_types(self) -> bool:
        return (config_value(self.checkpoint, "type_vocab_size") or 0) > 1

    def compare_for_decoder(self, sequence: FoundSequence) -> Verdict:
        if self.chats is None:
            return self.documents.compare(sequence)
        if verdict := self.chats.compare(sequence):
            return verdict
        verdict = self.documents.compare(sequence)
        if sign := self.chats.other_format(sequence):
            kept = [] if sign.cause is Cause.MARKERS_AS_TEXT else verdict.differences
            return replace(verdict, differences=[sign, *kept])
        if verdict.loss is LossScope.COMPLETION:
            return replace(verdict, differences=[*verdict.differences, Difference(Cause.PLAIN_PROMPT, 0)])
        if sequence.is_prompt and self.is_chat_model:
            return replace(verdict, differences=[*verdict.differences, Difference(Cause.UNTEMPLATED_PROMPT, 0)])
        return verdict
