"""Cut a sampled batch down to its prompts. What a model samples may be anything, and so cannot be judged as text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from padwise.audit.measure.batch.parsed_batch import ParsedBatch
from padwise.audit.measure.batch.rollout import Rollout


def prompts_of(batch: ParsedBatch, rollouts: Sequence[Rollout]) -> ParsedBatch:
    """Give the batch of each sequence's first prompt. It keeps the whole batch, and the rollouts in it."""
    if not any(each.prompt_length for each in rollouts) and any(
        each.trained is None or each.trained.any() for each in rollouts
    ):
        return replace(batch, predicts_tokens=False) if batch.labels is not None else batch
    is_past = np.ones(batch.ids.shape, bool)
    for number, each in enumerate(rollouts):
        if each.prompt_length:
            first = each.columns[0] if number and rollouts[number - 1].row == each.row else 0  # with any left pads
            is_past[each.row, first : each.columns[each.prompt_length - 1] + 1] = False
    # The boundaries of a flat row count all of its columns.
    is_flat = len(rollouts) > len({each.row for each in rollouts}) or batch.cu_seqlens is not None
    width = batch.ids.shape[1] if is_flat else int(np.flatnonzero(~is_past.all(0)).max(initial=0)) + 1

    def cut(values: Any) -> Any:
        return None if values is None else values[:, :width]

    return replace(
        batch,
        ids=cut(batch.ids),
        mask=cut(batch.mask),
        positions=cut(batch.positions),
        numberings=tuple(map(cut, batch.numberings)),
        absent=cut(is_past) if cut(is_past).any() else None,
        labels=None,
        last_targets=None,
        sees_next=None,
        others={},
        whole=batch,
        rollouts=rollouts,
    )
