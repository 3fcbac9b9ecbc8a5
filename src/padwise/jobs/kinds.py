"""What each command's job writes and reports. None of this needs the model, which may be on another machine."""

import base64
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from padwise.jobs.entry import JournalEntry


@dataclass(frozen=True)
class JobKind:
    command: str
    columns: Mapping[str, Any]  # the type of each key that a result may have, as a `OutputTable` takes it
    shard: int  # characters for a cluster's worker at a time: enough for full batches, and little to lose
    values: Callable[[JournalEntry], Mapping[str, Any]] = lambda entry: entry["result"]
    totals: Callable[[Iterator[JournalEntry]], Iterable[tuple[str, str]]] = lambda _: ()  # its own lines of the summary
    writes_tokens: bool = False
    scores_tokens: bool = False  # its counts of tokens leave out the context
    gives_vectors: bool = False  # each result is float32 in base64, and the usual output is an array

    @property
    def output_keys(self) -> list[str]:
        return ["index", *self.columns, "error"]


def _embedding(entry: JournalEntry) -> dict[str, Any]:
    return {"embedding": None if entry["error"] else np.frombuffer(base64.b64decode(entry["result"]), "<f4").tolist()}


def _perplexity(entries: Iterator[JournalEntry]) -> Iterator[tuple[str, str]]:
    logprob, tokens = 0.0, 0
    for entry in entries:
        logprob += entry["result"]["logprob"] or 0.0
        tokens += entry["result"]["tokens"]
    if tokens:
        with np.errstate(over="ignore"):
            yield (
                "perplexity",
                f"{np.exp(-logprob / tokens):,.4f}, from a mean log-probability of {logprob / tokens:.4f}",
            )


GENERATE = JobKind(
    "generate",
    {
        "text": "string",
        "message": "json",
        "token_ids": ["int64"],
        "finish_reason": "string",
        "logprobs": ["float64"],
        "top_logprobs": [("string", "float64")],
    },
    shard=2**15,
    writes_tokens=True,
)
_ANSWER = {"name": "string", "logprob": "float64", "tokens": "int64", "error": "string"}
SCORE = JobKind(
    "score",
    {
        "logprob": "float64",
        "tokens": "int64",
        "token_ids": ["int64"],
        "logprobs": ["float64"],
        "answers": [_ANSWER],
    },
    shard=2**17,
    totals=_perplexity,
    scores_tokens=True,
)
EMBED = JobKind("embed", {"embedding": ["float32"]}, shard=2**17, values=_embedding, gives_vectors=True)
_ENTITY = {"label": "string", "text": "string", "score": "float32", "start": "int64", "end": "int64"}
CLASSIFY = JobKind(
    "classify",
    {"label": "string", "scores": ["float32"], "logits": ["float32"], "entities": [_ENTITY]},
    shard=2**17,
)
