"""What a sentence-transformers model's files say about turning its token states into one vector."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from json import loads
from pathlib import Path
from typing import Any

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.errors import ModelError, first_line

# The flags of older configs, in the order in which their vectors are joined.
_MODE_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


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

    def document(name: str) -> Any:
        return loads(path.read_text("utf-8-sig")) if (path := files.fetch(name)) else {}

    try:
        if not (modules := document("modules.json")):
            return SentenceConfig()
        pooling, after = {}, list[Dense | None]()
        for module in modules:
            match module["type"].rpartition(".")[2], module["path"]:
                case "Transformer", "":
                    continue
                case "Pooling", folder:
                    pooling = document(f"{folder}/config.json")
                case "Normalize", _:
                    after.append(None)
                case "Dense", folder if weights := files.fetch(f"{folder}/model.safetensors"):
                    activation = document(f"{folder}/config.json").get("activation_function") or "Tanh"
                    after.append(Dense(weights, activation.rpartition(".")[2]))
                case kind, folder:
                    raise ModelError(
                        f"{files.name}: padwise cannot run its {kind} module in {folder!r}. Use sentence-transformers."
                    )
        model, text = document("config_sentence_transformers.json"), document("sentence_bert_config.json")
        modes = pooling.get("pooling_mode") or [
            m for flag, m in _MODE_FLAGS.items() if pooling.get(f"pooling_mode_{flag}")
        ]
        return SentenceConfig(
            (modes,) if isinstance(modes, str) else tuple(modes),
            pooling.get("include_prompt", True),
            tuple(after),
            model.get("prompts") or {},
            model.get("default_prompt_name"),
            text.get("max_seq_length"),
            bool(text.get("do_lower_case")),
            model.get("truncate_dim"),
        )
    except ModelError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"its sentence-transformers files cannot be read ({first_line(error)})"
        raise ModelError(f"{files.name}: {cause}. Repair them, or download them again.") from error
