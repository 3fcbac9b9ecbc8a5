"""Measure how likely a model is to end a reply where the reply does end."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from padwise.audit.measure.samples import REPLIES
from padwise.batch_keys import IGNORE_INDEX
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec
from padwise.checkpoint.stops import ending_ids
from padwise.encoding.record_encoder import RecordEncoder
from padwise.errors import RecordError
from padwise.records.record import Chat, Exchange, Record, sequences_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MOST_REPLIES = 24
_MOST_TOKENS = 512


class EncodedReply(NamedTuple):
    ids: list[int]  # the prompt, the reply and then its ending
    start: int


@dataclass(frozen=True)
class Stopping:
    """How likely a model is to end its replies. Each figure is the median over the replies."""

    token: str
    replies: int
    is_from_data: bool
    logprob: float  # of the turn end
    any_stop_logprob: float  # of that or any stop id
    standing: float  # how many standard deviations its logit lies above the mean logit
    reply_gain: float  # how much likelier than by chance it finds each token of the replies, as a log
    base_logprob: float | None = None

    @property
    def extent(self) -> str:
        noun = "reply" if self.replies == 1 else "replies"
        replies = f"{noun} from the data" if self.is_from_data else f"built-in {noun}"
        return f"the median log-probability of {self.token} after {self.replies} {replies}"

    @property
    def logprobs(self) -> dict[str, float]:
        return {"this model": self.logprob} | ({} if self.base_logprob is None else {"its base": self.base_logprob})


def choose_replies(
    checkpoint: Checkpoint, spec: TokenSpec, records: Sequence[Record]
) -> tuple[list[EncodedReply], bool]:
    """Choose the data's first replies that fit, or else the built-in ones. Also say whether they are the data's."""
    encoder = RecordEncoder(checkpoint, spec)
    ends = ending_ids(checkpoint)
    limit, rows = min(spec.context_length or _MOST_TOKENS, _MOST_TOKENS), spec.embedding_rows or 2**31

    def replies(records: Iterable[Record]) -> Iterable[EncodedReply]:
        for record in (sequences_of(each)[0] for each in records):
            if isinstance(record, Chat | Exchange) and not record.is_rejected:
                with suppress(RecordError):  # which `bad-record` reports
                    example = encoder.example(encoder.plan(record))
                    reply = _last_reply(example.input_ids[:limit], (example.labels or [])[:limit], ends)
                    yield from [reply] if reply and max(reply.ids) < rows else []

    if of_data := list(islice(replies(records), _MOST_REPLIES)):
        return of_data, True
    return list(replies(Exchange(*each) for each in REPLIES if checkpoint.template)), False


def _last_reply(ids: list[int], labels: list[int], ends: frozenset[int]) -> EncodedReply | None:
    """Find the last trained reply, and cut the ids after the first token of its ending."""
    trained = {index for index, label in enumerate(labels) if label != IGNORE_INDEX}
    endings = [index for index in trained if ids[index] in ends and index - 1 in trained and ids[index - 1] not in ends]
    if not endings:
        return None
    start = min(takewhile(trained.__contains__, range(max(endings), 0, -1)))
    return EncodedReply(ids[: max(endings) + 1], start)


def measure_stopping(
    model: "PreTrainedModel",
    checkpoint: Checkpoint,
    spec: TokenSpec,
    replies: Sequence[EncodedReply],
    is_from_data: bool,
) -> Stopping:
    import torch

    from padwise.runtime.models import per_token_outputs

    figures = []
    for ids, start in replies:
        logits = per_token_outputs(model, spec.architecture, {"input_ids": np.array([ids[:-1]])})[0, start - 1 :]
        logprobs = torch.from_numpy(logits).log_softmax(1).numpy()
        last, stops = logprobs[-1], [each for each in {ids[-1], *spec.stop_ids} if 0 <= each < logits.shape[1]]
        finite = last[np.isfinite(last)]
        of_reply = logprobs[np.arange(len(logprobs) - 1), ids[start:-1]]
        standing = (last[ids[-1]] - finite.mean()) / max(finite.std(), 1e-6) if len(finite) else 0.0
        gain = of_reply.mean() + np.log(len(last))
        figures.append((last[ids[-1]], np.logaddexp.reduce(last[stops]), standing, gain))
    medians = np.median(np.nan_to_num(np.array(figures, float), nan=-99, neginf=-99), axis=0).tolist()
    return Stopping(checkpoint.text_of(replies[0].ids[-1]) or "", len(replies), is_from_data, *medians)
