"""Render the same chats under a model's template and under its base's, each in the form that its template wants."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from padwise.audit.measure.samples import SampleChat
from padwise.checkpoint.chat.form import MessageForm
from padwise.checkpoint.chat.probe import FittedTemplate
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.errors import RecordError, TemplateError
from padwise.messages.normaliser import Normaliser


@dataclass(frozen=True)
class Rendered:
    """One chat under both templates. A text is None where there is no template, or it refuses the chat."""

    chat: SampleChat
    before: str | None
    after: str | None

    @property
    def differs(self) -> bool:
        """A chat that the base's template refuses was never trained on, and so cannot have changed."""
        return self.before is not None and self.before != self.after


def render_chats(model: Checkpoint, base: Checkpoint, chats: tuple[SampleChat, ...]) -> Iterator[Rendered]:
    now = datetime.now()  # one moment for both, as a template may print it
    is_same = model.template and base.template and model.template.whole_text == base.template.whole_text
    for chat in chats:
        before, after = (_render(each, chat, each.chat_form, now) for each in (base, model))
        # Servers pass messages in transformers' form. If that suited the old template, it must suit the new one.
        if before == after and not is_same and before == _render(base, chat, MessageForm(), now):
            after = _render(model, chat, MessageForm(), now)
        yield Rendered(chat, before, after)


def _render(checkpoint: Checkpoint, chat: SampleChat, form: MessageForm | None, now: datetime) -> str | None:
    if checkpoint.template is None or form is None:
        return None
    normaliser = Normaliser()
    try:
        messages, tools = normaliser.messages(chat.messages, "messages"), normaliser.tools(chat.tools)
        is_prompt = messages[-1]["role"] != "assistant"
        variables = {"strftime_now": now.strftime, **(chat.variables or {})}
        return FittedTemplate(checkpoint.template, form).render_or_raise(messages, tools, is_prompt, variables)
    except (RecordError, TemplateError):
        return None
