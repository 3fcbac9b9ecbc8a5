"""sentence-transformers' modules after the first, each as a function of one sequence's features.

They run in numpy, without BLAS, so that a sequence's bits depend neither on its batch nor on the number of threads.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from padwise.checkpoint.files import WEIGHTS, ModelFiles
from padwise.checkpoint.sentence_modules import Module
from padwise.errors import ModelError, first_line
from padwise.runtime.pooling.activations import Activation, Floats, named_activation
from padwise.runtime.pooling.device_pooling import pool_on_device
from padwise.runtime.pooling.loaded_modules import LoadedModule
from padwise.runtime.pooling.unsupported import UnsupportedError, require_known

# The names of features, which modules' configs use too.
TOKENS, SENTENCE, SCORES = "token_embeddings", "sentence_embedding", "scores"
LAYERS, NEXT_TOKEN = "all_layer_embeddings", "causal_logits"

_WIRING = {"module_input_name", "module_output_name"}
_WIDTH = {"embedding_dimension", "word_embedding_dimension"}


@dataclass(frozen=True)
class FeatureStep:
    """A module as a function that reads one feature, and writes one."""

    name: str
    reads: str
    writes: str
    apply: Callable[[Floats, int], Floats]  # also takes the number of the prompt's tokens
    on_device: Callable[[Tensor, Tensor, int], Tensor] | None = None  # the same for a batch, with its mask


def _weighted_mean(states: Floats, skipped: int) -> Floats:
    weights = np.arange(skipped + 1, len(states) + 1, dtype=np.float32)
    return np.asarray((states[skipped:] * weights[:, None]).sum(0) / max(float(weights.sum()), 1))


# From a sequence's states, and how many of the first to leave out.
_POOLINGS: dict[str, Callable[[Floats, int], Floats]] = {
    "cls": lambda states, skipped: states[skipped if skipped < len(states) else 0],
    "mean": lambda states, skipped: states[skipped:].sum(0) / max(len(states) - skipped, 1),
    "lasttoken": lambda states, skipped: states[-1] if skipped < len(states) else np.zeros_like(states[-1]),
    "max": lambda states, skipped: states[skipped:].max(0, initial=-np.inf),
    "mean_sqrt_len_tokens": lambda states, skipped: states[skipped:].sum(0) / max(len(states) - skipped, 1) ** 0.5,
    "weightedmean": _weighted_mean,
}


def pooling_step(modes: tuple[str, ...], *, pools_prompt: bool = True) -> FeatureStep:
    if unknown := [mode for mode in modes if mode not in _POOLINGS]:
        raise UnsupportedError(f"the pooling {unknown[0]!r}")

    def pool(states: Floats, prompt_length: int) -> Floats:
        if states.ndim != 2:
            raise ValueError("it is given one vector, and not one for each token")
        return np.concatenate([_POOLINGS[mode](states, 0 if pools_prompt else prompt_length) for mode in modes])

    def pool_batch(states: Tensor, mask: Tensor, prompt_length: int) -> Tensor:
        return pool_on_device(states, mask, modes, 0 if pools_prompt else prompt_length)

    return FeatureStep("Pooling", TOKENS, SENTENCE, pool, pool_batch)


def normalized(values: Floats) -> Floats:
    return np.asarray(values / np.maximum(np.sqrt(np.square(values).sum(-1, keepdims=True)), np.float32(1e-12)))


def read_step(module: Module, files: ModelFiles, modes: tuple[str, ...] | None = None) -> FeatureStep:
    """Turn a module into a step. `modes` stand in for those of a Pooling module."""
    if not module.is_built_in or module.kind not in ("Pooling", *_READERS):
        raise UnsupportedError(f"its module {module.type} in {module.folder!r}")
    if not module.config and module.kind not in ("Normalize", "Dropout") and not (module.kind == "Pooling" and modes):
        raise ModelError(f"{files.name}: lacks {module.config_file}. Copy it from the model that this was made from.")
    if module.kind != "Pooling":
        return _READERS[module.kind](module, files)
    flags = [key for key in module.config if key.startswith("pooling_mode")]
    require_known(module.config, {*_WIDTH, *flags, "include_prompt"}, module.config_file)
    return pooling_step(modes or module.modes, pools_prompt=module.config.get("include_prompt", True))


def _normalize(module: Module, _: ModelFiles) -> FeatureStep:
    require_known(module.config, _WIRING, module.config_file)
    return _wired(module, normalized)


def _dense(module: Module, files: ModelFiles) -> FeatureStep:
    config, weights = module.config, _weights(module, files)
    known = {*_WIRING, "in_features", "out_features", "bias", "activation_function", "use_residual"}
    require_known(config, known, module.config_file)
    own = {key.split(".", 1)[1]: value for key, value in weights.items() if key.startswith("activation_function.")}
    activate = named_activation(config.get("activation_function", "torch.nn.Tanh"), own)
    weight = weights["linear.weight"].numpy()
    bias = weights["linear.bias"].numpy() if config.get("bias", True) else np.float32(0)
    is_projected = config.get("use_residual") and weight.shape[0] != weight.shape[1]
    projection = weights["residual.weight"].numpy() if is_projected else None

    def apply(values: Floats) -> Floats:
        result = activate(_product(values, weight) + bias)
        if not config.get("use_residual"):
            return result
        return result + (values if projection is None else _product(values, projection))

    return _wired(module, apply)


def _layer_norm(module: Module, files: ModelFiles) -> FeatureStep:
    require_known(module.config, {"dimension"}, module.config_file)
    weights = _weights(module, files)
    scale, bias = weights["norm.weight"].numpy(), weights["norm.bias"].numpy()
    return _wired(module, lambda values: (values - values.mean()) / np.sqrt(values.var() + 1e-5) * scale + bias)


def _weighted_layers(module: Module, files: ModelFiles) -> FeatureStep:
    require_known(module.config, {*_WIDTH, "layer_start", "num_hidden_layers"}, module.config_file)
    weights, first = _weights(module, files)["layer_weights"].numpy(), module.config.get("layer_start", 4)
    return FeatureStep(
        module.kind, LAYERS, TOKENS, lambda layers, _: (layers[first:] * weights[:, None, None]).sum(0) / weights.sum()
    )


def _logit_score(module: Module, _: ModelFiles) -> FeatureStep:
    config = module.config
    require_known(config, {"true_token_id", "false_token_id", "module_input_name"}, module.config_file)
    yes, no = config["true_token_id"], config.get("false_token_id")

    def score(logits: Floats, _: int) -> Floats:
        return np.array([logits[-1, yes] - (0 if no is None else logits[-1, no])], np.float32)

    return FeatureStep(module.kind, config.get("module_input_name", NEXT_TOKEN), SCORES, score)


_READERS: dict[str, Callable[[Module, ModelFiles], FeatureStep]] = {
    "Normalize": _normalize,
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "WeightedLayerPooling": _weighted_layers,
    "LogitScore": _logit_score,
    "Dropout": lambda module, _: _wired(module, lambda values: values),
}


def _wired(module: Module, function: Activation) -> FeatureStep:
    reads = module.config.get("module_input_name", SENTENCE)
    return FeatureStep(
        module.kind, reads, module.config.get("module_output_name") or reads, lambda values, _: function(values)
    )


def _product(values: Floats, weight: Floats) -> Floats:
    return np.asarray(np.einsum("...i,oi->...o", values, weight))


def _weights(module: Module, files: ModelFiles) -> Mapping[str, Any]:
    if isinstance(module, LoadedModule):
        return {name: tensor.float() for name, tensor in module.weights.items()}
    if not (path := files.fetch(f"{module.folder}/{WEIGHTS}") or files.fetch(f"{module.folder}/pytorch_model.bin")):
        raise ModelError(f"{files.name}: lacks {module.folder}/{WEIGHTS}. Download the model again.")
    try:
        found = load_file(path) if path.name == WEIGHTS else torch.load(path, "cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, SafetensorError, UnpicklingError) as error:
        raise ModelError(f"{path}: cannot be read ({first_line(error)}). Download it again.") from error
    return {name: tensor.detach().float() for name, tensor in found.items()}
