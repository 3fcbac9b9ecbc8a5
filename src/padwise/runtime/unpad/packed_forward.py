"""A backbone's `forward`, wrapped so that it notices packed batches and keeps their sequences apart."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from padwise.batching.flat import UNPADDED, boundary_inputs
from padwise.errors import ModelError, PadwiseError
from padwise.records.unpacking import lengths_between, sequence_starts
from padwise.runtime.unpad.ragged import Boundaries, current_boundaries, separated
from padwise.transformers_compat import CACHE_ARGUMENTS, attention_name

_NO_CACHE = "Packed sequences cannot share a cache. Generate from padded batches."


def wrap(backbone: PreTrainedModel, position_offset: int) -> None:
    """A hook would not do: PEFT and others call `forward` itself, and would pass it by."""
    own = backbone.forward
    setattr(backbone, UNPADDED, vars(backbone).get("forward"))  # what `unwrap` puts back
    backbone.forward = update_wrapper(partial(_forward, backbone, own, position_offset), own)


def unwrap(backbone: PreTrainedModel) -> None:
    del backbone.forward
    if earlier := vars(backbone).pop(UNPADDED):
        backbone.forward = earlier


def _forward(
    backbone: PreTrainedModel, own: Callable[..., Any], position_offset: int, /, *args: Any, **kwargs: Any
) -> Any:
    inputs = dict(zip(inspect.signature(own).parameters, args, strict=False)) | kwargs if args else kwargs
    tokens = inputs.get("input_ids") if inputs.get("input_ids") is not None else inputs.get("inputs_embeds")
    if tokens is None or current_boundaries() or not (boundaries := _boundaries(tokens, inputs)):
        return own(*args, **kwargs)

    if not attention_name(backbone.config).startswith(UNPADDED):
        raise PadwiseError("The model's attention was changed, and packed sequences could leak. Call unpad again.")
    if _has_cache(inputs):
        raise PadwiseError(_NO_CACHE)
    shape = tuple(tokens.shape[:2])
    if inputs.get("position_ids") is None:
        positions = torch.full((shape[0] * shape[1],), position_offset, device=tokens.device)
        counted = boundary_inputs(boundaries.lengths, (-1,), position_offset)["position_ids"]
        positions[slice(None) if boundaries.real is None else boundaries.real] = positions.new_tensor(counted)
        inputs["position_ids"] = positions.view(shape)
    if inputs.get("attention_mask") is None:  # or transformers would work the row's boundaries into each mask
        inputs["attention_mask"] = torch.ones(shape, dtype=torch.long, device=tokens.device)
    else:  # which may number the sequences, where the model takes 0 and 1
        inputs["attention_mask"] = inputs["attention_mask"].bool().to(inputs["attention_mask"].dtype)
    with separated(boundaries):
        output = own(**inputs | {"use_cache": False})
    if not boundaries.layers_run:
        raise ModelError("its layers do not go through transformers' attention interface")
    return output


def _has_cache(inputs: Mapping[str, Any]) -> bool:
    return any(inputs.get(name) is not None for name in CACHE_ARGUMENTS)


def _boundaries(tokens: torch.Tensor, inputs: Mapping[str, Any]) -> Boundaries | None:
    """None if no row holds several sequences, or if the caller built a whole mask of their own."""
    names = ("attention_mask", "position_ids", "cu_seq_lens_q", "seq_idx")
    mask, positions, cu_seqlens, seq_idx = map(inputs.get, names)
    if tokens.ndim < 2 or tokens.shape[1] == 1:
        return None
    if mask is not None and (not torch.is_tensor(mask) or mask.shape != tokens.shape[:2]):
        return None
    if positions is None and cu_seqlens is None and seq_idx is None and (mask is None or mask.max() <= 1):
        return None
    if positions is not None and positions.ndim == 3:
        # Multimodal RoPE has time, height and width, and perhaps the text's own positions before them.
        positions = positions[0] if len(positions) == 4 else None
    if cu_seqlens is not None and _has_cache(inputs) and len(cu_seqlens) > 2:
        raise PadwiseError(_NO_CACHE)

    numbers = None if mask is None else mask.long().cpu().numpy()
    real = np.ones(tokens.shape[:2], bool) if numbers is None else numbers != 0
    starts = sequence_starts(real, _as_array(positions), _as_array(cu_seqlens), [numbers, _as_array(seq_idx)])
    if starts.sum(1).max() < 2:
        return None
    indexes = None if real.all() else torch.from_numpy(np.flatnonzero(real)).to(tokens.device)
    return Boundaries(lengths_between(starts[real]).tolist(), indexes)


def _as_array(tensor: torch.Tensor | None) -> NDArray[Any] | None:
    return None if tensor is None else tensor.cpu().numpy()
