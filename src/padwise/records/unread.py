"""Tell which of a row's unread columns are meant for the model, and refuse a row whose prompt would lack one."""

import re
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

from padwise.errors import RecordError
from padwise.messages.message import texts_of
from padwise.messages.values import plain_name
from padwise.records.record import Chat, Exchange, Record, Text, sequences_of

NAME_THE_COLUMNS = (
    "To leave it out, name the columns to read, as with --prompt-field, --messages-field or --text-field "
    "(prompt_field= and the like in Python)"
)


class Content(Enum):
    """What an unread column seems to hold."""

    PROMPT = auto()  # by its name, a part of what is asked
    ANSWER = auto()  # by its name, a part of the reply
    PROSE = auto()  # sentences or a list of texts, under a name that says nothing
    MASK = auto()  # by its name, which tokens to train
    VERDICT = auto()  # a label that is either a class or KTO's mark of a bad answer


class ColumnUse(NamedTuple):
    used: tuple[str, ...]
    unused: Mapping[str, str]  # each with the start of its value
    settings: Mapping[str, Any]  # the values in the columns that `Fields.extras` names
    content: Mapping[str, Content] = {}  # those of the unused that seem meant for the model


# A name is judged by its last word, as in `retrieved_context`, which a number or a letter may follow.
_LAST_WORD = r"(.*_)?({})s?(_(text|str))?_?(\d+|(?<=_)[a-z])?"
_OF_THE_PROMPT = re.compile(
    _LAST_WORD.format(
        "choice|option|ending|context|ctx|passage|paragraph|document|doc|article|background|evidence|input|instruction"
        "|question|query|prompt|history|turn|dialog|dialogue|persona|preamble|image|video|audio"
    )
    + r"|sys(tem)?(_?(message|msg|prompt|content|text))?|(op)?[a-d]|tables?"
)
_OF_THE_ANSWER = re.compile(
    _LAST_WORD.format(
        "summary|highlight|translation|output|target|answer|response|reply|completion|reasoning|reasoning_content"
        "|rationale|thinking|thought|cot|explanation|solution"
    )
)
# These end as the names above do, but hold a flag, a count, or the earlier version from which the row was rewritten.
_ONLY_NAMES_A_PART = re.compile(
    r"(is|has|num)_.*|orig(inal)?_(question|query|prompt|instruction|answer|response|completion|output)"
)
_ABOUT_THE_ROW = re.compile(
    r"(^|_)(u?u?ids?|idx|index|source|origin|ur[il]|link|path|file(name)?|name|date|time(stamp)?|created|updated"
    r"|licen[cs]e|lang(uage)?|categor(y|ies)|subject|topic|domain|tags?|type|split|data(set)?|model|author|meta(data)?"
    r"|version|scores?|rating|labels?|title|notes?|comments?|keywords?|stop)($|_)"
)
# Under any other name, numbers are counts or ids.
_OPTIONS = re.compile(r"(answer_)?(choices|options)|(choice|option)_?(\d+|[a-z])|[a-d]")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_NO_TEXT = re.compile(r"[\s\d.,+\-\[\]{}]*|true|false|none|null|nan", re.IGNORECASE)
_SWITCHES = ("on", "off", "low", "medium", "high")  # in a column `reasoning`, how the row was generated
_REFERENCE = re.compile(r"(.*_)?(answer|solution)s?")  # which a chat's last reply was checked against
_COMPARED = 200  # characters of a value, by which a copy is known


def content_among(unread: Mapping[str, Any], record: Record) -> dict[str, Content]:
    """Find the columns that seem meant for the model, and whose text is not in the record already."""
    found = {}
    for column, value in unread.items():
        kind = _content_by_name(column)
        if kind is None or (kind is Content.PROSE and not _is_prose(value)):
            continue
        if kind is Content.ANSWER and _describes_the_reply(plain_name(column), value, record):
            continue
        texts, parts = list(_texts_of(record)), list(_parts_of(value))
        if not parts and _OPTIONS.fullmatch(plain_name(column)):
            parts = [number.removesuffix(".0") for number in _NUMBER.findall(str(value))]
        if not all(any(part in text for text in texts) for part in parts):
            found[str(column)] = kind
    return found


def require_whole_prompt(record: Record, columns: ColumnUse | None) -> None:
    """Raise `RecordError` if the model would be asked without a part of the prompt. A text stands by itself."""
    if columns and columns.content and not isinstance(record, Text):
        for column, kind in columns.content.items():
            if kind is Content.PROMPT:
                raise unread_column(column)


def unread_column(column: str) -> RecordError:
    return RecordError(
        f"its column {column!r} seems meant for the model, which would not see it. "
        f"Join it into the prompt or the answer. {NAME_THE_COLUMNS}"
    )


@lru_cache(maxsize=1024)
def _content_by_name(column: object) -> Content | None:
    """Guess a column's content from its name. Return None for one that is about the row, such as its id."""
    name = re.sub(r"[\W_]+", "_", plain_name(re.sub("(?<=[a-z])(?=[A-Z])", "_", str(column)))).strip("_")
    if _ONLY_NAMES_A_PART.fullmatch(name):
        return None
    if _OF_THE_PROMPT.fullmatch(name):
        return Content.PROMPT
    if _OF_THE_ANSWER.fullmatch(name):
        return Content.ANSWER
    return None if _ABOUT_THE_ROW.search(name) else Content.PROSE


def _describes_the_reply(name: str, value: Any, record: Record) -> bool:
    """Tell whether a column says how the reply was made or checked, and is no part of the reply."""
    if name in ("reasoning", "thinking"):
        return isinstance(value, str) and value.lower() in _SWITCHES
    is_whole_chat = isinstance(record, Chat) and not record.trained_from and record.messages[-1]["role"] == "assistant"
    return is_whole_chat and bool(_REFERENCE.fullmatch(name))


def _is_prose(value: Any) -> bool:
    if not isinstance(value, str):
        return isinstance(value, list) and isinstance(value[0], str)
    start = value[:_COMPARED]
    return start.count(" ") >= 4 or (len(start) > 12 and not start.isascii()) or start.startswith(("['", '["'))


def _parts_of(value: Any) -> Iterator[str]:
    """Yield the start of each text in a value. A count or a flag is none, even as a CSV file spells it."""
    waiting = [value]
    while waiting:
        each = waiting.pop()
        if isinstance(each, str):
            if not _NO_TEXT.fullmatch(start := each[:_COMPARED].strip()) or (start and each is not value):
                yield start
        elif isinstance(each, Mapping):
            waiting += [item for key, item in each.items() if key not in ("role", "from")]
        elif isinstance(each, list | tuple) or getattr(each, "dtype", None) == "object":
            waiting.extend(each)


def _texts_of(record: Record) -> Iterator[str]:
    for each in sequences_of(record):
        match each:
            case Text(first, second):
                yield from (first, second or "")
            case Exchange(prompt, answer, system):
                yield from (prompt, answer or "", system or "")
            case Chat(messages):
                yield from (text for message in messages for text in texts_of(message))
