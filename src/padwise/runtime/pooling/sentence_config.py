"""What a sentence-transformers model's files say about turning its token states into one vector."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.sentence_modules import read_sentence_modules
from padwise.errors import ModelError


@dataclass(frozen=True)
class Dense:
    weights: Path
    activation: str  # the name of a class in torch.nn


@dataclass(frozen=True)
class SentenceConfig:
    modes: tuple[str, ...] = ()
    pools_prompt: bool = True
    after_pooling: tuple[Dense | None, ...] = ()  # None normalises
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None  # a key of `prompts`
    max_length: int | None = None
    lower_case: bool = False
    dimension: int | None = None  # vectors are cut to this


def read_sentence_config(checkpoint: Checkpoint) -> SentenceConfig:
    """The defaults, for a model that has no such files."""
    files = checkpoint.own_files
    found, after = read_sentence_modules(files), list[Dense | None]()
    for kind, folder, config in found.modules:
        if kind == "Normalize":
            after.append(None)
        elif kind == "Dense" and (weights := files.fetch(f"{folder}/model.safetensors")):
            after.append(Dense(weights, str(config.get("activation_function") or "Tanh").rpartition(".")[2]))
        elif kind != "Pooling" and (kind, folder) != ("Transformer", ""):
            raise ModelError(
                f"{files.name}: padwise cannot run its {kind} module in {folder!r}. Use sentence-transformers."
            )
    return SentenceConfig(
        found.modes,
        found.pooling.config.get("include_prompt", True) if found.pooling else True,
        tuple(after),
        found.prompts,
        found.model_settings.get("default_prompt_name"),
        found.max_length,
        bool(found.text_settings.get("do_lower_case")),
        found.model_settings.get("truncate_dim"),
    )
