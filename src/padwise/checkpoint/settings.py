"""Look up a model's settings in the order that transformers does, and remember where each came from."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from padwise.checkpoint.checkpoint import ROLES, Checkpoint
from padwise.checkpoint.files import CONFIG, GENERATION_CONFIG
from padwise.checkpoint.gguf.file import ROLE_KEYS, STOP_KEYS
from padwise.checkpoint.gguf.vocabulary import Vocabulary

LOADED_MODEL = "the loaded model"
_ROLES = {f"{role}_token_id": role for role in (*ROLES, "decoder_start", "forced_bos", "forced_eos")}
_ROLES |= {key: role for role, key in ROLE_KEYS.items()} | dict.fromkeys(STOP_KEYS, "eos")


class Setting(NamedTuple):
    value: Any
    source: str
    key: str = ""

    @property
    def role(self) -> str | None:
        """What the id that this holds is for; None for one without a role, such as an image's."""
        return _ROLES.get(self.key.removeprefix("text_config."))


def class_default(instance: object) -> str:
    return f"class default ({type(instance).__name__})"


def config_setting(checkpoint: Checkpoint, key: str) -> Setting | None:
    """Return a value of the model config. The text model's own counts where a multimodal config has none."""
    if gguf := checkpoint.gguf:
        found, stored_as = gguf.setting(key)
        return None if found is None else Setting(found, gguf.path.name, stored_as)
    config, document = checkpoint.config, checkpoint.files.document(CONFIG)
    nested = document.get("text_config")
    saved = {**(nested if isinstance(nested, dict) else {}), **{k: v for k, v in document.items() if v is not None}}
    if config is None:
        return None if saved.get(key) is None else Setting(saved[key], CONFIG, key)
    for holder in (config, config.get_text_config()):
        if (value := getattr(holder, key, None)) is not None:
            if checkpoint.model is not None:
                return Setting(value, LOADED_MODEL, key)
            stored_as = holder.attribute_map.get(key, key)
            return Setting(value, CONFIG if stored_as in saved else class_default(holder), stored_as)
    return None


def config_value(checkpoint: Checkpoint, key: str) -> Any:
    """Return a value of the model config without its source, or None if it is not set."""
    setting = config_setting(checkpoint, key)
    return setting.value if setting else None


def generation_setting(checkpoint: Checkpoint, key: str) -> Setting | None:
    """Look up a value that `generate` uses, or give None. A generation config replaces the model config whole."""
    if (loaded := getattr(checkpoint.model, "generation_config", None)) is not None:
        return Setting(getattr(loaded, key, None), LOADED_MODEL, key)
    if (gguf := checkpoint.gguf) and key == "eos_token_id":
        return Setting(list(Vocabulary(gguf).stop_ids), gguf.path.name, STOP_KEYS[0])
    if GENERATION_CONFIG in checkpoint.unreadable:
        return None
    if GENERATION_CONFIG in checkpoint.files.documents:
        return Setting(checkpoint.files.document(GENERATION_CONFIG).get(key), GENERATION_CONFIG, key)
    has_config = checkpoint.config is not None or CONFIG in checkpoint.files.documents
    return config_setting(checkpoint, key) or (Setting(None, CONFIG, key) if has_config else None)


def configured_ids(checkpoint: Checkpoint) -> Iterator[Setting]:
    """Yield every token id that the model and generation configs spell out, nested or not, whatever its type."""
    if gguf := checkpoint.gguf:
        keys = [key for key in (*ROLE_KEYS.values(), *STOP_KEYS[1:]) if key in gguf.metadata]
        yield from (Setting(gguf.metadata[key], gguf.path.name, key) for key in keys)
    documents: dict[str, Mapping[str, Any]] = {f: checkpoint.files.document(f) for f in (CONFIG, GENERATION_CONFIG)}
    if checkpoint.model is not None and checkpoint.config is not None:
        documents[CONFIG] = checkpoint.config.to_dict()
        if (loaded := getattr(checkpoint.model, "generation_config", None)) is not None:
            documents[GENERATION_CONFIG] = loaded.to_dict()
    for file, document in documents.items():
        nested = document.get("text_config")
        for prefix, section in (("", document), ("text_config.", nested if isinstance(nested, dict) else {})):
            for key, value in section.items():
                if key.endswith(("_token_id", "_token_index")) and value is not None:
                    yield Setting(value, file, prefix + key)


def placeholder_ids(checkpoint: Checkpoint) -> set[int]:
    """Return the configured ids that have no role, such as an image's, which the model replaces before any lookup."""
    return {i for each in configured_ids(checkpoint) if each.role is None for i in ids_in(each)}


def image_id(checkpoint: Checkpoint) -> int | None:
    """Return the id in whose place the model puts an image's features."""
    found = getattr(checkpoint.config, "image_token_id", None)
    return found if type(found) is int else None


def ids_in(setting: Setting | None) -> tuple[int, ...]:
    """Return the well-formed ids of a setting that holds one id or a list."""
    values = [] if setting is None else setting.value if isinstance(setting.value, list | tuple) else [setting.value]
    return tuple(dict.fromkeys(value for value in values if type(value) is int))
