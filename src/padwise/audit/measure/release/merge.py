"""Measure whether a merged model gives what its adapter gave on its base."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from padwise.audit.measure.release.tensors import tensors_of
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Outputs = NDArray[np.float32]

_DOWN = ".lora_A.weight"
_ALONG = 0.95  # a cosine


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


def share_of_update(model: Checkpoint, base: Checkpoint) -> float | None:
    """Measure how many times over a merge has added the first LoRA matrix. None if it has added something else."""
    adapter, after, before = base.adapter, tensors_of(model), tensors_of(base)
    if adapter is None or isinstance(after, str) or isinstance(before, str):
        return None
    config, tables = adapter.config, {each.name: each for each in adapter.tables}
    name = next((each.removesuffix(_DOWN) for each in tables if each.endswith(_DOWN)), None)
    if name is None or any(map(config.get, ("use_dora", "rank_pattern", "alpha_pattern"))):
        return None
    pair = [
        next((each for each in side if f"{name}.weight".endswith(f".{each.name}")), None) for side in (after, before)
    ]
    parts = [
        each[:] for each in (*pair, tables.get(f"{name}.lora_B.weight"), tables[name + _DOWN]) if each and each.read
    ]
    if len(parts) < 4 or any(each.ndim != 2 for each in parts) or parts[0].shape != parts[1].shape:
        return None
    rank = len(parts[3])
    update = parts[2] @ parts[3] * config.get("lora_alpha", rank) / (rank**0.5 if config.get("use_rslora") else rank)
    update, added = (update.T if config.get("fan_in_fan_out") else update).ravel(), (parts[0] - parts[1]).ravel()
    is_along = added.shape == update.shape and added @ update > _ALONG * np.linalg.norm(added) * np.linalg.norm(update)
    return float(added @ update / (update @ update)) if is_along else None


def _distance(found: Outputs, expected: Outputs) -> float:
    width = min(found.shape[1], expected.shape[1])  # one of them may have spare rows
    distance = float(np.sqrt(np.mean(np.square(found[:, :width] - expected[:, :width], dtype=np.float64))))
    return distance if np.isfinite(distance) else float("inf")
