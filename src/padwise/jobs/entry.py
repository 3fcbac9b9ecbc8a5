"""One row's result, as the journal keeps it."""

from typing import Any, TypedDict

from padwise.errors import RecordError
from padwise.records.read_log import reading_of
from padwise.records.reader import Row
from padwise.records.record import Exchange, Text


class RowFacts(TypedDict, total=False):
    """What an entry says of its row, where there is anything to say."""

    reading: str
    notes: list[str]
    is_empty: bool
    kept: dict[str, Any]  # by the data's column, as `keeping.stored` gives them


class JournalEntry(RowFacts):
    result: Any
    error: str | None
    tokens: list[int]  # in and out
    unk_tokens: list[int]  # in and out
    is_cut: bool


def facts_of(row: Row, *, answers_are_chats: bool, reads_answer: bool = True) -> RowFacts:
    facts = RowFacts(notes=list(row.notes)) if row.notes else RowFacts()
    if is_empty(row, reads_answer=reads_answer):
        facts["is_empty"] = True
    elif reading := reading_of(row, answers_are_chats=answers_are_chats):
        facts["reading"] = reading
    return facts


def was_read_alike(entry: JournalEntry, row: Row) -> bool:
    """Tell whether an entry was made from the columns that are read of its row in this run."""
    if "reading" in entry:
        return entry["reading"] in (reading_of(row, answers_are_chats=each) for each in (True, False))
    if entry.get("is_empty"):
        return is_empty(row, reads_answer=False)
    return bool(entry["error"]) == isinstance(row.record, RecordError)


def is_empty(row: Row, *, reads_answer: bool) -> bool:
    match row.record:
        case Text(first, second) | Exchange(first, second):
            return all(not text or text.isspace() for text in ((first, second) if reads_answer else (first,)))
    return False


def error_in(row: Row, cause: object) -> str | None:
    if cause is None:
        return None
    return f"{row.file}, row {row.number}: {cause}.".encode(errors="backslashreplace").decode()
