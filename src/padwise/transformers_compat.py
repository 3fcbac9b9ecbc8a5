"""All that differs between the versions of transformers that padwise admits, and the private parts of its models.

Each function here imports for itself, so that importing this module loads neither transformers nor torch.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jinja2.sandbox import SandboxedEnvironment
    from tokenizers import Tokenizer
    from transformers import PreTrainedConfig, PreTrainedModel

# Where a layer keeps the function that checkpoints it: in transformers, and in torch's `checkpoint_wrapper`.
CHECKPOINT_FUNCTIONS = frozenset(["_gradient_checkpointing_func", "checkpoint_fn"])
# The method in which Trainer counts the labels of a step's batches.
COUNTING_METHOD = "_get_num_items_in_batch"
# Attention that needs a GPU, half precision or a compiler. transformers too knows it by these words in its name.
_KERNEL_ATTENTION = re.compile("flash|flex")
_BEYOND_SDPA = re.compile("softcap|sinks")


def uses_gradient_checkpointing(model: "PreTrainedModel") -> bool:
    if hasattr(model, "is_activation_checkpointing"):
        return bool(model.is_activation_checkpointing)
    return bool(model.is_gradient_checkpointing)


def is_sharded(model: "PreTrainedModel") -> bool:
    """Tell whether FSDP or DeepSpeed's ZeRO-3 has sharded the model. Both mark what they manage."""
    is_fsdp = any(getattr(module, "_is_fsdp_managed_module", False) for module in model.modules())
    return is_fsdp or any(hasattr(weight, "ds_id") for weight in model.parameters())


def learns_prompt(model: Any) -> bool:
    """Tell whether PEFT puts learned tokens before each row, as in prompt tuning and prefix tuning."""
    return any(getattr(each, "is_prompt_learning", False) for each in getattr(model, "peft_config", {}).values())


def counts_image_positions(backbone: "PreTrainedModel", *, has_media: bool, has_cache: bool) -> bool:
    """Tell whether a model with multimodal RoPE will work out this call's positions itself, from the mask."""
    continues_media = has_cache and getattr(backbone, "rope_deltas", None) is not None
    return hasattr(backbone, "get_rope_index") and (has_media or continues_media)


def relative_bias(layer: Any, length: int, device: Any) -> Any:
    """Return the bias that a layer of T5's kind adds for each pair of that many tokens, if it has a table of those."""
    owner = next((each for each in layer.modules() if getattr(each, "has_relative_attention_bias", False)), None)
    return None if owner is None else owner.compute_bias(length, length, device=device)


def has_causal_loss(model: "PreTrainedModel") -> bool:
    """Tell whether the model's `loss_function` is the plain cross entropy of each next token."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    return model.loss_function is ForCausalLMLoss


def attention_name(config: "PreTrainedConfig") -> str:
    """Return the attention that a model runs, such as "sdpa". There is a public way to set it, and none to read it."""
    return str(config._attn_implementation)


def set_attention(model: "PreTrainedModel", name: str) -> None:
    """Set a model's attention, unless that does not go through transformers' attention interface."""
    model.set_attn_implementation(name)
    # Early versions look in the model's source for one spelling of the interface, and so pass over ModernBERT's.
    if attention_name(model.config) != name and hasattr(inspect.getmodule(type(model)), "ALL_ATTENTION_FUNCTIONS"):
        model.config._attn_implementation = name


def plain_attention_name(model: "PreTrainedModel") -> str:
    """Return "sdpa" or "eager", whichever computes on any device what the model's present attention computes."""
    from transformers import PreTrainedModel

    if (own := attention_name(model.config.get_text_config())) in ("sdpa", "eager"):
        return own
    # Early versions let a model with a soft cap onto SDPA, which ignores the cap.
    layers = (module for module in model.modules() if "Attention" in type(module).__name__)
    settings = (each for layer in layers for each in (vars(layer) | layer._parameters).items())
    needs_eager = any(value is not None and _BEYOND_SDPA.search(name) for name, value in settings)
    parts = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    lacks_sdpa = any(not part._supports_sdpa for part in parts if attention_name(part.config) == own)
    return "eager" if needs_eager or lacks_sdpa else "sdpa"


def set_plain_attention(model: "PreTrainedModel") -> None:
    """Move a model off flash or flex attention, to the plain attention that computes the same."""
    configs = [config for module in model.modules() if hasattr(config := vars(module).get("config"), "sub_configs")]
    if any(_KERNEL_ATTENTION.search(attention_name(config)) for config in configs):
        model.config._attn_implementation = plain_attention_name(model)


def plain_attention_options(config: Mapping[str, Any]) -> dict[str, str]:
    """Give the arguments of `from_pretrained` that overrule a config.json which names flash or flex attention."""
    keys = ("attn_implementation", "_attn_implementation")  # Later versions ignore the second.
    return {key: "eager" for key in keys if _KERNEL_ATTENTION.search(str(config.get(key)))}


@contextmanager
def plain_attention(model: "PreTrainedModel") -> Iterator[None]:
    """Keep a model off flash and flex attention for the length of the block."""
    restore = attention_restorer(model)
    try:
        set_plain_attention(model)
        yield
    finally:
        restore()


def loads_on_first_rank_only() -> bool:
    """Tell whether FSDP's RAM-efficient loading is on, under which the other ranks get their weights later."""
    from transformers.integrations import is_fsdp_enabled

    return bool(is_fsdp_enabled())


def initialise_buffers(model: "PreTrainedModel") -> None:
    """Give a model new buffers, such as RoPE's frequencies, with the values that a new model has."""
    from transformers import PreTrainedModel

    # An inner model comes later, and so has the last word on its own modules.
    owners = {each: part for part in model.modules() if isinstance(part, PreTrainedModel) for each in part.modules()}
    for module, owner in owners.items():
        buffers = {name: each for name, each in module._buffers.items() if each is not None}
        if not buffers:
            continue
        for name, each in buffers.items():
            module._buffers[name] = each.new_zeros(each.shape, device="cpu") if each.is_meta else each.clone()
        own = [(part._parameters, dict(part._parameters)) for part in module.modules()]
        try:
            for held, weights in own:  # The same call initialises weights, and must find none of the model's own.
                held.update({name: each.detach().to("meta") for name, each in weights.items() if each is not None})
            owner._init_weights(module)
        finally:
            for held, weights in own:
                held.update(weights)


def applies_softcap(attention: str) -> bool:
    """Tell whether an attention applies a soft cap. SDPA does not, yet early versions let such models onto it."""
    return attention != "sdpa"


def generation_defaults() -> dict[str, Any]:
    """Return what `generate` takes for the keys that a generation config leaves out."""
    from transformers import GenerationConfig

    return dict(GenerationConfig._get_default_generation_params())


def set_plain_experts(model: "PreTrainedModel") -> None:
    """Make a mixture of experts run each expert with plain linear layers, in place of one grouped product."""
    for module in model.modules():
        if config := vars(module).get("config"):
            config._experts_implementation = "eager"


def attention_restorer(model: "PreTrainedModel") -> Callable[[], None]:
    """Return a function that gives each part of the model the attention that it has now, without testing it again."""
    from transformers import PreTrainedModel

    configs = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
    names = [config._attn_implementation for config in configs]

    def restore() -> None:
        for config, name in zip(configs, names, strict=True):
            config._attn_implementation = name

    return restore


def recorded_commit(config: "PreTrainedConfig") -> str | None:
    """Return the hub commit that a config was loaded from. Later versions no longer record it."""
    return getattr(config, "_commit_hash", None)


def template_environment() -> "SandboxedEnvironment":
    """Return the sandbox in which transformers renders chat templates, with its filters and globals."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment: SandboxedEnvironment = _compile_jinja_template("").environment
    return environment


def merges_by_score(ids: Mapping[str, int], scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """Return the merges with which BPE encodes as a SentencePiece model of these pieces does."""
    from transformers.tokenization_utils_base import generate_merges

    merges: list[tuple[str, str]] = generate_merges(ids, scores)
    return merges


def sentencepiece_pipeline(
    proto: Any, vocabulary: dict[str, int] | list[tuple[str, float]], merges: list[tuple[str, str]] | None = None
) -> "Tokenizer":
    """Return the pipeline for a SentencePiece `ModelProto`: BPE from ids and merges, or Unigram from scored pieces."""
    from transformers.convert_slow_tokenizer import SpmConverter

    return SpmConverter.build_tokenizer_from_spm_proto(proto, vocabulary, merges)


def response_parser(template: Mapping[str, Any], prefix: str, tools: Any) -> Any:
    """Return transformers' streaming parser for a `response_template`, or None in a version that has none."""
    try:
        from transformers.utils.chat_parsing import ResponseParser
    except ImportError:
        return None
    takes_tools = "tools" in inspect.signature(ResponseParser).parameters
    return ResponseParser(dict(template), prefix=prefix, **{"tools": tools} if takes_tools else {})
