"""A request's inputs as records."""

from collections.abc import Mapping, Sequence
from typing import Any

from padwise.errors import RecordError
from padwise.records.record import Chat, Text, Tokenized
from padwise.records.values import as_messages, check_nesting
from padwise.server.bodies import MOST_INPUTS, Message
from padwise.server.refusal import Refusal


def as_records(inputs: Any) -> list[Text | Tokenized]:
    several = inputs if isinstance(inputs, list) and inputs and not isinstance(inputs[0], int) else [inputs]
    if len(several) > MOST_INPUTS:
        raise Refusal(f"A request has at most {MOST_INPUTS:,} inputs. Send fewer.")
    return [Text(each) if isinstance(each, str) else Tokenized(each) for each in several]


def as_chat(messages: Sequence[Message], switches: Mapping[str, bool] | None, *, add_generation_prompt: bool) -> Chat:
    for name in (name for name in switches or () if name.endswith("_token") or name == "add_generation_prompt"):
        raise Refusal(f"{name:.80} is not the request's to set. Leave it out.", param="chat_template_kwargs")
    try:
        checked = as_messages(check_nesting([message.for_template() for message in messages]), "messages")
    except RecordError as error:
        raise Refusal(f"messages: {error}.", param="messages") from error
    return Chat(checked, None, switches, add_generation_prompt=add_generation_prompt)
