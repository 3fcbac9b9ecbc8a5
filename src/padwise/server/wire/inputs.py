"""A request's inputs as records."""

from collections.abc import Mapping, Sequence
from typing import Any

from padwise.errors import RecordError
from padwise.messages.normaliser import Normaliser
from padwise.messages.values import check_nesting
from padwise.records.record import Chat, Text, Tokenized
from padwise.server.api_error import ApiError
from padwise.server.protocol import Message
from padwise.server.wire.served_model import ServedModel

_NOT_SWITCHES = ("messages", "tools", "documents", "add_generation_prompt")


def as_records(inputs: Any) -> list[Text | Tokenized]:
    several = inputs if isinstance(inputs, list) and inputs and not isinstance(inputs[0], int) else [inputs]
    return [Text(each) if isinstance(each, str) else Tokenized(each) for each in several]


def as_chat(
    model: ServedModel,
    messages: Sequence[Message],
    switches: Mapping[str, bool] | None,
    *,
    add_generation_prompt: bool,
    tools: Sequence[Any] | None = None,
) -> Chat:
    words, context = model.template_words, model.encoder.spec.context_length
    if context and len(messages) > context:
        message = f"There are {len(messages):,} messages, and the context has {context:,} tokens. Send fewer."
        raise ApiError(message, param="messages", code="context_length_exceeded")
    for name in switches or ():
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
        tools = Normaliser().tools(check_nesting(tools))
    except RecordError as error:
        raise ApiError(f"tools: {error}.", param="tools") from error
    switches = dict(sorted(switches.items())) if switches else None  # the template is probed anew for each order
    return Chat(checked, tools, switches, add_generation_prompt=add_generation_prompt)


def _as_given(message: Message) -> dict[str, Any]:
    given = {key: value for key, value in message if value is not None}
    if isinstance(message.content, list):
        given["content"] = [dict(part) for part in message.content]
    return given
