"""Measure whether masked pads change a loaded model's results, as they do through a convolution or a recurrence."""

import copy
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from padwise.batching.padding import Layout, Side, model_inputs
from padwise.batching.samples import require_close, sample_sequences, short_spans, without_dropout
from padwise.checkpoint.loading import quiet_transformers
from padwise.checkpoint.spec import TokenSpec
from padwise.errors import ModelError
from padwise.transformers_compat import is_sharded

_LENGTHS = (27, 3, 22)


def safe_width(model: PreTrainedModel, spec: TokenSpec, side: Side, pad_id: int) -> int | None:
    """The widest batch in which pads on this side change no result. None for any, or if the model cannot be run."""
    architecture = spec.architecture
    hides_later_tokens = architecture.kind == "decoder" and architecture.uses_attention_interface
    if architecture.kind == "encoder-decoder" or (side == "right" and hides_later_tokens) or is_sharded(model):
        return None
    # The model's own code may refuse the samples, or the short spans, which says nothing of its pads.
    no_autocast = torch.autocast(model.device.type, enabled=False) if model.device.type != "meta" else nullcontext()
    with suppress(Exception), quiet_transformers(), without_dropout(model), torch.no_grad(), no_autocast:
        model = _stand_in(model)
        if _pads_matter(model, spec, side, pad_id):
            return 0
        with short_spans(model) as spans:
            if spans and _pads_matter(model, spec, side, pad_id):
                return min(spans)
    return None


def _stand_in(module: Any) -> Any:
    """The same weights in modules of its own. A model may change itself when it sees a short input."""
    twin = copy.copy(module)
    twin._modules = {name: child if child is None else _stand_in(child) for name, child in module._modules.items()}
    twin._buffers = dict(module._buffers)
    if not hasattr(module, "_hf_hook"):  # by which accelerate moves weights and inputs between devices
        vars(twin).pop("forward", None)  # a wrapper, which would run the original
    return twin


def _pads_matter(model: PreTrainedModel, spec: TokenSpec, side: Side, pad_id: int) -> bool:
    forward = model.forward if model.can_generate() else model.base_model.forward

    def outputs(batch: Mapping[str, Any]) -> Tensor:
        inputs = {name: torch.from_numpy(array).to(model.device) for name, array in batch.items()}
        return torch.as_tensor(forward(**inputs)[0]).clamp(min=-1e4)  # a banned token's logit is infinite

    sequences = sample_sequences(spec, _LENGTHS)
    padded = model_inputs(spec, Layout.of(_LENGTHS, side), sequences, pad_id)
    alone = torch.cat([outputs({"input_ids": ids[None]})[0] for ids in sequences])
    try:
        require_close(outputs(padded)[padded["attention_mask"] == 1], alone, "", precision=model.dtype)
    except ModelError:
        return True
    return False
