"""`Scorer`: how likely a model finds a text, a continuation or an assistant's turns."""

import math
import threading
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from transformers import PreTrainedModel
from typing_extensions import Unpack

from padwise.batching.lengths import require_count
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.loaded.stand_in import keeping_layers
from padwise.checkpoint.reading import ModelSource
from padwise.encoding.record_encoder import RecordEncoder
from padwise.errors import ModelError, PadwiseError, PadwiseWarning, RecordError, require_list
from padwise.options import with_options
from padwise.records.record import Single, sequences_of, without_other_answers
from padwise.runtime.arguments import EngineOptions, read_for_engine
from padwise.runtime.devices import engine_settings, step_tokens
from padwise.runtime.kernels.invariance import batch_invariant
from padwise.runtime.kernels.layers import can_tune
from padwise.runtime.loading import context_of, copy_again, open_model
from padwise.runtime.logprobs import LOOKS_AHEAD, NOT_A_NUMBER, log_probabilities, looks_ahead
from padwise.runtime.model_watch import ModelWatch
from padwise.runtime.paged.model import PagedModel, paged_model
from padwise.runtime.scoring.items import encode, record_of
from padwise.runtime.scoring.prefix_scorer import PrefixScorer
from padwise.runtime.scoring.windows import ScoringWindow
from padwise.runtime.self_test import reason_for

_ITEMS_AT_A_TIME = 4096  # among which common beginnings are looked for


@dataclass(frozen=True)
class Score:
    """How likely the model finds the scored part of one item.

    Attributes:
        logprob: The sum of `logprobs`. NaN if the item failed.
        logprobs: The natural logarithm of each scored token's probability.
        token_ids: Those tokens.
        error: Why the item could not be scored. None if it could.
    """

    logprob: float
    logprobs: list[float]
    token_ids: list[int]
    error: str | None = None


@with_options
class Scorer:
    """Log-probabilities under a language model. Items that begin alike compute that beginning once.

    >>> scorer = Scorer("distilbert/distilgpt2")
    >>> four, banana = scorer.score([("One, two, three,", " four"), ("One, two, three,", " banana")])
    >>> four.logprob > banana.logprob
    True

    Args:
        model: A hub id, a path, or a loaded transformers model, which is left as it is, and run as it is at each call.
        max_length: The most tokens that the model reads at once. By default its context. A longer item is scored in
            windows.
        stride: How many new tokens each later window scores; the rest of it is their context. By default half.
        max_step_tokens: The most tokens in one call of the model: by default 512 on a CPU, and 4,096 on a GPU.
        tuned: On a CPU in float32, use padwise's own kernels, which give an item the same bits in any batch.
        use_template: Whether a row's prompt and answer become a chat, if the model has a template. Otherwise they are
            joined as plain text, as a pair always is.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        max_length: int | None = None,
        stride: int | None = None,
        max_step_tokens: int | None = None,
        tuned: bool = True,
        use_template: bool = True,
        **options: Unpack[EngineOptions],
    ) -> None:
        for name, count in (("max_length", max_length), ("stride", stride), ("max_step_tokens", max_step_tokens)):
            require_count(name, 1 if count is None else count)
        checkpoint = read_for_engine(model, options)
        checkpoint.require_backend()
        self._given_lengths, self._max_step_tokens = (max_length, stride), max_step_tokens
        self._options, self._tuned, self._use_template = options, tuned, use_template
        self._running, self._watch = threading.Lock(), ModelWatch(checkpoint)
        self._refresh(thoroughly=False)

    def _refresh(self, *, thoroughly: bool) -> None:
        with self._running:  # New weights are written over those that another thread may be reading.
            self._watch.refresh(self._open, take_up=self._take_up, thoroughly=thoroughly)

    def _open(self, checkpoint: Checkpoint) -> None:
        """Make all that depends on the model as it is now."""
        (max_length, stride), tuned = self._given_lengths, self._tuned
        loaded, self.spec = open_model(checkpoint, "generate", self._options)
        allowed = self._options.get("allow_control")
        self.encoder = RecordEncoder(checkpoint, self.spec, allow_control=allowed, use_template=self._use_template)
        context = context_of(loaded.config, self.spec)
        self.max_length = max_length or context
        self.stride = stride or max(self.max_length // 2, 1)
        if self.spec.context_length and self.max_length > context:
            raise PadwiseError(f"{checkpoint.name} has a context of {context:,}. Lower max_length to that.")
        if self.max_length <= len(self.encoder.frame.prefix):
            raise PadwiseError(f"A max_length of {self.max_length} leaves no room after the BOS. Raise it.")
        if self.stride > self.max_length:
            raise PadwiseError(f"stride is {self.stride:,}, and a window has {self.max_length:,} tokens. Lower it.")

        self.fallback: str | None = None  # why the model runs one item at a time, if it does
        self._score_windows: Callable[[list[ScoringWindow]], list[list[float]]]
        self._paged: PagedModel | None = None
        try:
            self._paged = paged = paged_model(checkpoint.name, loaded, self.spec, tuned=tuned)
        except Exception as error:  # the model's own code, given what it did not expect
            self.fallback = reason_for(error)
            self.is_batch_invariant = tuned and can_tune(loaded)
            self._fall_back_on(checkpoint.name, loaded)
            message = f"{checkpoint.name} is scored one item at a time, which is slower: {self.fallback}."
            warnings.warn(message, PadwiseWarning, stacklevel=6)
        else:
            self._score_windows = PrefixScorer(paged, self._max_step_tokens or step_tokens(loaded.device)).score
            self.is_batch_invariant = paged.is_batch_invariant

    def _fall_back_on(self, name: str, model: PreTrainedModel) -> None:
        if self.spec.architecture.kind == "decoder" and looks_ahead(model, self.spec):
            raise ModelError(f"{name}: {LOOKS_AHEAD}.") from None
        self._score_windows = partial(_score_one_by_one, model, keeps_bits=self.is_batch_invariant)

    def _take_up(self, checkpoint: Checkpoint) -> None:
        if self._paged:
            self._paged.take_up(partial(copy_again, checkpoint, self._options))
        else:
            self._fall_back_on(checkpoint.name, copy_again(checkpoint, self._options))

    def score(self, items: Iterable[Any]) -> list[Score]:
        """Return a score for each item, in order. One that cannot be scored has an `error`.

        Args:
            items: Each is a text or a list of ids, scored from its second token on, or its first if the tokenizer adds
                a BOS; a pair of a context and its continuation, which is scored; a list of messages, whose assistant's
                turns are scored with their endings; or a row of data.
        """
        return [scores[0] for scores in self._score(items, _only_sequence)]

    def score_answers(self, rows: Iterable[Any]) -> list[list[Score]]:
        """Score the answers of each row: the chosen and the rejected one, or those of a group.

        Args:
            rows: As the items of `score`, where a row may also hold several answers.
        """
        return self._score(rows, lambda row: sequences_of(record_of(row)))

    def _score(self, items: Iterable[Any], sequences_in: Callable[[Any], Iterable[Single]]) -> list[list[Score]]:
        require_list(items, "item")
        self._refresh(thoroughly=True)
        scores, items = list[list[Score]](), iter(items)
        while some := [self._encode(item, sequences_in) for item in islice(items, _ITEMS_AT_A_TIME)]:
            windows = [window for item in some for each in item if isinstance(each, list) for window in each]
            with self._running, engine_settings():
                results = iter(self._score_windows(windows))
            scores += [
                [
                    _failure(each) if isinstance(each, str) else _joined(each, [next(results) for _ in each])
                    for each in item
                ]
                for item in some
            ]
        return scores

    def _encode(self, item: Any, sequences_in: Callable[[Any], Iterable[Single]]) -> list[list[ScoringWindow] | str]:
        """Return the windows of each of the item's sequences, or why it has none."""
        try:
            sequences = sequences_in(item)
        except RecordError as error:
            return [str(error)]
        encoded: list[list[ScoringWindow] | str] = []
        for sequence in sequences:
            try:
                encoded.append(encode(self.encoder, sequence, self.max_length, self.stride))
            except RecordError as error:
                encoded.append(str(error))
        return encoded


def _only_sequence(item: Any) -> tuple[Single, ...]:
    sequences = sequences_of(without_other_answers(record_of(item)))
    if len(sequences) != 1:
        raise RecordError(f"it holds {len(sequences)} sequences. Use score_answers")
    return sequences


def _joined(windows: list[ScoringWindow], results: list[list[float]]) -> Score:
    logprobs = [each for result in results for each in result]
    if any(map(math.isnan, logprobs)):
        return _failure(NOT_A_NUMBER)
    return Score(math.fsum(logprobs), logprobs, [window.ids[each] for window in windows for each in window.targets])


def _failure(error: str) -> Score:
    return Score(math.nan, [], [], error)


@torch.inference_mode()
def _score_one_by_one(model: PreTrainedModel, windows: list[ScoringWindow], *, keeps_bits: bool) -> list[list[float]]:
    results = []
    for ids, targets, source in windows:
        inputs = {"input_ids": ids[:-1]} if source is None else {"input_ids": source, "labels": ids}
        with keeping_layers(model), batch_invariant() if keeps_bits else nullcontext():
            tensors = {name: torch.tensor([each], device=model.device) for name, each in inputs.items()}
            logits = model(**tensors, use_cache=False).logits[0]
        rows = targets if source is not None else [each - 1 for each in targets]
        results.append([each.own for each in log_probabilities(logits[rows], [ids[each] for each in targets])])
    return results
