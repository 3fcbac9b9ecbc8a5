"""Read the modules of a loaded `SentenceTransformer` or `CrossEncoder`, which its files may no longer describe."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from padwise.checkpoint.sentence_modules import Module, SentenceModules


class LoadedModule(Module):
    """A module whose weights are in memory, and not in its folder."""

    weights: Mapping[str, Tensor]


def is_sentence_model(model: object) -> bool:
    return any(each.__module__.startswith("sentence_transformers.") for each in type(model).__mro__)


def read_loaded_modules(model: Any) -> SentenceModules:
    """Return what the model would write into its files if it were saved now."""
    modules = tuple(_loaded(each, str(index) if index else "") for index, each in enumerate(model))
    names = ("model_type", "prompts", "default_prompt_name", "truncate_dim")
    settings = {name: value for name in names if (value := getattr(model, name, None)) is not None}
    if (activation := getattr(model, "activation_fn", None)) is not None:
        settings["activation_fn"] = _activation_name(activation)
    return SentenceModules(modules, {**modules[0].config, "max_seq_length": model.max_seq_length}, settings)


def _loaded(module: nn.Module, folder: str) -> LoadedModule:
    config: dict[str, Any] = getattr(module, "get_config_dict", dict)()
    if "activation_function" in config:
        config["activation_function"] = _activation_name(module.activation_function)
    loaded = LoadedModule(_class_name(module), folder, config)
    loaded.weights = {name: each.cpu() for name, each in module.state_dict().items()} if folder else {}
    return loaded


def _activation_name(activation: object) -> str:
    """Name an activation by its class, or by its `repr` if it has other arguments, so that it will be refused."""
    with suppress(TypeError):
        if repr(activation) == repr(type(activation)()):
            return _class_name(activation)
    return repr(activation)


def _class_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"
