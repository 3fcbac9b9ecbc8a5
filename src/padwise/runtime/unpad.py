"""`unpad`: switch a model to ragged attention, and prove on the model itself that this changes no result."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from padwise.batching.flat import UNPADDED, boundary_inputs, is_unpadded
from padwise.batching.padding import Layout, choose_pad_id, model_inputs
from padwise.errors import ModelError, first_line
from padwise.runtime import packed_forward
from padwise.runtime.models import without_dropout
from padwise.runtime.ragged import NAMES
from padwise.tokens.checkpoint import Checkpoint
from padwise.tokens.files import ModelFiles
from padwise.tokens.loading import quiet_transformers
from padwise.tokens.spec import TokenSpec, build_spec

Model = TypeVar("Model")

_LENGTHS = (5, 9, 9, 3)
_WATCHED = slice(5, 14)  # the second sequence, which has a neighbour on each side


def unpad(model: Model) -> Model:
    """In place, make attention run for each sequence apart on flat and packed batches. Returns the model.

    Other batches go through the model's attention as before, and nothing of this is saved with it. Raises `ModelError`,
    leaving the model as it was, unless a packed batch proves to give each sequence the result that it gets alone.
    """
    core = _transformers_model(model)
    if is_unpadded(core):
        return model
    spec = build_spec(Checkpoint(ModelFiles(""), ModelFiles(""), core.config, model=core))
    own = core.config._attn_implementation
    try:
        _require_packable(core, spec)
        with without_dropout(core), quiet_transformers(), _plain_autograd(core.device):
            # Flash and flex attention pick their kernel by the name that we replace, so we cannot build on them.
            *others, last = [own] if own in NAMES else NAMES
            for attention in others:
                try:
                    _switch(core, spec, attention)
                    return model
                except ValueError:
                    continue
            _switch(core, spec, last)
    except Exception as error:  # the model's own code, given what it did not expect
        reason = str(error) if isinstance(error, ValueError) else f"it fails on a packed batch ({first_line(error)})"
        raise ModelError(
            f"{type(core).__name__} cannot keep packed sequences apart: {reason.rstrip('.')}. The model is unchanged. "
            "Use padded batches, with TokenBudgetSampler to keep the pads few."
        ) from error
    return model


def _transformers_model(model: Any) -> Any:
    """The model inside any wrappers, such as PEFT's, DistributedDataParallel and torch.compile."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    core = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if core is None:
        raise ModelError(f"unpad takes a loaded transformers model, not {type(model).__name__}. Load it first.")
    if any(getattr(each, "is_prompt_learning", False) for each in getattr(model, "peft_config", {}).values()):
        raise ModelError(
            "Prompt tuning puts its tokens before a row's first sequence only. Use LoRA, or padded batches."
        )
    return core


def _require_packable(model: Any, spec: TokenSpec) -> None:
    if spec.architecture.kind == "encoder-decoder":
        raise ModelError("it is an encoder-decoder")
    if not spec.architecture.takes_positions:
        raise ModelError("it takes no position_ids, by which a new sequence could start")
    is_one_tower = model.config.base_config_key == "text_config" or "text_config" in model.config.sub_configs
    if is_one_tower and not model.can_generate():
        raise ModelError("it is the text side of an image or audio model, and those may read their pads by design")


def _switch(model: Any, spec: TokenSpec, attention: str) -> None:
    embedding = model.get_input_embeddings()
    backbones = [
        module
        for module in model.base_model.modules()
        if isinstance(module, PreTrainedModel) and UNPADDED not in vars(module) and embedding in module.modules()
    ]
    configs = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
    before = [config._attn_implementation for config in configs]

    first = min(spec.position_offset + 100, (spec.embedding_rows or 1) // 2)  # past the special tokens
    random = np.random.default_rng(0)
    sequences = [random.integers(first, min(spec.embedding_rows or 1, first + 1000), length) for length in _LENGTHS]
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
        model.set_attn_implementation(NAMES[attention])
        if model.config._attn_implementation != NAMES[attention]:
            raise ModelError("its attention does not go through transformers' attention interface")
        _require_close(_isolated_states(model, flat), alone, "a packed sequence's results differ from its own")
        with torch.no_grad():
            _require_close(_states(model, padded), padded_before, "its results on padded batches would change")
    except BaseException:
        for backbone in backbones:
            packed_forward.unwrap(backbone)
        for config, name in zip(configs, before, strict=True):
            config._attn_implementation = name
        raise


def _states(model: Any, batch: dict[str, Any]) -> Tensor:
    """The last hidden state of each real token."""
    inputs = {key: torch.from_numpy(value).to(model.device) for key, value in batch.items()}
    states: Tensor = model.base_model(**inputs)[0].to(model.dtype)
    return states[inputs["attention_mask"].bool().to(states.device)] if "attention_mask" in inputs else states[0]


def _isolated_states(model: Any, flat: dict[str, Any]) -> Tensor:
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


def _require_close(found: Tensor, expected: Tensor, problem: str) -> None:
    difference = float((found.float() - expected.float()).norm() / expected.float().norm())
    if not difference <= max(1e-3, 16 * torch.finfo(found.dtype).eps):
        raise ModelError(f"{problem}, by {difference:.1%}")


@contextmanager
def _plain_autograd(device: torch.device) -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        yield
