"""Run the model on sequences alone and in each layout of a batch, and measure how far the results differ."""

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

    from padwise.batching.alone import Alone, Batch

LAYOUTS = {
    "right": "right padding, with a mask",
    "no-mask": "right padding, no mask",
    "left": "left padding, with a mask",
    "left+positions": "left padding, mask, positions from 0",
    "packed": "packed, positions restarting",
    "packed+no-cache": "packed, and use_cache=False",
    "collator-right": "padwise.Collator, right",
    "collator-left": "padwise.Collator, left",
    "images-alone": "one chat with an image",
    "images-right": "padwise.Collator with images, right",
    "images-left": "padwise.Collator with images, left",
}


@dataclass(frozen=True)
class LayoutResult:
    max_diff: float | None  # None if the model raised, or gave NaN
    ok: bool = False
    error: str | None = None


def run_probe(model: "PreTrainedModel", checkpoint: Checkpoint, spec: TokenSpec) -> dict[str, LayoutResult] | None:
    """Compare a decoder's logits, or an encoder's last hidden states. Return None if those are NaN even alone."""
    import torch

    from padwise.batching.alone import Alone
    from padwise.runtime.models import per_token_outputs

    def forward(batch: "Batch") -> torch.Tensor:
        return torch.from_numpy(per_token_outputs(model, spec.architecture, batch))

    sequences = sample_sentences(checkpoint, spec)
    try:
        alone = Alone(forward, sequences, torch.float32)
    except Exception as error:  # whatever the model's code raises
        raise ModelError(f"{checkpoint.name}: does not run on text ({first_line(error)}). Leave out --run.") from error
    if alone.outputs.isnan().any():
        return None
    return {name: compare_layout(alone, *layout) for name, layout in _layouts(spec, sequences).items()}


def compare_layout(alone: "Alone", batch: "Batch", real: NDArray[Any] | None = None) -> LayoutResult:
    try:
        gap = alone.gap(batch, real)
    except Exception as error:  # A layout that the model rejects is a result too.
        return LayoutResult(None, error=first_line(error))
    if not np.isfinite(gap.largest):
        return LayoutResult(None, error="its output is not a number")
    return LayoutResult(gap.largest, ok=not gap.differs.any())


def sample_sentences(checkpoint: Checkpoint, spec: TokenSpec) -> list[list[int]]:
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


def _layouts(spec: TokenSpec, sequences: list[list[int]]) -> dict[str, tuple["Batch", Any]]:
    """Build each layout's batch as people commonly do, with its real tokens if it has pads and no mask."""
    architecture = spec.architecture
    pad_id = choose_pad_id(spec)
    right, left = (Layout.of(list(map(len, sequences)), side) for side in ("right", "left"))
    on_right = {"input_ids": right.pad(sequences, pad_id), "attention_mask": right.mask()}
    on_left = {"input_ids": left.pad(sequences, pad_id), "attention_mask": left.mask()}

    def with_positions(batch: "Batch", positions: NDArray[Any]) -> "Batch":
        return {**batch, "position_ids": positions} if architecture.takes_positions else batch

    restarting = right.positions(spec.position_offset)[right.mask() == 1][None]
    packed = with_positions({"input_ids": np.concatenate(sequences)[None]}, restarting)
    layouts: dict[str, tuple[Batch, Any]] = {
        "right": (on_right, None),
        "no-mask": ({"input_ids": on_right["input_ids"]}, right.mask()),
        "left": (on_left, None),
        "left+positions": (with_positions(on_left, left.positions(0)), None),
        "packed": (packed, None),
        "packed+no-cache": ({**packed, "use_cache": False}, None),
        "collator-right": (model_inputs(spec, right, sequences, pad_id), None),
    }
    if architecture.can_pad_left:
        layouts["collator-left"] = (model_inputs(spec, left, sequences, pad_id), None)
    return layouts
