"""Stream a corpus to a trainer, and hold some of its rows out."""

import random
from collections.abc import Iterable, Iterator

from padwise.checkpoint.chat.matching import any_of
from padwise.errors import DataError, RecordError
from padwise.messages.message import texts_of
from padwise.records.read_log import ReadLog
from padwise.records.reader import Row
from padwise.records.record import Chat, Exchange, Record, Text, sequences_of

_HOLD_EVERY = 20
_MOST_HELD = 2000
_LONGEST_HELD = 50_000  # characters; a longer row is a large part of the corpus, or of memory
_LONGEST_PART = 1000  # characters; SentencePiece skips sentences of over 4,192 bytes


class Corpus:
    """A corpus that can be read once. Trainers garble an error that reading raises, so it waits in `error`."""

    def __init__(self, rows: Iterable[Row], specials: Iterable[str]) -> None:
        self.rows, self.log = 0, ReadLog()
        self.held: list[tuple[Row, list[str]]] = []
        self.error: BaseException | None = None
        self._rows, self._specials, self._random = rows, any_of(specials), random.Random(0)

    def parts(self) -> Iterator[str]:
        try:
            is_empty = True
            for part in self._parts():
                is_empty = is_empty and part.isspace()
                yield part
            if is_empty:
                raise DataError("The corpus holds no text. Check its files, or name the column with --text-field.")
        except (Exception, KeyboardInterrupt) as error:
            self.error = error
            raise

    def _parts(self) -> Iterator[str]:
        for row in self._rows:
            self.rows += 1
            self.log.add(row.notes, None)
            try:
                texts = [text for whole in _texts(row.record) for text in self._specials.split(whole) if text]
            except RecordError as error:
                raise DataError(f"{row.file}, row {row.number}: {error}.") from error
            if self.rows % _HOLD_EVERY == 0 and sum(map(len, texts)) <= _LONGEST_HELD:
                texts = self._hold(row, texts)
            for text in texts:
                yield from _in_parts(text)

    def _hold(self, row: Row, texts: list[str]) -> list[str]:
        """Keep an even sample of the whole corpus, and give back the texts that it has no room for."""
        if len(self.held) < _MOST_HELD:
            self.held.append((row, texts))
            return []
        if (place := self._random.randrange(self.rows // _HOLD_EVERY)) < _MOST_HELD:
            self.held[place], (_, texts) = (row, texts), self.held[place]
        return texts


def _texts(record: Record | RecordError) -> Iterator[str]:
    if isinstance(record, RecordError):
        raise record
    for each in sequences_of(record):
        match each:
            case Text(first, second):
                texts = [first, second]
            case Exchange(prompt, answer, system):
                texts = [system, prompt, answer]
            case Chat(messages):
                texts = [text for message in messages for text in texts_of(message)]
            case _:
                raise RecordError("it holds ids, and no text. Give the text that they came from")
        for text in filter(None, texts):
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise RecordError("it holds half of a surrogate pair, which is no character. Mend its text") from error
            yield text


def _in_parts(text: str) -> Iterator[str]:
    """Cut before a space where there is one, so that words stay whole."""
    start = 0
    while start < len(text):
        end = start + _LONGEST_PART
        if end < len(text) and (space := text.rfind(" ", start + 1, end)) > 0:
            end = space
        yield text[start:end]
        start = end
