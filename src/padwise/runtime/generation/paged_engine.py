"""Continuous batching: a step is one flat row of every running sequence's next tokens, with no pad."""

import math
from collections.abc import Callable

from transformers import PreTrainedModel

from padwise.runtime.generation.engine import Callbacks
from padwise.runtime.paged.block_manager import BlockManager
from padwise.runtime.paged.model import PagedModel
from padwise.runtime.paged.scheduler import Scheduler
from padwise.runtime.paged.sequence import Chunk, Sequence

# On a CPU, a step of so many tokens takes little longer than a step of one. On a GPU, any step does.
_CHEAP_TOKENS = 8
_SHARED_TOKENS = 4096  # of ended sequences, enough to keep a system prompt that many share


class PagedEngine:
    def __init__(self, model: PagedModel, max_sequences: int, max_tokens: int, *, keeps_prefixes: bool) -> None:
        self._idle_tokens = math.inf if keeps_prefixes else _SHARED_TOKENS
        self.model, self.capacity = model, model.cache.capacity
        self._max_sequences, self._max_tokens = max_sequences, max_tokens
        self._start_empty()

    def _start_empty(self) -> None:
        model, max_sequences, max_tokens = self.model, self._max_sequences, self._max_tokens
        blocks = BlockManager(model.cache.num_blocks, model.cache.block_size, self._idle_tokens)
        least_share = _CHEAP_TOKENS if model.device.type == "cpu" else None
        self.scheduler = Scheduler(blocks, max_sequences, max_tokens, model.piece(max_tokens), least_share)
        # The sequences of a failed step, each with where its chunk ended. They run that far alone, one after another.
        self._suspects: dict[Sequence, int] = {}

    @property
    def num_waiting(self) -> int:
        return self.scheduler.num_waiting

    @property
    def cache_use(self) -> float:
        blocks = self.scheduler.block_manager
        return 1 - blocks.num_free_blocks / blocks.num_blocks

    def add(self, sequence: Sequence, most_tokens: int) -> None:
        self.scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self._suspects.pop(sequence, None)

    def step(self, callbacks: Callbacks) -> None:
        suspect, chunks = next(iter(self._suspects), None), []
        try:
            chunks = self.scheduler.schedule_alone(suspect) if suspect else self.scheduler.schedule()
            self._run(chunks, callbacks)
        except BaseException as error:  # Ctrl-C too: blocks may be half written
            unfinished = {each.sequence: each.end for each in chunks if each.sequence in self.scheduler.running}
            self.scheduler.restart()
            if not isinstance(error, Exception) or not unfinished:
                raise
            if len(chunks) == 1:
                callbacks.fail(chunks[0].sequence, error)
            else:
                self._suspects = unfinished
        else:
            if suspect and suspect.cached >= self._suspects.get(suspect, 0):
                self._suspects.pop(suspect, None)

    def take_up(self, copy_model: Callable[[], PreTrainedModel]) -> None:
        self.model.take_up(copy_model)
        self._start_empty()

    def close(self) -> None:
        vars(self).pop("model", None)

    def _run(self, chunks: list[Chunk], callbacks: Callbacks) -> None:
        ready = [chunk for chunk in chunks if chunk.is_last]
        scored = [(chunk, chunk.unscored) for chunk in chunks if chunk.unscored]
        places = [(chunk, chunk.end - 1) for chunk in ready]
        places += [(chunk, position) for chunk, positions in scored for position in positions]
        logits = self.model.logits(chunks, places)
        start = len(ready)
        for chunk, positions in scored:
            callbacks.score(chunk.sequence, logits[start : start + len(positions)])
            start += len(positions)
        if ready:
            callbacks.choose([chunk.sequence for chunk in ready], logits[: len(ready)])
