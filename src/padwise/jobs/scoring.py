"""`padwise score`'s work: a log-probability for each row, and for each answer of a row that has several."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from padwise.encoding.record_encoder import RecordEncoder
from padwise.errors import RecordError
from padwise.jobs.entry import JournalEntry, error_in, facts_of
from padwise.records.reader import Row
from padwise.records.record import Single, named_sequences
from padwise.records.source import in_lists, size_of_row
from padwise.runtime.scoring.scorer import Score, Scorer

# Characters. Only rows of one list share the beginnings that they have in common, and a kill loses the list in hand.
_AT_A_TIME, _LEAST_FOR_A_ROW = 2**17, 2**9


def score_rows(scorer: Scorer, rows: Iterator[Row], *, gives_each_token: bool) -> Iterator[JournalEntry]:
    for some in in_lists(rows, lambda row: max(size_of_row(row), _LEAST_FOR_A_ROW), _AT_A_TIME):
        records = [row.record for row in some if not isinstance(row.record, RecordError)]
        scores = iter(scorer.score_answers(records))
        for row in some:
            own = [Score(math.nan, [], [], str(row.record))] if isinstance(row.record, RecordError) else next(scores)
            yield _entry(scorer.encoder, row, own, gives_each_token)


def _entry(encoder: RecordEncoder, row: Row, scores: Sequence[Score], gives_each_token: bool) -> JournalEntry:
    error = next((score.error for score in scores if score.error), None)
    answers = {}
    if not isinstance(row.record, Single | RecordError):
        named = [(name, score) for (name, _), score in zip(named_sequences(row.record), scores, strict=True)]
        error = next((f"{name}: {score.error}" for name, score in named if score.error), None)
        answers["answers"] = [{"name": name, **_totals([score]), "error": score.error} for name, score in named]
    ids = [] if error else [each for score in scores for each in score.token_ids]
    result = _totals(scores)
    if gives_each_token:
        logprobs = [] if error else [each for score in scores for each in score.logprobs]
        result |= {"token_ids": ids, "logprobs": logprobs}
    return {
        **facts_of(row, answers_are_chats=encoder.answers_are_chats),
        "result": result | answers,
        "error": error_in(row, error),
        "tokens": [len(ids), 0],
        "unk_tokens": [0 if encoder.pipeline.unk_id is None else ids.count(encoder.pipeline.unk_id), 0],
        "is_cut": False,
    }


def _totals(scores: Sequence[Score]) -> dict[str, Any]:
    if any(score.error for score in scores):
        return {"logprob": None, "tokens": 0}
    return {
        "logprob": math.fsum(score.logprob for score in scores),
        "tokens": sum(len(score.token_ids) for score in scores),
    }
