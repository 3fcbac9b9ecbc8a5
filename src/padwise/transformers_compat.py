"""All that differs between the versions of transformers that padwise admits, and all that it takes from their insides.

Elsewhere padwise uses only what transformers exports, and what is the same from 5.5 on. Each function here imports for
itself, so that importing this module loads neither transformers nor torch.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jinja2.sandbox import SandboxedEnvironment
    from tokenizers import Tokenizer
    from transformers import PreTrainedConfig, PreTrainedModel

# The argument by which a model's `forward` takes its cache, under its newer name and its older ones.
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
# Where a layer keeps the function that checkpoints it: in transformers, and in torch's `checkpoint_wrapper`.
CHECKPOINT_FUNCTIONS = frozenset(["_gradient_checkpointing_func", "checkpoint_fn"])


def uses_gradient_checkpointing(model: "PreTrainedModel") -> bool:
    name = (
        "is_activation_checkpointing" if hasattr(model, "is_activation_checkpointing") else "is_gradient_checkpointing"
    )
    return bool(getattr(model, name))


def is_sharded(model: "PreTrainedModel") -> bool:
    """By FSDP or by DeepSpeed's ZeRO-3, which mark what they manage."""
    is_fsdp = any(getattr(module, "_is_fsdp_managed_module", False) for module in model.modules())
    return is_fsdp or any(hasattr(weight, "ds_id") for weight in model.parameters())


def has_causal_loss(model: "PreTrainedModel") -> bool:
    """Whether the model's `loss_function` is the plain cross entropy of each next token."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    return model.loss_function is ForCausalLMLoss


def attention_name(config: "PreTrainedConfig") -> str:
    """The attention that a model runs, such as "sdpa". There is a public way to set it, and none to read it."""
    return str(config._attn_implementation)


def set_attention(model: "PreTrainedModel", name: str) -> None:
    """Does nothing to a model whose attention does not go through transformers' attention interface."""
    model.set_attn_implementation(name)
    # Early versions look in the model's source for one spelling of the interface, and so pass over ModernBERT's.
    if attention_name(model.config) != name and hasattr(inspect.getmodule(type(model)), "ALL_ATTENTION_FUNCTIONS"):
        model.config._attn_implementation = name


def applies_softcap(attention: str) -> bool:
    """SDPA ignores a soft cap on attention logits. Later versions keep such models off it, and early ones do not."""
    return attention != "sdpa"


def generation_defaults() -> dict[str, Any]:
    """What `generate` takes for the keys that a generation config leaves out."""
    from transformers import GenerationConfig

    return dict(GenerationConfig._get_default_generation_params())


def set_plain_experts(model: "PreTrainedModel") -> None:
    """Make a mixture of experts run each expert with plain linear layers, in place of one grouped product."""
    for module in model.modules():
        if config := vars(module).get("config"):
            config._experts_implementation = "eager"


def attention_restorer(model: "PreTrainedModel") -> Callable[[], None]:
    """A function that gives each part of the model the attention that it has now, without testing it again."""
    from transformers import PreTrainedModel

    configs = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
    names = [config._attn_implementation for config in configs]

    def restore() -> None:
        for config, name in zip(configs, names, strict=True):
            config._attn_implementation = name

    return restore


def recorded_commit(config: "PreTrainedConfig") -> str | None:
    """The hub commit that a config was loaded from. Later versions no longer record it."""
    return getattr(config, "_commit_hash", None)


def template_environment() -> "SandboxedEnvironment":
    """The sandbox in which transformers renders chat templates, with its filters and globals."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment: SandboxedEnvironment = _compile_jinja_template("").environment
    return environment


def merges_by_score(ids: Mapping[str, int], scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """The merges with which BPE encodes as a SentencePiece model of these pieces does."""
    from transformers.tokenization_utils_base import generate_merges

    merges: list[tuple[str, str]] = generate_merges(ids, scores)
    return merges


def sentencepiece_pipeline(
    proto: Any, vocabulary: dict[str, int] | list[tuple[str, float]], merges: list[tuple[str, str]] | None = None
) -> "Tokenizer":
    """The pipeline for a SentencePiece `ModelProto`: BPE from ids and merges, or Unigram from scored pieces."""
    from transformers.convert_slow_tokenizer import SpmConverter

    return SpmConverter.build_tokenizer_from_spm_proto(proto, vocabulary, merges)
