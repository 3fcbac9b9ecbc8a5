"""Score windows over a paged cache, and compute each distinct beginning once.

In sorted order, a window has most in common with the one before it. So the cache need hold only one path of the tree.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from padwise.runtime.logprobs import ROWS_AT_A_TIME
from padwise.runtime.paged.model import PagedModel
from padwise.runtime.paged.sequence import Chunk, Sequence, common_length
from padwise.runtime.scoring.windows import ScoringWindow

_MOST_CHUNKS = 32  # in a step


class _Read(NamedTuple):
    token: int
    into: list[float]
    place: int


@dataclass(eq=False)
class _Branch:
    sequence: Sequence
    shared: int  # how many of its tokens earlier branches compute
    reads: dict[int, list[_Read]] = field(default_factory=lambda: defaultdict(list))  # by position, for any window


class PrefixScorer:
    def __init__(self, model: PagedModel, max_step_tokens: int) -> None:
        self._model, self._max_tokens = model, max_step_tokens
        model.allocate_states(_MOST_CHUNKS)

    def score(self, windows: list[ScoringWindow]) -> list[list[float]]:
        """Return the log-probabilities of each window's targets."""
        results = [[0.0] * len(window.targets) for window in windows]
        branches = self._branches(windows, results)
        cache, longest = self._model.cache, max((len(window.ids) for window in windows), default=0)
        # A path, the one that takes its place, and the rest of a step, with each chunk's ends in blocks of their own.
        blocks = (2 * longest + self._max_tokens) // cache.block_size + 2 * _MOST_CHUNKS + 2
        if blocks > cache.num_blocks:
            cache.allocate(blocks)
        for step in self._steps(branches):
            self._run(step)
        return results

    def _branches(self, windows: list[ScoringWindow], results: list[list[float]]) -> list[_Branch]:
        branches: list[_Branch] = []
        path: list[_Branch] = []  # for each position of the last window, the branch that computes it
        for window, result in sorted(zip(windows, results, strict=True), key=lambda each: each[0].ids[:-1]):
            fed, before = window.ids[:-1], branches[-1].sequence.tokens if branches else []
            if fed != before:
                # A hybrid's state cannot be taken up in the middle.
                shared = 0 if self._model.is_hybrid else common_length(fed, before)
                branches.append(_Branch(Sequence(fed), shared))
                path[shared:] = [branches[-1]] * (len(fed) - shared)
            for index, target in enumerate(window.targets):
                path[target - 1].reads[target - 1].append(_Read(window.ids[target], result, index))
        return branches

    def _steps(self, branches: list[_Branch]) -> Iterator[dict[Chunk, _Branch]]:
        """Yield the steps that compute the branches. Each must be run before the next is asked for."""
        size, piece = self._model.cache.block_size, self._model.piece(self._max_tokens)
        free = list(reversed(range(self._model.cache.num_blocks)))
        path: list[int] = []
        left: list[int] = []  # blocks off the path, which the coming step may still read
        step: dict[Chunk, _Branch] = {}
        room = self._max_tokens
        for number, branch in enumerate(branches):
            sequence, start = branch.sequence, branch.shared
            whole, length = start // size, len(sequence.tokens)
            copied = path[whole] if start % size else None
            left += path[whole:]
            sequence.blocks = path = path[:whole] + [free.pop() for _ in range(whole * size, length, size)]
            sequence.slot = number % _MOST_CHUNKS
            while start < length:
                end = min(start + (piece or room), length)
                step[Chunk(sequence, start, end, copied)] = branch
                room, start, copied = room - (end - start), end, None
                if room <= 0 or end < length or len(step) == _MOST_CHUNKS or branch is branches[-1]:
                    yield step
                    free += left
                    step, left, room = {}, [], self._max_tokens

    @torch.inference_mode()
    def _run(self, step: dict[Chunk, _Branch]) -> None:
        wanted = [(chunk, at) for chunk in step for at in range(chunk.start, chunk.end) if at in step[chunk].reads]
        logits = self._model.logits(list(step), wanted)
        for first in range(0, len(wanted), ROWS_AT_A_TIME):
            some = enumerate(wanted[first : first + ROWS_AT_A_TIME])
            reads = [(row, read) for row, (chunk, at) in some for read in step[chunk].reads[at]]
            logprobs = logits[first : first + ROWS_AT_A_TIME].log_softmax(-1, dtype=torch.float32)
            values = logprobs[[row for row, _ in reads], [read.token for _, read in reads]].tolist()
            for (_, read), value in zip(reads, values, strict=True):
                read.into[read.place] = value
