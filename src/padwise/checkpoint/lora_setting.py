"""The settings of PEFT's `LoraConfig` that train a model's embedding rows."""

from collections.abc import Sequence

from padwise.checkpoint.architecture import modeling_source
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.heads import Head, read_head
from padwise.checkpoint.settings import config_value
from padwise.checkpoint.weights.embeddings import module_of


def lora_setting(checkpoint: Checkpoint, ids: Sequence[int]) -> str:
    """Write `LoraConfig`'s arguments that train these rows: whole tables if it can, as token indices crash TRL."""
    is_tied = config_value(checkpoint, "tie_word_embeddings") and checkpoint.without_adapter.head_rows is None
    has_bias = getattr(checkpoint.embeddings, "biases", read_head(checkpoint) is Head.MASKED_LANGUAGE_MODEL)
    if is_tied and has_bias:  # PEFT's tied copy of the head would lose that bias.
        return f"trainable_token_indices={list(ids)}"
    modules = ", ".join(f'"{name}"' for name in _modules(checkpoint))
    return f"modules_to_save=[{modules}]" + (", ensure_weight_tying=True" if is_tied else "")


def token_indices_setting(checkpoint: Checkpoint, ids: Sequence[int]) -> list[int] | dict[str, list[int]]:
    """Return the `trainable_token_indices` that train only these rows. A head that is not tied has to be named."""
    return list(ids) if checkpoint.head_rows is None else {module: list(ids) for module in _modules(checkpoint)}


def _modules(checkpoint: Checkpoint) -> list[str]:
    embeddings = None if checkpoint.gguf else checkpoint.embeddings  # whose tensors have llama.cpp's names
    source = modeling_source(checkpoint.config)
    head = module_of(embeddings.heads[0].name) if embeddings and embeddings.heads else "lm_head"
    is_renamed_on_loading = f"self.{head} =" not in source and "self.lm_head =" in source
    return [
        module_of(embeddings.input.name) if embeddings else "embed_tokens",
        "lm_head" if is_renamed_on_loading else head,
    ]
