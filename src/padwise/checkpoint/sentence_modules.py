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
# Early releases named that file after the model's type.
_TEXT_SETTINGS_NAMES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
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
    type: str  # its class, with that class's package
    folder: str
    config: Mapping[str, Any]  # empty if the file is missing

    @property
    def kind(self) -> str:
        """The name of the module's class, such as Pooling."""
        return self.type.rpartition(".")[2]

    @property
    def is_built_in(self) -> bool:
        """Whether the class is sentence-transformers' own. A model's code may reuse a name, and do something else."""
        return self.type.startswith("sentence_transformers.")

    @property
    def modes(self) -> tuple[str, ...]:
        """The modes of a Pooling module, such as "mean"."""
        flagged = [mode for flag, mode in _MODE_FLAGS.items() if self.config.get(f"pooling_mode_{flag}")]
        modes = self.config.get("pooling_mode") or flagged or (["mean"] if self.config else [])
        return (modes,) if isinstance(modes, str) else tuple(modes)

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
        return self.pooling.modes if self.pooling else ()

    @property
    def model_type(self) -> str:
        """The class that saved it, such as CrossEncoder."""
        return str(self.model_settings.get("model_type", "SentenceTransformer"))

    @property
    def steps(self) -> list[str]:
        """What is done to the token states, such as "mean pooling" and "Normalize", but for lost modules."""
        kept = (each.kind for each in self.modules if each.kind != "Transformer" and each not in self.without_config)
        return [f"{'+'.join(self.modes)} pooling" if kind == "Pooling" else kind for kind in kept]

    @property
    def without_config(self) -> list[Module]:
        """List the modules that cannot be loaded, because they have no config."""
        return [module for module in self.modules if module.kind in ("Pooling", "Dense") and not module.config]

    @property
    def max_length(self) -> int | None:
        length = self.text_settings.get("max_seq_length")
        return length if type(length) is int else None

    @property
    def prompts(self) -> dict[str, str]:
        return dict(self.model_settings.get("prompts") or {})

    @property
    def default_prompt(self) -> str | None:
        """The name of the default prompt."""
        name = self.model_settings.get("default_prompt_name")
        return name if isinstance(name, str) else None


def read_sentence_modules(files: ModelFiles) -> SentenceModules:
    """Read a model's sentence-transformers modules. A model without their files has none."""

    def document(name: str) -> Any:
        path = files.fetch(name) if "/" in name else files.paths.get(name)  # a subfolder's are fetched on demand
        return json.loads(path.read_text("utf-8-sig")) if path else {}

    def module(entry: Mapping[str, str], *, is_recent: bool) -> Module:
        folder = entry["path"]
        if ".." in folder or folder.startswith("/"):
            raise ValueError(f"the path {folder!r} leads out of the model's folder")
        has_config = not entry["type"].endswith("Normalize") or is_recent  # which spares asking the hub for one
        return Module(entry["type"], folder, dict(document(f"{folder}/config.json")) if folder and has_config else {})

    if MODULES not in files.paths:
        return SentenceModules()
    try:
        settings = dict(next(filter(None, map(document, _TEXT_SETTINGS_NAMES)), {}))
        modules = tuple(module(entry, is_recent="modality_config" in settings) for entry in document(MODULES))
        found = SentenceModules(modules, settings, dict(document(MODEL_SETTINGS)))
        if not isinstance(found.model_settings.get("prompts") or {}, dict):
            raise ValueError("prompts is no object")
        if not all(isinstance(mode, str) for mode in found.modes):
            raise ValueError("pooling_mode is no text")
        return found
    except ModelError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"its sentence-transformers files cannot be read ({first_line(error)})"
        raise ModelError(f"{files.name}: {cause}. Repair them, or download them again.") from error
