"""Run the model on chats with images, alone and padded on each side, and measure how far the results differ."""

from typing import TYPE_CHECKING, Any

import numpy as np

from padwise.audit.measure.model.images import blank_image
from padwise.audit.measure.run.layouts import LayoutResult, compare_layout
from padwise.batching.collator import Collator
from padwise.batching.padding import Side
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.settings import image_id
from padwise.checkpoint.spec import TokenSpec
from padwise.encoding.sample_texts import SENTENCES
from padwise.errors import PadwiseError, first_line
from padwise.messages.images import image_part
from padwise.records.record import Chat

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_SHAPES = ((64, 256), (256, 96))  # narrow, so that a processor cuts them into few tiles


def run_with_images(model: "PreTrainedModel", checkpoint: Checkpoint, spec: TokenSpec) -> dict[str, LayoutResult] | str:
    """Return each layout's result, or why there are none. A model that takes no images has none either."""
    import torch

    from padwise.batching.alone import Alone
    from padwise.runtime.models import per_token_outputs

    if image_id(checkpoint) is None or not spec.architecture.is_causal_lm:
        return {}
    if isinstance(blank := blank_image(checkpoint, spec), str | None):
        return f"no batch with images was run: {blank or 'the model has no processor'}"
    random = np.random.default_rng(0)
    pictures = [[image_part(random.integers(0, 256, (*shape, 3), np.uint8))] for shape in _SHAPES]
    questions = [
        [*parts, {"type": "text", "text": text}] for parts, text in zip([*pictures, []], SENTENCES, strict=False)
    ]
    sides: list[Side] = ["right", "left"] if spec.architecture.can_pad_left else ["right"]
    try:
        chats = (Chat([{"role": "user", "content": each}], add_generation_prompt=True) for each in questions)
        examples = [blank.encoder.example(blank.encoder.plan(chat)) for chat in chats]
        collators = {side: Collator(checkpoint, padding_side=side, return_tensors="np") for side in sides}
        batches = {side: collate(examples) for side, collate in collators.items()}
        singles = [collators["right"]([each]) for each in examples]
    except PadwiseError as error:
        return f"no batch with images was run: {first_line(error)}"

    def forward(batch: Any) -> torch.Tensor:
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        return torch.from_numpy(per_token_outputs(model, spec.architecture, inputs))

    try:
        alone = Alone(forward, singles, torch.float32)
    except Exception as error:  # whatever the model's code raises
        return {"images-alone": LayoutResult(None, error=first_line(error))}
    return {f"images-{side}": compare_layout(alone, batch) for side, batch in batches.items()}
