"""A request's inputs as records."""

from collections.abc import Sequence
from typing import Any

from padwise.encoding.chat.continuing import ContinuedChat
from padwise.errors import RecordError
from padwise.messages.normaliser import Normaliser
from padwise.messages.values import check_nesting
from padwise.records.record import Chat, Text, Tokenized
from padwise.server.api_error import ApiError
from padwise.server.protocol import ChatSettings, Message
from padwise.server.wire.served_model import ServedModel

_NOT_SWITCHES = ("messages", "tools", "documents", "add_generation_prompt")


def as_records(inputs: Any) -> list[Text | Tokenized]:
    several = inputs if isinstance(inputs, list) and inputs and not isinstance(inputs[0], int) else [inputs]
    return [Text(each) if isinstance(each, str) else Tokenized(each) for each in several]


def as_chat(model: ServedModel, messages: Sequence[Message], settings: ChatSettings, *, continues: bool) -> Chat:
    """Read a chat. One that `continues` ends within its last message."""
    switches: dict[str, bool | str] = dict(settings.chat_template_kwargs or {})
    words, context = model.template_words, model.encoder.spec.context_length
    if context and len(messages) > context:
        message = f"There are {len(messages):,} messages, and the context has {context:,} tokens. Send fewer."
        raise ApiError(message, param="messages", code="context_length_exceeded")
    for name in switches:
        if name not in words or name in _NOT_SWITCHES or name.endswith("_token"):
            message = f"This model's chat template has no switch {name!r:.80}. Leave it out."
            raise ApiError(message, param="chat_template_kwargs", code="unsupported_parameter")
    if "name" not in words and any(each.name and each.role != "tool" for each in messages):
        message = "This model's chat template does not read a message's name. Put it in the content."
        raise ApiError(message, param="messages", code="unsupported_parameter")
    try:
        checked = Normaliser().messages([check_nesting(_as_given(message)) for message in messages], "messages")
    except RecordError as error:
        raise ApiError(f"messages: {error}.", param="messages") from error
    try:
        tools = Normaliser().tools(check_nesting(settings.tools or None))
    except RecordError as error:
        raise ApiError(f"tools: {error}.", param="tools") from error
    switches |= _effort(model, settings.reasoning_effort)
    variables = dict(sorted(switches.items())) or None  # the template is probed anew for each order
    if not continues:
        return Chat(checked, tools, variables, add_generation_prompt=settings.add_generation_prompt is not False)
    if settings.add_generation_prompt:
        message = "A message that is continued gets no generation prompt. Leave one of the two out."
        raise ApiError(message, param="add_generation_prompt")
    return ContinuedChat(checked, tools, variables)


def _effort(model: ServedModel, effort: str | None) -> dict[str, str]:
    """Pass the effort to a template that reads it. To ask a model without reasoning for none asks for nothing."""
    if effort is not None and "reasoning_effort" in model.template_words:
        return {"reasoning_effort": effort}
    if effort is None or (effort == "none" and not model.has_reasoning):
        return {}
    message = "This model's chat template does not read reasoning_effort. Leave it out, or set a switch of its own."
    raise ApiError(message, param="reasoning_effort", code="unsupported_parameter")


def _as_given(message: Message) -> dict[str, Any]:
    given = {key: value for key, value in message if value is not None}
    if isinstance(message.content, list):
        given["content"] = [dict(part) for part in message.content]
    return given
