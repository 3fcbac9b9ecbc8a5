"""Decide whether a row can be trained on as it was read. Every way of training asks here."""

from collections.abc import Mapping
from typing import Any

from padwise.errors import RecordError
from padwise.messages.message import REASONING, is_excluded, text_of
from padwise.records.columns import Fields, is_answer
from padwise.records.other_masks import HOW_TO_APPLY
from padwise.records.record import Chat, Exchange, Record, Single, Text, sequences_of
from padwise.records.shapes import read_row, to_record
from padwise.records.unread import ColumnUse, Content, unread_column

TWO_READINGS_OF_A_LABEL = (
    "If it holds classes, rename it. If it marks bad answers, as for KTO, which are not to be trained, "
    "write it as true or false"
)
_EMPTY_ANSWER = "its answer is empty, which would teach the model to say nothing. Give it one, or remove the row"


def has_answer(record: Single) -> bool | None:
    """Tell whether each part that is to be learned holds something. Return None if the row is only a prompt."""
    match record:
        case Chat(messages, _, _, trained_from):
            replies = [message for message in messages[trained_from:] if message["role"] == "assistant"]
            silent = [reply for reply in replies if not (text_of(reply).strip() or reply.get("tool_calls"))]
            if len(silent) == len(replies):
                return False if replies else None
            return all(is_excluded(reply) or reply.get(REASONING) for reply in silent)
        case Exchange(_, text) | Text(text):
            return None if text is None else bool(text.strip())
    return True


def require_trainable(record: Record, columns: ColumnUse | None) -> None:
    """Raise `RecordError` if a model that generates would learn something else from the row than it means."""
    first = sequences_of(record)[0]
    if isinstance(first, Exchange | Chat) and first.is_rejected:
        return  # it is not trained at all
    for column, kind in columns.content.items() if columns else ():
        if kind is Content.VERDICT:
            raise RecordError(f"its {column!r} could be a class, or could mark a bad answer. {TWO_READINGS_OF_A_LABEL}")
        if kind is Content.MASK:
            raise RecordError(f"it has {column!r}, {HOW_TO_APPLY}")
        # A document or a chat is whole, so the name of another column must say that it belongs.
        if kind is not Content.PROSE or isinstance(first, Exchange):
            raise unread_column(column)
    if not isinstance(first, Text) and has_answer(first) is False:
        raise RecordError(_EMPTY_ANSWER)


def training_record(row: Any, fields: Fields, *, generates: bool) -> Record:
    """Read a row in memory. Raise `RecordError` if it cannot be trained on as it was read."""
    if not generates:
        return to_record(row, fields)
    record, columns = read_row(row, fields)
    require_trainable(record, columns)
    # `datasets` and pandas load an empty cell as null, which would make the row a mere prompt.
    is_prompt = isinstance(record, Exchange | Chat) and has_answer(record) is None and not fields.prompt
    if is_prompt and isinstance(row, Mapping) and any(row[name] is None and is_answer(name) for name in row):
        raise RecordError(_EMPTY_ANSWER)
    return record
