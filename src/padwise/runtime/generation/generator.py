"""`Generator`: many prompts at once, each with the result that it gets alone."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Unpack

from padwise.batching.lengths import require_count
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.reading import ModelSource
from padwise.errors import ModelError, PadwiseError, RecordError, first_line, require_list, require_one_of
from padwise.options import with_options
from padwise.runtime.arguments import EngineOptions, read_for_engine
from padwise.runtime.devices import engine_settings, step_tokens
from padwise.runtime.generation.device_sampling import choose_on_device
from padwise.runtime.generation.engine import Callbacks, Engine
from padwise.runtime.generation.generation_config import read_decoding
from padwise.runtime.generation.logits_processors import LogitsProcessors
from padwise.runtime.generation.padded_engine import PaddedEngine
from padwise.runtime.generation.paged_engine import PagedEngine
from padwise.runtime.generation.prompts import PromptCodec
from padwise.runtime.generation.request import (
    SAMPLING_PARAM_NAMES,
    Completion,
    Load,
    SamplingParams,
    Update,
    asks_for_draws,
)
from padwise.runtime.generation.request_state import RequestState
from padwise.runtime.generation.sampling import NO_TOKEN, choose_on_host
from padwise.runtime.loading import context_of, copy_again, open_model, warn_of_padding
from padwise.runtime.logprobs import LOOKS_AHEAD, NOT_A_NUMBER, Logprob, log_probabilities
from padwise.runtime.model_watch import ModelWatch
from padwise.runtime.paged.model import paged_model
from padwise.runtime.paged.sequence import Sequence
from padwise.runtime.self_test import reason_for


@with_options
class Generator:
    """Continuous batching for a Hugging Face model. A loaded model is left as it is, and run as it is at each call.

    >>> generator = Generator("distilbert/distilgpt2")
    >>> generator.generate(["One, two, three,"], max_new_tokens=4)[0].text
    ' four, five,'

    `generate` and `stream` run prompts to their end. To let requests come and go, call `add` and `cancel` from any
    thread, and `step` in a loop.

    Args:
        model: A hub id, a path, or a loaded transformers model.
        max_batch_size: The most sequences that run at once.
        max_step_tokens: The most tokens in one step: by default 512 on a CPU, and 4,096 on a GPU. Lower it for more
            even latency.
        cache_gb: The most memory for the KV cache. By default 4 on a CPU, and 70% of a GPU's free memory.
        cache_tokens: The most tokens in the KV cache. By default a full context for each sequence.
        keep_prefixes: Keep each ended sequence for its next turn, until the cache is full. Otherwise only the last
            few are kept, which spares memory where prompts do not come back.
        tuned: On a CPU in float32, use padwise's own kernels, which give a sequence the same bits in any batch.
            Their first use compiles them, in about half a minute.
        use_template: Whether a prompt and its answer become a chat, if the model has a template. Otherwise they are
            joined as plain text.
    """

    def __init__(
        self,
        model: ModelSource,
        max_batch_size: int = 32,
        *,
        max_step_tokens: int | None = None,
        cache_gb: float | None = None,
        cache_tokens: int | None = None,
        keep_prefixes: bool = True,
        tuned: bool = True,
        use_template: bool = True,
        **options: Unpack[EngineOptions],
    ) -> None:
        require_count("max_batch_size", max_batch_size)
        require_count("max_step_tokens", 1 if max_step_tokens is None else max_step_tokens)
        require_count("cache_tokens", 1 if cache_tokens is None else cache_tokens)
        if cache_gb is not None and not 0 < cache_gb < float("inf"):
            raise PadwiseError(f"cache_gb must be above 0, not {cache_gb}.")
        self.max_batch_size, self._max_step_tokens = max_batch_size, max_step_tokens
        self._cache_gb, self._cache_tokens, self._keep_prefixes = cache_gb, cache_tokens, keep_prefixes
        self._options, self._tuned, self._use_template = options, tuned, use_template

        self._batch: list[int] = []
        self._numbers = itertools.count()
        self._inbox: deque[RequestState | Update | int] = deque()  # new requests, failed ones, and numbers to cancel
        self._running: dict[Sequence, RequestState] = {}
        self._updates: deque[Update] = deque()
        self._mailboxes: dict[int, deque[Update]] = {}  # for the requests of each open `stream`
        self._stepping = threading.RLock()
        self._has_new_requests = False  # from `add`, since the last step
        self._watch = ModelWatch(read_for_engine(model, options))
        self._refresh(thoroughly=False)

    def _refresh(self, *, thoroughly: bool) -> None:
        with self._stepping:
            self._watch.refresh(self._open, self._close, self._take_up, thoroughly=thoroughly)

    def _close(self) -> None:
        self._engine.close()

    def _open(self, checkpoint: Checkpoint) -> None:
        """Make all that depends on the model as it is now."""
        loaded, self.spec = open_model(checkpoint, "generate", self._options)
        self._name, self._decoding = checkpoint.name, read_decoding(loaded.generation_config, checkpoint, self.spec)
        self.defaults, self.search = self._decoding.defaults, self._decoding.search
        self.vocabulary = PromptCodec(checkpoint, self.spec, self._options.get("allow_control"), self._use_template)
        self._max_length, self._context = loaded.generation_config.max_length, context_of(loaded.config, self.spec)
        self._choose_tokens = choose_on_host if self._tuned and loaded.device.type == "cpu" else choose_on_device
        self._logits_device = str(loaded.device)
        start = self.spec.decoder_start.id if self.spec.decoder_start else loaded.generation_config.bos_token_id
        self._decoder_start = None if self.spec.architecture.kind == "decoder" else start
        self._spare_ids: Tensor | None = None

        self.fallback: str | None = None  # why the model runs on padded batches, if it does
        self.is_batch_invariant = False  # whether a sequence gets the same bits in any batch
        self._engine: Engine
        self._looks_ahead: Callable[[], bool] | None = None  # a paged model has proved that it does not
        try:
            paged = paged_model(checkpoint.name, loaded, self.spec, tuned=self._tuned)
        except Exception as error:  # the model's own code, given what it did not expect
            self.fallback = reason_for(error)
            self._engine = padded = PaddedEngine(loaded, self.spec, self.max_batch_size)
            self._looks_ahead = padded.looks_ahead
            warn_of_padding(checkpoint.name, self.fallback, can_pad=padded.can_pad)
        else:
            size, tokens = self.max_batch_size, self._max_step_tokens or step_tokens(loaded.device)
            paged.allocate(size, self._cache_tokens or size * self._context, self._cache_gb)
            self._engine = PagedEngine(paged, size, tokens, keeps_prefixes=self._keep_prefixes)
            self.is_batch_invariant = paged.is_batch_invariant
        self._restart_requests()

    def _take_up(self, checkpoint: Checkpoint) -> None:
        self._engine.take_up(partial(copy_again, checkpoint, self._options))
        self._restart_requests()

    def _restart_requests(self) -> None:
        """Have the running requests go on from the tokens that they have, in an engine that holds none of them."""
        running, self._running = self._running, {}
        self._is_catching_up = bool(running)  # until the next update
        for state in running.values():
            state.forget_cache()
            self._start(state)

    def generate(
        self,
        prompts: Iterable[Any],
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        **settings: Any,
    ) -> list[Completion]:
        """Return a completion for each prompt, in order. One that cannot be run has the `finish_reason` "error".

        A setting that is not given comes from the model's generation config.

        Args:
            prompts: Each is a text, which gets no template; a list of messages; a list of ids; or a row of data, whose
                keys may hold settings of its own.
            max_new_tokens: The most tokens in an answer. With no limit, it may fill the context or the cache.
            temperature: Of sampling. 0 is greedy. By default a greedy model is sampled at 1 if
                `top_k`, `top_p` or `min_p` is given.
            **settings: `top_k` (0 keeps all), `top_p`, `min_p` and `repetition_penalty`, as in transformers. `seed`,
                which with the prompt decides the draws in any batch. `stop`, strings before the first of which the text
                ends. `stop_ids`, in place of the model's. `logprobs`, how many alternatives to give beside each token's
                own log-probability, and `prompt_logprobs`, the same for the prompt's tokens.
        """
        settings |= {"max_new_tokens": max_new_tokens, "temperature": temperature}
        updates = self._stream(prompts, settings, is_watching=False)
        done = {update.request: update.completion for update in updates if update.completion}
        return [done[index] for index in range(len(done))]

    def stream(self, prompts: Iterable[Any], **settings: Any) -> Iterator[Update]:
        """Yield updates as they come, whose `request` is the prompt's index. Closing this cancels what is unfinished.

        Args:
            prompts: Each is a text, which gets no template; a list of messages; a list of ids; or a row of data, whose
                keys may hold settings of its own.
            **settings: As in `generate`, `max_new_tokens` and `temperature` among them.
        """
        return self._stream(prompts, settings, is_watching=True)

    def _stream(self, prompts: Iterable[Any], settings: Mapping[str, Any], *, is_watching: bool) -> Iterator[Update]:
        """Yield the updates. `is_watching` checks the model before each step, since the caller may be training it."""
        require_list(prompts, "prompt")
        for name in settings:
            require_one_of("A setting", name, SAMPLING_PARAM_NAMES)
        waiting, index_of, mail = enumerate(prompts), dict[int, int](), deque[Update]()
        try:
            self._refresh(thoroughly=True)
            while True:
                with self._stepping:
                    for index, prompt in itertools.islice(waiting, self.look_ahead - len(index_of)):
                        number = self._add(prompt, None, settings)
                        index_of[number], self._mailboxes[number] = index, mail
                    if not index_of:
                        return
                    if not mail:
                        if is_watching:
                            self._refresh(thoroughly=False)
                        self._advance()
                while mail:
                    update = mail.popleft()
                    index = index_of.pop(update.request) if update.completion else index_of[update.request]
                    yield replace(update, request=index)
        finally:
            with self._stepping:
                self._inbox.extend(index_of)
                self._read_inbox()

    @property
    def look_ahead(self) -> int:
        """How many requests to keep added, so that a batch is never short of suitable ones."""
        return 8 * self.max_batch_size

    @property
    def is_busy(self) -> bool:
        """Whether `step` has anything to do or to tell."""
        return bool(self._inbox or self._running or self._updates)

    @property
    def load(self) -> Load:
        """How busy it is: the lengths in the `batch`, how many are `waiting`, and the share in `cache_use`."""
        new = sum(isinstance(each, RequestState) for each in self._inbox.copy())
        return Load(self._batch, new + self._engine.num_waiting, self._engine.cache_use)

    @property
    def max_length(self) -> int:
        """The most tokens in a prompt and its answer together, or in each for an encoder-decoder."""
        return min(self._context, self._engine.capacity)

    def add(self, prompt: Any, *, client: Hashable = None, **settings: Any) -> int:
        """Queue a prompt, and give its request's number.

        Args:
            prompt: A text, a list of messages, a list of ids, or a row of data, whose keys may hold settings of its
                own.
            client: Whose request it is. Clients share the batch evenly, so none waits for another's many or long ones.
            **settings: As in `generate`, `max_new_tokens` and `temperature` among them.
        """
        if not self._watch.is_current(thoroughly=False):  # asked first, so as not to wait for a running step
            self._refresh(thoroughly=False)
        self._has_new_requests = True
        return self._add(prompt, client, settings)

    def _add(self, prompt: Any, client: Hashable, settings: Mapping[str, Any]) -> int:
        number, ids = next(self._numbers), []
        try:
            own = {name: prompt.get(name) for name in SAMPLING_PARAM_NAMES} if isinstance(prompt, Mapping) else {}
            chosen = self._sampling({**settings, **{name: value for name, value in own.items() if value is not None}})
            encoded = self.vocabulary.encode(prompt)
            ids = encoded.ids
            if chosen.prompt_logprobs is not None and self.spec.architecture.kind != "decoder":
                raise RecordError("an encoder-decoder does not predict its prompt. Leave prompt_logprobs out")
            if chosen.prompt_logprobs is not None and self._looks_ahead and self._looks_ahead():
                raise RecordError(LOOKS_AHEAD)
            room, text = self._room(len(ids), chosen.max_new_tokens), self.vocabulary.text_after(ids, chosen.stop)
            state = RequestState(number, ids, client, chosen, room, text, self.vocabulary.reply_to(encoded, chosen))
            if rules := self._decoding.processor_settings:
                start = self._decoder_start
                state.processors = LogitsProcessors(rules, chosen, ids, state.most_tokens, start, self._logits_device)
            self._inbox.append(state)
        except RecordError as error:
            self._inbox.append(Update(number, "", [], Completion("", [], "error", ids, str(error))))
        return number

    def _sampling(self, given: Mapping[str, Any]) -> SamplingParams:
        chosen = self.defaults.changed(given)
        if given.get("temperature") is not None or chosen.max_new_tokens == 0:
            return chosen
        if self.search:
            raise ModelError(
                f"{self._name}: its generation config sets {self.search}, and padwise has no such search. "
                "Give a temperature: 0 decodes greedily, and more samples."
            )
        return replace(chosen, temperature=chosen.temperature or float(asks_for_draws(given)))

    def cancel(self, request: int) -> None:
        """End a request at the next step, with the `finish_reason` "cancelled". One that has ended is left alone.

        Args:
            request: The number that `add` gave.
        """
        self._inbox.append(request)

    def step(self) -> list[Update]:
        """Run the model once, or on padded batches through one batch.

        If the model fails, the step's requests run again one by one, and those that fail alone end with an error.
        After a change to the model, it runs until one of the running requests has a new token.
        """
        with self._stepping:
            is_thorough, self._has_new_requests = self._has_new_requests, False
            self._refresh(thoroughly=is_thorough)
            self._advance()
            while self._is_catching_up and self._running:  # or a change before each step would allow no progress
                self._advance()
            updates, self._updates = list(self._updates), deque()
            return updates

    def _advance(self) -> None:
        self._read_inbox()
        if self._running:
            with engine_settings():
                self._engine.step(Callbacks(self._score, self._choose, self._fail))

    def _read_inbox(self) -> None:
        while self._inbox:
            match self._inbox.popleft():
                case RequestState() as state:
                    self._start(state)
                case Update() as failure:
                    self._deliver(failure)
                case number:
                    for state in [each for each in self._running.values() if each.request == number]:
                        self._record(state, state.finish("cancelled"))

    def _start(self, state: RequestState) -> None:
        """Hand a request to the engine, whose cache may have shrunk since it came if the model was opened again."""
        sequence = state.sequence
        if len(sequence.tokens) > self._engine.capacity:
            self._deliver(state.finish("error", "it does not fit the cache of the changed model. Enlarge the cache"))
            return
        state.most_tokens = min(state.most_tokens, self._engine.capacity + 1 - sequence.prompt_length)
        self._running[sequence] = state
        self._engine.add(sequence, state.most_tokens)

    def _score(self, sequence: Sequence, logits: Tensor) -> None:
        self._running[sequence].score_prompt(logits)

    @torch.inference_mode()
    def _choose(self, sequences: list[Sequence], logits: Tensor) -> None:
        self._batch = [len(sequence.tokens) for sequence in sequences]
        states = [self._running[sequence] for sequence in sequences]
        draws = [state.draw(self._decoder_start) for state in states]
        scores = self._without_spare_rows(logits)
        if any(state.processors for state in states):
            rows = zip(states, scores.float(), strict=True)
            scores = torch.stack([s.processors.apply(s.generated, row) if s.processors else row for s, row in rows])
        tokens = self._choose_tokens(scores, draws)
        logprobs: list[Logprob] | list[None] = [None] * len(states)
        if alternatives := [state.settings.logprobs for state in states if state.settings.logprobs is not None]:
            logprobs = log_probabilities(logits, [max(token, 0) for token in tokens], max(alternatives))
        for state, token, logprob in zip(states, tokens, logprobs, strict=True):
            if token == NO_TOKEN:
                self._record(state, state.finish("error", NOT_A_NUMBER))
            else:
                self._record(state, state.advance(token, logprob) if state.most_tokens else state.finish("length"))
        if self.fallback:  # whose step is a whole batch, too long for a cancellation to wait
            self._read_inbox()

    def _without_spare_rows(self, logits: Tensor) -> Tensor:
        if (is_spare := self.vocabulary.is_spare) is None:
            return logits
        if self._spare_ids is None:
            ids = np.setdiff1d(np.arange(logits.shape[1]), np.flatnonzero(~is_spare))
            self._spare_ids = torch.from_numpy(ids).to(logits.device)
        return logits.index_fill(1, self._spare_ids, -torch.inf) if len(self._spare_ids) else logits

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        state = self._running[sequence]
        self._record(state, state.finish("error", f"the model fails on it ({first_line(error)})"))

    def _record(self, state: RequestState, update: Update) -> None:
        self._deliver(update)
        if update.completion:
            del self._running[state.sequence]
            self._engine.remove(state.sequence)

    def _deliver(self, update: Update) -> None:
        self._is_catching_up = False
        self._mailboxes.get(update.request, self._updates).append(update)
        if update.completion:
            self._mailboxes.pop(update.request, None)

    def _room(self, prompt: int, max_new_tokens: int | None) -> int:
        """Return how many tokens can follow a prompt of this length."""
        is_decoder = self.spec.architecture.kind == "decoder"
        if prompt + (is_decoder and max_new_tokens != 0) > self._context:
            why = " in a batch, for this model's LongRoPE" if self._context < (self.spec.context_length or 0) else ""
            raise RecordError(
                f"the prompt has {prompt:,} tokens, and the context is {self._context:,}{why}. Shorten it"
            )
        if prompt > self._engine.capacity:
            raise RecordError(
                f"the prompt has {prompt:,} tokens, and the cache holds {self._engine.capacity:,}. "
                "Shorten it, or enlarge the cache"
            )
        used = prompt if is_decoder else 1
        room = min(self._context, self._engine.capacity + 1) - used  # the last token is never cached
        is_limited = max_new_tokens is not None
        return room if is_limited or not self._max_length else max(min(room, self._max_length - used), 1)
