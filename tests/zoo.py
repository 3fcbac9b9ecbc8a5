"""A tiny random model of any type in transformers, made by scaling down its default config."""

import re

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig

VOCABULARY = 320
SPAN = 12  # of every window, chunk and top-k budget: longer than the self-tests' samples, as in a real model

# The most that a setting may be, by the first pattern that its name matches.
_CAPS = {
    r"vocab_size(_per_layer_input|_base)?$": VOCABULARY,
    r"^(max_position_embeddings|n_positions|n_ctx|max_seq_len)$": 64,  # less than a flat row of the tests' batches
    r"window(_size|_len)?$|chunk_size$|^(local_attention|index_topk|indexer_budget|floor_scale|rel_extent)$": SPAN,
    r"^(n_group|topk_group|first_k_dense_replace|num_dense_layers|max_window_layers)$": 1,
    r"(key_value|kv|key)_heads$|query_groups$|per_tok$|^(moe_topk|moe_k|top_k_experts|depth|[no]_groups)$": 2,
    r"^(num_)?(de|en)coder_layers$": 2,
    r"^mamba_n(um)?_heads$|experts$|expert_num$|d_state$|state_size$|(dt|step)_rank$": 8,
    r"^qk_[nr]ope_head_dim$|^rotary_dim$": 8,
    r"^index(er)?_n_heads$": 32,  # with few, many of an indexer's scores are 0, and tie
    r"heads?$(?<!d_head)(?<!dim_head)": 4,
    r"head_(dim|size)$|(d|dim)_head$|kv_channels|rank$|per_layer_input$": 16,
    r"intermediate_size|ffn_(dim|hidden_size)$|^(d_inner|n_inner|dff|hidden_dim)$": 48,
    r"hidden_size$|embed(ding)?_(size|dim)$|^(d_model|n_embd|dim|emb_dim|lru_width|word_embed_proj_dim)$": 64,
}
_DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_SPECIAL_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "mask_token_id": 3}


def _layers(*kinds):
    return {"layer_types": list(kinds), "num_hidden_layers": len(kinds)}


# Where a default config has none of the layers that make the published models what they are.
_SHARED_KEYS = _layers(*["sliding_attention", "full_attention"] * 2) | {"num_kv_shared_layers": 2}
_AS_PUBLISHED = {
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": 16},
    "gemma3n_text": _SHARED_KEYS,
    "gemma4_text": _SHARED_KEYS | {"global_head_dim": 32},
    "granitemoehybrid": _layers("mamba", "attention"),
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": _layers("conv", "full_attention") | {"full_attn_idxs": None},
    "lfm2_moe": _layers("conv", "full_attention"),
    "mamba2": {"num_heads": 8},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2, "moe_eval_capacity_token_fraction": 0.2},
    "qwen2_5_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}},
    "qwen3_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}},
    "switch_transformers": {"expert_capacity": 3},
    "xmod": {"default_language": "en_XX"},
}


def tiny_settings(config, caps):
    """The config's settings, scaled down. A pattern in `caps` goes before the usual ones."""
    return _scaled_down(config, caps)


def _scaled_down(config, caps=None):
    stored = config.to_dict()
    settings = {}
    for name, value in stored.items():
        if isinstance(part := vars(config).get(name), PreTrainedConfig):
            settings[name] = _scaled_down(part, caps) | {"model_type": part.model_type}
        elif name in _SPECIAL_IDS:
            settings[name] = _SPECIAL_IDS[name]
        elif type(value) is int and re.search("_token_(id|index)$", name):
            settings[name] = VOCABULARY - 1 - len(settings) % 16
        elif name not in ("model_type", "transformers_version", "_name_or_path", "qk_head_dim", "per_layer_config"):
            settings[name] = _capped(name, value, caps)
    if stored.get("kv_lora_rank") or stored.get("num_key_value_heads") == stored.get("num_attention_heads", ...):
        settings["num_key_value_heads"] = 4
    if stored.get("qk_rope_head_dim") and stored.get("head_dim") == stored["qk_rope_head_dim"]:
        settings["head_dim"] = 8
    if rope := settings.get("rope_parameters"):
        settings["rope_parameters"] = rope | ({"mrope_section": [1, 1, 0]} if "mrope_section" in rope else {})
    return settings | _one_layer_of_each_kind(settings) | _AS_PUBLISHED.get(config.model_type, {})


def _capped(name, value, caps):
    if isinstance(value, list):
        return [_capped(name, each, caps) for each in value]
    cap = next((cap for pattern, cap in [*(caps or {}).items(), *_CAPS.items()] if re.search(pattern, name)), None)
    return min(value, cap) if cap and type(value) is int else value


def _one_layer_of_each_kind(settings):
    if (name := next((name for name in _DEPTH if type(settings.get(name)) is int), None)) is None:
        return {}
    depth = settings[name]
    lists = {key: each for key, each in settings.items() if isinstance(each, list) and len(each) == depth}
    first_of_kind = {}
    for index in range(depth):
        first_of_kind.setdefault(str([each[index] for key, each in lists.items() if key != "moe_layers"]), index)
    kept = sorted({*range(min(depth, 2)), *list(first_of_kind.values())[:4], *[depth - 1] * bool(lists)})
    shortened = {key: [each[index] for index in kept] for key, each in lists.items()}
    return shortened | {name: len(kept)} | ({"moe_layers": list(range(len(kept)))} if "moe_layers" in lists else {})


def tiny_model(model_type, auto_class=AutoModelForCausalLM, **changes):
    """`changes` apply to the text's config. Skips the test if the installed transformers lacks the type."""
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    kind = CONFIG_MAPPING[model_type]
    settings = _scaled_down(kind())
    if auto_class is AutoModelForCausalLM and "is_decoder" in settings:
        settings["is_decoder"] = True
    (settings.get("text_config") or settings).update(changes)
    with torch.device("meta"):
        size = auto_class.from_config(kind(**settings)).num_parameters()
    if size > 2e7:
        raise ValueError(f"it still has {size:,} parameters")
    return with_random_weights(auto_class, kind(**settings))


def with_random_weights(auto_class, config, spread=0.12):
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32).eval()
    for weight in model.parameters():  # or a leak would be too faint to see, or behind a gate that starts shut
        if weight.is_floating_point():
            weight.data += spread * torch.randn_like(weight)
    return model
