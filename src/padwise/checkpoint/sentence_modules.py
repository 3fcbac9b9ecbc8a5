"""The modules that sentence-transformers puts after a model, as its files list them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from padwise.checkpoint.files import ModelFiles
from padwise.errors import ModelError, first_line

MODULES, TEXT_SETTINGS, MODEL_SETTINGS = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
# The flags of older configs, in the order in which their vectors are joined.
_MODE_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


class Module(NamedTuple):
    kind: str  # its class, such as Pooling
    folder: str
    config: Mapping[str, Any]  # empty if the file is missing

    @property
    def config_file(self) -> str:
        return f"{self.folder}/config.json"


@dataclass(frozen=True)
class SentenceModules:
    modules: tuple[Module, ...] = ()
    text_settings: Mapping[str, Any] = field(default_factory=dict)
    model_settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def pooling(self) -> Module | None:
        return next((module for module in self.modules if module.kind == "Pooling"), None)

    @property
    def modes(self) -> tuple[str, ...]:
        config = self.pooling.config if self.pooling else {}
        modes = config.get("pooling_mode") or [
            m for flag, m in _MODE_FLAGS.items() if config.get(f"pooling_mode_{flag}")
        ]
        return (modes,) if isinstance(modes, str) else tuple(modes)

    @property
    def steps(self) -> list[str]:
        """What is done to the token states, such as "mean pooling" and "Normalize", but for lost modules."""
        kept = (each.kind for each in self.modules if each.kind != "Transformer" and each not in self.without_config)
        return [f"{'+'.join(self.modes)} pooling" if kind == "Pooling" else kind for kind in kept]

    @property
    def without_config(self) -> list[Module]:
        """Those that cannot be loaded for it."""
        return [module for module in self.modules if module.kind in ("Pooling", "Dense") and not module.config]

    @property
    def max_length(self) -> int | None:
        length = self.text_settings.get("max_seq_length")
        return length if type(length) is int else None

    @property
    def prompts(self) -> dict[str, str]:
        return dict(self.model_settings.get("prompts") or {})


def read_sentence_modules(files: ModelFiles) -> SentenceModules:
    """None of them, for a model that has no such files."""

    def document(name: str) -> Any:
        path = files.fetch(name) if "/" in name else files.paths.get(name)  # a subfolder's are fetched on demand
        return json.loads(path.read_text("utf-8-sig")) if path else {}

    def module(entry: Mapping[str, str]) -> Module:
        kind, folder = entry["type"].rpartition(".")[2], entry["path"]
        if ".." in folder or folder.startswith("/"):
            raise ValueError(f"the path {folder!r} leads out of the model's folder")
        return Module(kind, folder, dict(document(f"{folder}/config.json")) if folder and kind != "Normalize" else {})

    if MODULES not in files.paths:
        return SentenceModules()
    try:
        modules = tuple(map(module, document(MODULES)))
        return SentenceModules(modules, dict(document(TEXT_SETTINGS)), dict(document(MODEL_SETTINGS)))
    except ModelError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"its sentence-transformers files cannot be read ({first_line(error)})"
        raise ModelError(f"{files.name}: {cause}. Repair them, or download them again.") from error
