"""Run a batch, and each of its sequences alone, and compare what the model's head reads."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padwise.audit.measure.batch.examined import AloneResult
from padwise.audit.measure.batch.execution import Execution
from padwise.audit.measure.batch.parsed_batch import ParsedBatch
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.loaded.stand_in import without_dropout
from padwise.checkpoint.spec import TokenSpec
from padwise.errors import BatchError, PadwiseError, first_line
from padwise.records.record import IGNORE_INDEX, LOSS_MASKS
from padwise.runtime.models import load_weights

_MOST_TO_COPY = 2**30  # parameters, for a float32 copy on the CPU
_TARGETS = ("labels", "shift_labels", "label", "start_positions", "end_positions", "num_items_in_batch", *LOSS_MASKS)
_NOT_INPUTS = (*_TARGETS, "logits_to_keep", "length", "seq_lengths", "special_tokens_mask", "offset_mapping")
_PER_TOKEN = ("input_ids", "attention_mask", "position_ids", "token_type_ids")


def run_alone(given: Mapping[str, Any], batch: ParsedBatch, checkpoint: Checkpoint, spec: TokenSpec) -> AloneResult:
    if batch.has_media:
        raise PadwiseError("run=True cannot part a batch's images or sound by sequence. Check it without run.")
    with _model(checkpoint, spec) as model, torch.no_grad():
        inputs = {key: _on(model.device, value) for key, value in given.items() if _is_input(key, value)}
        inputs |= {key: value[None] for key, value in inputs.items() if key in _PER_TOKEN and np.ndim(value) == 1}
        if Execution.of(checkpoint.model).is_checkpointing and spec.architecture.kind == "decoder":
            inputs["use_cache"] = False
        if batch.task == "generate" and spec.architecture.kind == "decoder":
            inputs = _as_generate_would(inputs, spec)
        if is_two_part := spec.architecture.kind == "encoder-decoder" and spec.architecture.generates:
            inputs["decoder_input_ids"] = _decoder_inputs(model, batch, spec)
        together, tolerance = _read(model, inputs), _tolerance(model)
        differs = np.zeros(batch.ids.shape, bool)
        for row, columns in batch.sequences:
            own = {
                key: inputs[key][row, columns][None]
                for key in ("input_ids", "token_type_ids")
                if inputs.get(key) is not None
            }
            own["attention_mask"] = torch.ones_like(own["input_ids"])
            if is_two_part:
                own["decoder_input_ids"] = inputs["decoder_input_ids"][row, None]
            alone, found = _read(model, own)[0], together[row]
            if found.ndim == 1 or is_two_part:  # one result for the whole sequence
                differs[row, columns[0]] = _is_far(found, alone, tolerance).any()
            elif batch.task == "generate":
                differs[row, -1] = _is_far(found[-1], alone[-1], tolerance).any()
            else:
                differs[row, columns] = _is_far(found[columns], alone, tolerance) & _is_read(batch, row, columns)
        return AloneResult(differs, tolerance, len(batch.sequences), str(model.dtype).removeprefix("torch."))


@contextmanager
def _model(checkpoint: Checkpoint, spec: TokenSpec) -> Iterator[Any]:
    """In float32 where that is cheap, since half precision hides a small leak. The caller's own is left as it was."""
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
    """A collator may pass other columns through, such as each row's text."""
    if isinstance(value, list | tuple | np.ndarray):
        try:
            return key not in _NOT_INPUTS and np.asarray(value).dtype.kind in "biuf"
        except ValueError:  # rows of unequal lengths
            return False
    return key not in _NOT_INPUTS and value is not None


def _on(device: torch.device, value: Any) -> Any:
    if isinstance(value, list | tuple | np.ndarray):
        value = torch.as_tensor(np.asarray(value))
    return value.to(device) if isinstance(value, Tensor) else value


def _as_generate_would(inputs: dict[str, Any], spec: TokenSpec) -> dict[str, Any]:
    mask = inputs.get("attention_mask")
    if (
        inputs.get("position_ids") is not None
        or mask is None
        or mask.ndim != 2
        or not spec.architecture.takes_positions
    ):
        return inputs
    return inputs | {"position_ids": (mask.long().cumsum(1) - 1).clamp(min=0)}


def _decoder_inputs(model: Any, batch: ParsedBatch, spec: TokenSpec) -> Tensor:
    """Any will do, since both runs get the same. The labels make the comparison cover the whole answer."""
    start = np.full((len(batch.ids), 1), spec.decoder_start.id if spec.decoder_start else 0)
    answers = start[:, :0] if batch.labels is None else batch.labels[:, :-1]
    return torch.from_numpy(np.hstack([start, np.where(answers < 0, start, answers)])).to(model.device)


def _read(model: Any, inputs: Mapping[str, Any]) -> Tensor:
    """Logits, scores or hidden states: [rows, columns, size], or [rows, size] from a head that pools."""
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
    """With labels, only the places that the loss reads."""
    if batch.labels is None:
        return np.ones(len(columns), bool)
    trained = batch.labels[row, columns] != IGNORE_INDEX
    return np.append(trained[1:], False) if batch.task == "causal" else trained


def _tolerance(model: Any) -> float:
    is_tf32 = model.dtype == torch.float32 and model.device.type == "cuda"  # which has the digits of float16
    return max(2e-4, 16 * torch.finfo(torch.float16 if is_tf32 else model.dtype).eps)


def _is_far(found: Tensor, expected: Tensor, tolerance: float) -> NDArray[np.bool_]:
    """For each vector. One short of size 1, such as a score near zero, is held to the same absolute error."""
    found, expected = found.float(), expected.float()
    is_near = (found - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1).clamp(min=1)
    return ~np.atleast_1d(is_near.cpu().numpy())
