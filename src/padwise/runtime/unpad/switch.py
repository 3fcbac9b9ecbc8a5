"""`unpad`: switch a model to ragged attention, and prove on the model itself that this changes no result."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from padwise.batching.flat import UNPADDED, boundary_inputs, is_unpadded
from padwise.batching.padding import Layout, choose_pad_id, model_inputs
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.files import ModelFiles
from padwise.checkpoint.loading import quiet_transformers
from padwise.checkpoint.spec import TokenSpec, build_spec
from padwise.errors import ModelError
from padwise.runtime.models import transformers_model, without_dropout
from padwise.runtime.self_test import reason_for, require_close, sample_sequences
from padwise.runtime.unpad import packed_forward
from padwise.runtime.unpad.ragged import NAMES
from padwise.transformers_compat import attention_name, attention_restorer, set_attention

Model = TypeVar("Model")

_LENGTHS = (5, 9, 9, 3)
_WATCHED = slice(5, 14)  # the second sequence, which has a neighbour on each side


def unpad(model: Model) -> Model:
    """In place, make attention run for each sequence apart on flat and packed batches. Returns the model.

    Other batches go through the model's attention as before, and nothing of this is saved with it.

    Args:
        model: A loaded transformers model, bare or inside PEFT's wrapper. Call this before DDP, FSDP or `torch.compile`
            wraps it.

    Raises:
        ModelError: If a self-test shows that a packed sequence does not get the result that it gets alone. The model is
            then as it was.
    """
    core = transformers_model(model)
    if is_unpadded(core):
        return model
    try:
        make_ragged(core, build_spec(Checkpoint(ModelFiles(""), ModelFiles(""), core.config, model=core)))
    except Exception as error:  # the model's own code, given what it did not expect
        raise ModelError(
            f"{type(core).__name__} cannot keep packed sequences apart: {reason_for(error)}. The model is unchanged. "
            "Use padded batches, with TokenBudgetSampler to keep the pads few."
        ) from error
    return model


def make_ragged(model: PreTrainedModel, spec: TokenSpec) -> None:
    """Raises `ModelError` with the bare reason, or whatever the model raises."""
    _require_packable(model, spec)
    own = attention_name(model.config)
    with without_dropout(model), quiet_transformers(), _plain_autograd(model.device):
        # Flash and flex attention pick their kernel by the name that we replace, so we cannot build on them.
        *others, last = [own] if own in NAMES else NAMES
        for attention in others:
            with suppress(ValueError):
                return _switch(model, spec, attention)
        return _switch(model, spec, last)


def _require_packable(model: PreTrainedModel, spec: TokenSpec) -> None:
    if spec.architecture.kind == "encoder-decoder":
        raise ModelError("it is an encoder-decoder")
    if not spec.architecture.takes_positions:
        raise ModelError("it takes no position_ids, by which a new sequence could start")
    is_one_tower = model.config.base_config_key == "text_config" or "text_config" in model.config.sub_configs
    if is_one_tower and not model.can_generate():
        raise ModelError("it is the text side of an image or audio model, and those may read their pads by design")


def _switch(model: PreTrainedModel, spec: TokenSpec, attention: str) -> None:
    embedding = model.get_input_embeddings()
    backbones = [
        module
        for module in model.base_model.modules()
        if isinstance(module, PreTrainedModel) and UNPADDED not in vars(module) and embedding in module.modules()
    ]
    restore_attention = attention_restorer(model)

    sequences = sample_sequences(spec, _LENGTHS)
    if (mask_id := getattr(model.config, "mask_token_id", -1)) in range(spec.embedding_rows or 0):
        sequences[2][::2] = mask_id  # some embeddings are scaled by the share of these in their row
    layout = Layout.of(_LENGTHS, "left")
    padded = model_inputs(spec, layout, sequences, choose_pad_id(spec))
    flat = {"input_ids": np.concatenate(sequences)[None]}
    flat["position_ids"] = boundary_inputs(_LENGTHS, (1, -1), spec.position_offset)["position_ids"]
    with torch.no_grad():
        alone = torch.cat([_states(model, {"input_ids": ids[None]}) for ids in sequences])
        padded_before = _states(model, padded)

    for backbone in backbones:
        packed_forward.wrap(backbone, spec.position_offset)
    try:
        set_attention(model, NAMES[attention])
        if attention_name(model.config) != NAMES[attention]:
            raise ModelError("its attention does not go through transformers' attention interface")
        require_close(_isolated_states(model, flat), alone, "its results differ", precision=model.dtype)
        with torch.no_grad():
            require_close(_states(model, padded), padded_before, "its padded results change", precision=model.dtype)
    except BaseException:
        for backbone in backbones:
            packed_forward.unwrap(backbone)
        restore_attention()
        raise


def _states(model: PreTrainedModel, batch: dict[str, Any]) -> Tensor:
    """The last hidden state of each real token."""
    inputs = {key: torch.from_numpy(value).to(model.device) for key, value in batch.items()}
    states: Tensor = model.base_model(**inputs)[0].to(model.dtype)
    return states[inputs["attention_mask"].bool().to(states.device)] if "attention_mask" in inputs else states[0]


def _isolated_states(model: PreTrainedModel, flat: dict[str, Any]) -> Tensor:
    """Raises if a sequence's gradient reaches its neighbours. Unlike a comparison, that is exact in any precision."""
    embedded: list[Tensor] = []

    def watch(module: Any, args: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(watch):
        states = _states(model, flat)
    # Not a plain sum, which a final layer norm makes constant.
    weights = torch.linspace(-1, 1, states.shape[-1], device=states.device)
    (gradient,) = torch.autograd.grad((states[_WATCHED] * weights).mean(), embedded[0])
    gradient[0, _WATCHED] = 0
    if (gradient.abs() > 0).any():
        raise ModelError("a layer outside attention, such as a recurrence or a convolution, mixes neighbouring tokens")
    return states.detach()


@contextmanager
def _plain_autograd(device: torch.device) -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        yield
