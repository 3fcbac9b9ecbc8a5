"""Score windows over a paged cache, and compute each distinct beginning once.

In sorted order, a window has most in common with the one before it. So the cache need hold only one path of the tree.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from padwise.runtime.logprobs import ROWS_AT_A_TIME
from padwise.runtime.paged.model import PagedModel
from padwise.runtime.paged.sequence import Chunk, SavedState, Sequence, common_length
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
    # For a hybrid model: where its own pieces end, the state that it starts from, and those that later ones start from.
    cuts: list[int] = field(default_factory=list)
    resumes: SavedState | None = None
    saves: dict[int, SavedState] = field(default_factory=dict)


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
        before: list[Any] = []
        for units, window, result in sorted(
            zip(map(self._units, windows), windows, results, strict=True), key=itemgetter(0)
        ):
            if units != before:
                fed, common = window.ids[:-1], common_length(units, before)
                branch = _Branch(Sequence(fed), common)
                if self._model.is_hybrid:
                    cuts = [0, *accumulate(map(len, units))]
                    branch.shared, branch.cuts = cuts[common], cuts[common + 1 :]
                    if branch.shared:
                        branch.resumes = path[branch.shared - 1].saves.setdefault(branch.shared, SavedState())
                branches.append(branch)
                path[branch.shared :], before = [branch] * (len(fed) - branch.shared), units
            for index, target in enumerate(window.targets):
                path[target - 1].reads[target - 1].append(_Read(window.ids[target], result, index))
        return branches

    def _units(self, window: ScoringWindow) -> list[Any]:
        """Return what two windows can have in common: their tokens, or for a hybrid model their pieces.

        Its rounding depends on where a window is cut, so that depends on the window alone. The cut before the first
        target lets the answers to one context share all of it.
        """
        fed = window.ids[:-1]
        if not (piece := self._model.piece(self._max_tokens)):
            return fed
        context = window.targets[:1] if self._model.continues_prompts and window.targets[:1] != [1] else []
        return [fed[start:end] for start, end in pairwise(sorted({*range(0, len(fed), piece), *context, len(fed)}))]

    def _steps(self, branches: list[_Branch]) -> Iterator[dict[Chunk, _Branch]]:
        """Yield the steps that compute the branches. Each must be run before the next is asked for."""
        size = self._model.cache.block_size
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
                end = branch.cuts.pop(0) if branch.cuts else min(start + room, length)
                # A state is freed once the last chunk that refers to it has run.
                step[Chunk(sequence, start, end, copied, branch.resumes, branch.saves.pop(end, None))] = branch
                room, start, copied, branch.resumes = room - (end - start), end, None, None
                if room <= 0 or len(step) == _MOST_CHUNKS or (branch is branches[-1] and end == length):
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
