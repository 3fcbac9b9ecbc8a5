"""Run a batch, and each of its sequences alone, and compare what the model's head reads."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padwise.audit.measure.batch.examined import AloneResult, Execution
from padwise.audit.measure.batch.observed import Reruns
from padwise.audit.measure.batch.parsed_batch import ParsedBatch
from padwise.audit.measure.batch.speech import PaddingEffect
from padwise.audit.recorder.watching.padded_sound import measure_padding
from padwise.audit.recorder.watching.reruns import rerun_of, tokens_to_change
from padwise.batch_keys import (
    DECODER_INPUTS,
    IGNORE_INDEX,
    IMAGE_FEATURES,
    MEDIA_FEATURES,
    NOT_FOR_THE_MODEL,
    PER_TOKEN,
    TOKEN_LAYOUT,
)
from padwise.batching.alone import Gap, on_device
from padwise.batching.image_arrays import ImageArrays
from padwise.checkpoint.checkpoint import Checkpoint, inside_wrappers
from padwise.checkpoint.loaded.stand_in import without_dropout
from padwise.checkpoint.spec import TokenSpec
from padwise.errors import BatchError, ModelError, PadwiseError, first_line
from padwise.messages.media import is_image_array_name
from padwise.runtime.models import load_weights
from padwise.runtime.unpad.images.encoder import ENCODE, ImageEncoder

_MOST_TO_COPY = 2**30  # parameters, for a float32 copy on the CPU


def run_alone(given: Mapping[str, Any], batch: ParsedBatch, checkpoint: Checkpoint, spec: TokenSpec) -> AloneResult:
    if others := [key for key in MEDIA_FEATURES if key not in IMAGE_FEATURES and given.get(key) is not None]:
        raise PadwiseError(f"run=True cannot part a batch's {others[0]} by sequence. Check it without run.")
    with _model(checkpoint, spec) as model, torch.no_grad():
        inputs = on_device({key: value for key, value in given.items() if _is_input(key, value)}, model.device)
        inputs |= {key: value[None] for key, value in inputs.items() if key in PER_TOKEN and np.ndim(value) == 1}
        if Execution.of(checkpoint.model).is_checkpointing and spec.architecture.kind == "decoder":
            inputs["use_cache"] = False
        if batch.task == "generate" and spec.architecture.kind == "decoder":
            inputs = _as_generate_would(inputs, spec)
        if is_two_part := spec.architecture.kind == "encoder-decoder" and spec.architecture.generates:
            inputs["decoder_input_ids"] = _decoder_inputs(model, batch, spec)
        # Any array with a value for each token goes with its sequence, such as LayoutLM's boxes.
        per_token = [key for key, value in inputs.items() if getattr(value, "shape", ())[:2] == batch.ids.shape]
        per_token = [key for key in per_token if key not in (*TOKEN_LAYOUT, *DECODER_INPUTS)]
        per_token = [key for key in per_token if not is_image_array_name(key)]
        together, differs, tolerance = _read(model, inputs), np.zeros(batch.ids.shape, bool), 0.0
        least_size = min(float(together.abs().max()), 1) if together.ndim == 2 else 1  # A new head's scores are small.
        for (row, columns), images in zip(batch.sequences, _images_of_each(model, inputs, batch), strict=True):
            own = {key: inputs[key][row, columns][None] for key in per_token} | images
            own["attention_mask"] = torch.ones_like(own["input_ids"])
            if is_two_part:
                own["decoder_input_ids"] = inputs["decoder_input_ids"][row, None]
            alone, found = _read(model, own)[0], together[row]
            if found.ndim == 1 or is_two_part:  # one result for the whole sequence
                gap = Gap.between(found, alone, model.dtype, least_size)
                differs[row, columns[0]] = gap.differs.any()
            elif batch.task == "generate":
                gap = Gap.between(found[-1], alone[-1], model.dtype)
                differs[row, -1] = gap.differs.any()
            else:
                gap = Gap.between(found[columns], alone, model.dtype)
                differs[row, columns] = gap.differs & _is_read(batch, row, columns)
            tolerance = gap.tolerance
        reruns = (
            Reruns.of(rerun_of(model, inputs).measure(tokens_to_change(inputs, batch.roles.special)))
            if inputs["input_ids"].ndim == 2
            else Reruns()
        )
        return AloneResult(differs, tolerance, len(batch.sequences), str(model.dtype).removeprefix("torch."), reruns)


def run_padded_sound(given: Mapping[str, Any], checkpoint: Checkpoint, spec: TokenSpec) -> PaddingEffect | str | None:
    with _model(checkpoint, spec) as model:
        return PaddingEffect.of(measure_padding(model, given))


def _images_of_each(model: Any, inputs: Mapping[str, Any], batch: ParsedBatch) -> list[dict[str, Any]]:
    """Part the batch's image arrays by sequence. Each has the next images, whose features fill its placeholders."""
    if not batch.has_media:
        return [{} for _ in batch.sequences]
    core = inside_wrappers(model) or model
    owner = next((each for each in (core.base_model, core) if hasattr(each, ENCODE)), None)
    encoder = owner and ImageEncoder(owner, core.get_decoder())
    if not encoder or (images := ImageArrays.of(encoder.arrays_in(inputs))) is None:
        raise PadwiseError("run=True cannot tell which of this model's images are whose. Check it without run.")
    parts, of_each = iter(images.parts()), []
    for row, columns in batch.sequences:
        try:
            own = encoder.take_images(parts, int((batch.ids[row, columns] == core.config.image_token_id).sum()))
        except ModelError as error:
            raise BatchError(f"In row {row + 1}, {error}. Join the images in the order of their rows.") from error
        of_each.append(images.joined(own, torch.cat) if own else {})
    return of_each


@contextmanager
def _model(checkpoint: Checkpoint, spec: TokenSpec) -> Iterator[Any]:
    """Yield the model, as a float32 copy where that is cheap, since half precision hides a small leak."""
    model: Any = checkpoint.model
    if model is None:
        checkpoint.require_runnable()
        model, _ = load_weights(checkpoint, spec.architecture, spec.architecture.head, torch.float32)
    elif (
        model.dtype != torch.float32
        and model.device.type == "cpu"
        and not getattr(model, "is_quantized", False)
        and model.num_parameters() <= _MOST_TO_COPY
    ):
        model = copy.deepcopy(model).float()
    with without_dropout(model):
        yield model


def _is_input(key: str, value: Any) -> bool:
    """Say whether the model takes this value. A collator may pass other columns through, such as each row's text."""
    if isinstance(value, list | tuple | np.ndarray):
        try:
            return key not in NOT_FOR_THE_MODEL and np.asarray(value).dtype.kind in "biuf"
        except ValueError:  # rows of unequal lengths
            return False
    return key not in NOT_FOR_THE_MODEL and value is not None


def _as_generate_would(inputs: dict[str, Any], spec: TokenSpec) -> dict[str, Any]:
    mask = inputs.get("attention_mask")
    if (
        inputs.get("position_ids") is not None
        or mask is None
        or mask.ndim != 2
        or "image_grid_thw" in inputs  # The model works its own out.
        or not spec.architecture.takes_positions
    ):
        return inputs
    return inputs | {"position_ids": (mask.long().cumsum(1) - 1).clamp(min=0)}


def _decoder_inputs(model: Any, batch: ParsedBatch, spec: TokenSpec) -> Tensor:
    """Make the decoder's inputs for both runs. They come from the labels, so that the whole answer is compared."""
    start = np.full((len(batch.ids), 1), spec.decoder_start.id if spec.decoder_start else 0)
    answers = start[:, :0] if batch.labels is None else batch.labels[:, :-1]
    return torch.from_numpy(np.hstack([start, np.where(answers < 0, start, answers)])).to(model.device)


def _read(model: Any, inputs: Mapping[str, Any]) -> Tensor:
    """Return logits, scores or hidden states: [rows, columns, size], or [rows, size] from a head that pools."""
    try:
        outputs = model(**inputs)
    except Exception as error:  # the model's own code has its say
        raise BatchError(
            f"The model fails on this batch: {first_line(error)}. Check it without run=True for the cause."
        ) from error
    if (starts := getattr(outputs, "start_logits", None)) is not None:
        return torch.stack([starts, outputs.end_logits], -1)
    read: Tensor = outputs[0]
    return read


def _is_read(batch: ParsedBatch, row: int, columns: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Flag the places that the loss reads, or every place if the batch has no labels."""
    if batch.labels is None:
        return np.ones(len(columns), bool)
    trained = batch.labels[row, columns] != IGNORE_INDEX
    return np.append(trained[1:], False) if batch.task == "causal" else trained
