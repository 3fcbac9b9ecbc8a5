"""`add-tokens --verify`: run a model and its copy on the same texts."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from padwise.audit.measure.release.loss import Task, run_task
from padwise.audit.measure.run.layouts import sample_sentences
from padwise.batching.alone import Gap
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.loading import quiet_transformers
from padwise.checkpoint.spec import build_spec
from padwise.editing.change import CannotEdit
from padwise.encoding.example import Example
from padwise.runtime.divergence import mean_divergence
from padwise.runtime.models import float32_model


def verify_copy(source: Checkpoint, copy: Checkpoint, fresh_ids: Collection[int]) -> float | None:
    """Return the mean KL divergence of their predictions, or raise if nothing could be compared.

    A model that predicts no tokens must have the hidden states that it had, and gives None.
    """
    divergence = mean_divergence(source, copy, fresh_ids)
    gap = _gap_of_states(source, copy, fresh_ids) if divergence is None else None
    if not np.isfinite(gap.largest if gap else divergence or 0):
        raise CannotEdit(
            f"{source.name}: its output is not a number, so the copy cannot be verified. Go back to a checkpoint from "
            "before the overflow, or leave out --verify."
        )
    if gap and gap.differs.any():
        raise CannotEdit(
            f"{source.name}: with the new tokens, its hidden states on other text move by up to {gap.largest:.2g}. If "
            "that is meant, leave out --verify."
        )
    return divergence


def _gap_of_states(source: Checkpoint, copy: Checkpoint, fresh_ids: Collection[int]) -> Gap:
    sequences = sample_sentences(source, build_spec(source))
    examples = tuple(Example([each for each in ids if each not in fresh_ids]) for ids in sequences)
    task = Task("hidden states", examples, is_from_data=False, is_imitated=False, mask_id=None)

    def states(checkpoint: Checkpoint) -> NDArray[Any]:
        with float32_model(checkpoint, build_spec(checkpoint).architecture) as model, quiet_transformers():
            return run_task(model, checkpoint, task)

    return Gap.between(states(copy), states(source), torch.float32)
