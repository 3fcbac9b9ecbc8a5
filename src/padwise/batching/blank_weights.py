"""Lend a model random weights for a self-test, wherever its own would hide what it does once it is loaded or trained.

No signal passes a weight that is still zero, so a test would take any model for causal and any pad for harmless.
The weights are swapped in the private tables of torch's modules.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from padwise.checkpoint.loaded.stand_in import without_dropout
from padwise.checkpoint.loading import quiet_transformers
from padwise.transformers_compat import initialise_buffers, loads_on_first_rank_only

_LEAST, _MOST = 1e-20, 1e8  # A weight's largest value lies outside these only in memory that was never written.


@contextmanager
def self_testing(model: PreTrainedModel) -> Iterator[None]:
    """Turn off the model's dropout, mixed precision and transformers' log, and replace its blank weights."""
    with (
        quiet_transformers(),
        without_dropout(model),
        _without_blank_weights(model),
        torch.autocast(model.device.type, enabled=False),
    ):
        yield


@contextmanager
def _without_blank_weights(model: PreTrainedModel) -> Iterator[None]:
    """Replace the weights that are blank, or all of them if the model is not loaded, and then put its own back."""
    modules = list(model.modules())
    before = [(held, dict(held)) for module in modules for held in (module._parameters, module._buffers)]
    is_offloaded = hasattr(model, "hf_device_map")  # accelerate brings in its meta weights for each call
    weights = [
        (module, name, weight)
        for module in modules
        for name, weight in module._parameters.items()
        if type(weight) is nn.Parameter and weight.is_floating_point() and not (weight.is_meta and is_offloaded)
    ]
    blank = [(module, name, weight) for module, name, weight in weights if _is_blank(name, weight)]
    embedding = model.get_input_embeddings()
    # The rank that has the real weights takes the same random ones, so that all ranks decide alike.
    is_unloaded = loads_on_first_rank_only() or any(module is embedding for module, _, _ in blank)
    random = cache(_random_weight)  # Layers share one set, so a large model needs the memory of about one layer.
    try:
        with torch.inference_mode(False):
            if is_unloaded:
                initialise_buffers(model)
            for module, name, weight in weights if is_unloaded else blank:
                device = torch.device("cpu") if weight.is_meta else weight.device
                module._parameters[name] = random(weight.shape, weight.dtype, device, "bias" in name)
        yield
    finally:
        for held, own in before:
            held.update(own)


def _is_blank(name: str, weight: Tensor) -> bool:
    if weight.is_meta or not weight.numel() or weight.element_size() < 2:  # torch has no `aminmax` in 8 bits
        return weight.is_meta
    least, most = map(float, weight.detach().aminmax())
    if not -_MOST < least <= most < _MOST:
        return True
    is_constant_matrix = least == most and weight.squeeze().ndim > 1
    return "bias" not in name and (is_constant_matrix or max(-least, most) < _LEAST)


def _random_weight(shape: torch.Size, dtype: torch.dtype, device: torch.device, is_bias: bool) -> nn.Parameter:
    values, generator = torch.empty(shape, device="cpu"), torch.Generator().manual_seed(0)
    if len(shape) > 1:
        values.normal_(0, 0.5 * max(1, *shape[-2:]) ** -0.5, generator=generator)
    else:  # a bias, or else a norm's scale or a gate
        values.normal_(0 if is_bias else 1, 0.02, generator=generator)
    return nn.Parameter(values.to(device, dtype), requires_grad=False)
