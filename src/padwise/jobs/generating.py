"""`padwise generate`'s work: keep the generator supplied, and give its completions in the input's order."""

from collections.abc import Iterator, Mapping
from typing import Any

from padwise.errors import RecordError
from padwise.jobs.entry import JournalEntry, error_in, facts_of
from padwise.jobs.kinds import GENERATE
from padwise.records.reader import Row
from padwise.runtime.generation.generator import Generator
from padwise.runtime.generation.request import Completion

_MOST_HELD = 16  # times the generator's look-ahead: finished rows that wait for an earlier, longer one


def generate_rows(generator: Generator, settings: Mapping[str, Any], rows: Iterator[Row]) -> Iterator[JournalEntry]:
    running: dict[int, tuple[int, Row]] = {}
    held: dict[int, JournalEntry] = {}
    read = given = 0
    while True:
        while len(running) < generator.look_ahead and len(held) < _MOST_HELD * generator.look_ahead:
            if (row := next(rows, None)) is None:
                break
            if isinstance(row.record, RecordError):
                held[read] = _entry(generator, row, Completion("", [], "error", [], str(row.record)))
            else:
                row_settings = row.columns.settings if row.columns else {}
                running[generator.add(row.record, **{**settings, **row_settings})] = (read, row)
            read += 1
        if given == read:
            return
        for update in generator.step():
            if update.completion:
                index, row = running.pop(update.request)
                held[index] = _entry(generator, row, update.completion)
        while given in held:
            yield held.pop(given)
            given += 1


def _entry(generator: Generator, row: Row, completion: Completion) -> JournalEntry:
    sides, unk_id = (completion.prompt_ids, completion.token_ids), generator.vocabulary.unk_id
    return {
        **facts_of(row, answers_are_chats=generator.vocabulary.answers_are_chats, reads_answer=False),
        "result": {key: value for key in GENERATE.columns if (value := getattr(completion, key)) is not None},
        "error": error_in(row, completion.error),
        "tokens": list(map(len, sides)),
        "unk_tokens": [0 if unk_id is None else ids.count(unk_id) for ids in sides],
        "is_cut": completion.finish_reason == "length",
    }
