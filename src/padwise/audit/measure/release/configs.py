"""Find the settings in which a model's config, and its adapter's, differ from its base's."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.files import ADAPTER_CONFIG, CONFIG

LABELS = "id2label"

# Settings that say how a model was saved, and those that the comparison of tokens and tensors already covers.
_NOT_COMPARED = re.compile(
    r"^_|_version$|_token_id$|dtype$|name_or_path$|^(use_cache|vocab_size|label2id|quantization_config|target_modules)$"
)
_COUNTS = re.compile(r"^(num|n)_(\w+_)?(layers?|heads?)$|^layer_types$")
_ARITHMETIC = re.compile(
    r"rope|rotary|softcap|multiplier|_eps(ilon)?$|(^|_)act(ivation)?(_fn|_function)?$|_per_tok$|^sliding_window$"
    r"|^scale_(attn|embed)|_scal(e|ar|ing)$|^position_embedding_type$|^lora_alpha$|^use_rslora$"
)


@dataclass(frozen=True)
class SettingChange:
    file: str
    key: str  # with dots, if it is nested
    base: Any
    model: Any

    @property
    def is_count(self) -> bool:
        """Whether it counts layers or heads, and so changes when a model is pruned."""
        return any(map(_COUNTS.search, self.key.split(".")))

    @property
    def is_arithmetic(self) -> bool:
        """Whether it is known to change what the same tensors compute."""
        return any(map(_ARITHMETIC.search, self.key.split(".")))


def changed_settings(model: Checkpoint, base: Checkpoint) -> list[SettingChange]:
    """Compare the configs as transformers reads them, so that a default equals the same value written out.

    A key that only one side has is some tool's own, and is left out.
    """
    changes = []
    if model.config and base.config and not (model.gguf or base.gguf):
        configs = [base.config, model.config]
        if base.config.model_type != model.config.model_type:
            configs = [each.get_text_config() for each in configs]
        changes += list(_changes(CONFIG, configs[0].to_dict(), configs[1].to_dict()))
    if model.adapter and base.adapter:
        changes += list(_changes(ADAPTER_CONFIG, base.adapter.config, model.adapter.config))
    return changes


def _changes(
    file: str, before: Mapping[str, Any], after: Mapping[str, Any], prefix: str = ""
) -> Iterator[SettingChange]:
    for key, old in before.items():
        if key not in after or _NOT_COMPARED.search(str(key)):
            continue
        if isinstance(old, dict) and isinstance(after[key], dict) and key != LABELS:
            yield from _changes(file, old, after[key], f"{prefix}{key}.")
        elif _plain(old) != _plain(after[key]):
            yield SettingChange(file, f"{prefix}{key}", _plain(old), _plain(after[key]))


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
