"""Find the pads of a decoder's input. Most collators mark them only in the labels."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from padwise.batch_keys import IGNORE_INDEX
from padwise.batching.pad_limits import pad_places
from padwise.errors import PadwiseError
from padwise.runtime.unpad.boundaries import Boundaries, has, has_cache, is_padding_mask, on_host, read_boundaries
from padwise.runtime.unpad.labels import LABELS_ON_PADS
from padwise.runtime.unpad.unpadding import Unpadding

_MASK = "decoder_attention_mask"
_PADS_BEFORE_ANSWER = (
    "In a row of this batch, the decoder would read pads before its answer. Pad labels on the right. "
    "To leave a part of an answer untrained, pass its ids as decoder_input_ids."
)


def with_decoder_mask(unpadding: Unpadding, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the inputs with a mask for the decoder, if their labels show its pads. Raises if pads would be read."""
    require_unpacked(boundaries := read_boundaries(inputs))
    model, labels, ids = unpadding.planner.model, inputs.get("labels"), inputs.get("decoder_input_ids")
    has_own_input = ids is not None or has(inputs, "decoder_inputs_embeds")
    if not (model.can_generate() and isinstance(labels, Tensor) and labels.ndim == 2):
        if not has_own_input and boundaries and set(pad_places(boundaries.real)) - {"right"}:
            raise PadwiseError(
                f"{type(model).__name__} gives its input to its decoder too, with no mask. Pad on the right."
            )
        return dict(inputs)
    if has(inputs, _MASK):
        _require_fitting_mask(inputs[_MASK], labels, has_own_input=has_own_input)
        return dict(inputs)
    if has_cache(inputs) or has(inputs, "decoder_inputs_embeds") or (ids is not None and ids.shape != labels.shape):
        return dict(inputs)
    is_real = _real_in_labels(unpadding, labels) if ids is None else _real_in_ids(model.config, ids, labels)
    is_real[:, 0] = True  # the start token
    return {**inputs, _MASK: is_real.long()}


def _require_fitting_mask(mask: Any, labels: Tensor, *, has_own_input: bool) -> None:
    if not is_padding_mask(mask) or mask.shape != labels.shape:
        return
    if ((labels != IGNORE_INDEX) & (mask == 0).to(labels.device)).any():
        raise PadwiseError(LABELS_ON_PADS.format(_MASK))
    # The model shifts the labels for its input, and not the mask. So the start token would stand under a 0.
    if not has_own_input and set(pad_places(on_host(mask) != 0)) - {"right"}:
        raise PadwiseError(_PADS_BEFORE_ANSWER)


def _real_in_labels(unpadding: Unpadding, labels: Tensor) -> Tensor:
    """The model's input is its start token and then the labels, with its pad for each -100."""
    is_real = _up_to_last(is_trained := labels != IGNORE_INDEX)
    if (is_real & ~is_trained)[:, 0].any():
        raise PadwiseError(_PADS_BEFORE_ANSWER)
    if unpadding.masks_pad_ids:
        config = unpadding.planner.model.config
        has_pad_id = (~is_trained | (labels == config.pad_token_id))[:, :-1] & is_real[:, 1:]
        if has_pad_id.any() or config.decoder_start_token_id == config.pad_token_id:
            raise PadwiseError(
                "This model hides each pad id from its decoder, and one stands before the end of an answer. "
                "Pass decoder_input_ids, as DataCollatorForSeq2Seq(tokenizer, model) does."
            )
    return is_real


def _real_in_ids(config: Any, ids: Tensor, labels: Tensor) -> Tensor:
    """A row's pads are the pad ids at its end that have no label."""
    pad_id = getattr(config, "pad_token_id", None)
    is_trained, is_pad_id = (
        labels != IGNORE_INDEX,
        ids.to(labels.device) == (IGNORE_INDEX if pad_id is None else pad_id),
    )
    if (~is_trained[:, :1] & is_pad_id[:, 1:2] & _up_to_last(is_trained)[:, 1:2]).any():
        raise PadwiseError(_PADS_BEFORE_ANSWER)
    return _up_to_last(is_trained | ~is_pad_id)


def _up_to_last(marks: Tensor) -> Tensor:
    return marks.flip(1).cumsum(1).flip(1) > 0


def require_unpacked(boundaries: Boundaries | None) -> None:
    if boundaries and boundaries.is_packed:
        raise PadwiseError(
            "This batch has several sequences in a row, and nothing says which of a decoder's tokens are whose. "
            "Give an encoder-decoder padded batches, which unpad runs without their pads."
        )
