"""Measure whether a merged model gives what its adapter gave on its base."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Outputs = NDArray[np.float32]


@dataclass(frozen=True)
class MergeGap:
    """The root-mean-square distances of three models' outputs from those of the adapter, run unmerged."""

    merged: float
    base: float  # which is all that the adapter changes
    rounding: float  # of a right merge, stored in the merged model's precision


def outputs_on(model: "PreTrainedModel", spec: TokenSpec, sequences: Sequence[list[int]]) -> Outputs:
    """Return a row for each token: its logits, or else its hidden state."""
    from padwise.runtime.models import per_token_outputs

    return np.concatenate([per_token_outputs(model, spec.architecture, {"input_ids": [ids]})[0] for ids in sequences])


def measure_merge(
    found: Outputs, dtype: Any, adapter: Checkpoint, spec: TokenSpec, sequences: Sequence[list[int]]
) -> MergeGap:
    """Measure a merge, given its outputs on the sequences as `found`, and the `dtype` that it is stored in."""
    from padwise.runtime.adapters import attached, merged
    from padwise.runtime.models import unmerged_model

    assert adapter.adapter is not None
    model = unmerged_model(adapter, spec.architecture)
    of_base = outputs_on(model, spec, sequences)
    wrapped = attached(model, adapter.adapter).eval()
    expected = outputs_on(wrapped, spec, sequences)
    rounded = merged(wrapped, adapter.adapter)
    for weight in rounded.parameters():
        weight.data = weight.data.to(dtype).float()
    return MergeGap(*(_distance(each, expected) for each in (found, of_base, outputs_on(rounded, spec, sequences))))


def _distance(found: Outputs, expected: Outputs) -> float:
    width = min(found.shape[1], expected.shape[1])  # one of them may have spare rows
    distance = float(np.sqrt(np.mean(np.square(found[:, :width] - expected[:, :width], dtype=np.float64))))
    return distance if np.isfinite(distance) else float("inf")
