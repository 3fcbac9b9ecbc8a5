"""Run the model on sequences alone and in each layout of a batch, and measure how far the results differ."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from padwise.batching.padding import Layout, choose_pad_id, model_inputs
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec
from padwise.encoding.frame import Frame
from padwise.encoding.sample_texts import SENTENCES
from padwise.encoding.tokenizing.pipeline import bare_copy
from padwise.errors import ModelError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedModel

TOLERANCE = 1e-3  # float32 rounding stays under 2e-4

LAYOUTS = {
    "right": "right padding, with a mask",
    "no-mask": "right padding, no mask",
    "left": "left padding, with a mask",
    "left+positions": "left padding, mask, positions from 0",
    "packed": "packed, positions restarting",
    "packed+no-cache": "packed, and use_cache=False",
    "collator-right": "padwise.Collator, right",
    "collator-left": "padwise.Collator, left",
}


Batch = Mapping[str, Any]


@dataclass(frozen=True)
class LayoutResult:
    max_diff: float | None  # None if the model raised, or gave NaN
    error: str | None = None

    @property
    def ok(self) -> bool:
        return self.max_diff is not None and self.max_diff <= TOLERANCE


def run_probe(model: "PreTrainedModel", checkpoint: Checkpoint, spec: TokenSpec) -> dict[str, LayoutResult] | None:
    """A decoder is judged by its logits, and an encoder by its last hidden states. None if those are NaN even alone."""
    from padwise.runtime.models import per_token_outputs

    sequences = sample_sequences(checkpoint, spec)

    def run(batch: Batch) -> NDArray[Any]:
        return per_token_outputs(model, spec.architecture, batch)

    try:
        alone = np.concatenate([run({"input_ids": np.array([ids])})[0] for ids in sequences])
    except Exception as error:  # whatever the model's code raises
        raise ModelError(f"{checkpoint.name}: does not run on text ({first_line(error)}). Leave out --run.") from error
    if np.isnan(alone).any():
        return None
    return {name: _compare(run, *layout, alone) for name, layout in _layouts(spec, sequences).items()}


def sample_sequences(checkpoint: Checkpoint, spec: TokenSpec) -> list[list[int]]:
    rows, room = spec.embedding_rows or 2**31, min((spec.context_length or 2**31) // len(SENTENCES), 32)
    if checkpoint.backend is not None:
        frame, backend = Frame.of(checkpoint.backend.post_processor), bare_copy(checkpoint.backend)
        sequences = [
            frame.around([backend.encode(text).ids[: max(room - len(frame.tokens), 1)]])[0] for text in SENTENCES
        ]
        if len(set(map(len, sequences))) > 1 and all(ids and max(ids) < rows for ids in sequences):
            return sequences
    # With no tokenizer that fits, any ids but the pad's will do.
    ids = [each for each in range(min(rows, 200)) if each != spec.architecture.config_pad_id]
    random = np.random.default_rng(0)
    return [random.choice(ids, max(room * sixths // 6, 1)).tolist() for sixths in (6, 2, 3)]


def _layouts(spec: TokenSpec, sequences: list[list[int]]) -> dict[str, tuple[Batch, Any]]:
    """Each layout's batch, as people commonly build it, and its mask of real tokens."""
    architecture = spec.architecture
    pad_id = choose_pad_id(spec)
    right, left = (Layout.of(list(map(len, sequences)), side) for side in ("right", "left"))
    on_right = {"input_ids": right.pad(sequences, pad_id), "attention_mask": right.mask()}
    on_left = {"input_ids": left.pad(sequences, pad_id), "attention_mask": left.mask()}
    packed = {"input_ids": np.concatenate(sequences)[None]}

    def with_positions(batch: Batch, positions: NDArray[Any]) -> Batch:
        return {**batch, "position_ids": positions} if architecture.takes_positions else batch

    restarting = with_positions(packed, right.positions(spec.position_offset)[right.mask() == 1][None])
    everything = np.ones_like(packed["input_ids"])
    layouts: dict[str, tuple[Batch, Any]] = {
        "right": (on_right, right.mask()),
        "no-mask": ({"input_ids": on_right["input_ids"]}, right.mask()),
        "left": (on_left, left.mask()),
        "left+positions": (with_positions(on_left, left.positions(0)), left.mask()),
        "packed": (restarting, everything),
        "packed+no-cache": ({**restarting, "use_cache": False}, everything),
        "collator-right": (model_inputs(spec, right, sequences, pad_id), right.mask()),
    }
    if architecture.can_pad_left:
        layouts["collator-left"] = (model_inputs(spec, left, sequences, pad_id), left.mask())
    return layouts


def _compare(
    run: Callable[[Batch], NDArray[Any]], batch: Batch, mask: NDArray[Any], alone: NDArray[Any]
) -> LayoutResult:
    try:
        difference = float(np.abs(run(batch)[mask == 1] - alone).max())
    except Exception as error:  # a layout that the model rejects is a result too
        return LayoutResult(None, first_line(error))
    return LayoutResult(difference) if np.isfinite(difference) else LayoutResult(None, "its output is not a number")
