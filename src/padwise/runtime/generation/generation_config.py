"""What a model's generation config asks for, and a warning about all of it that is not done."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transformers import GenerationConfig

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec
from padwise.errors import ModelError, PadwiseWarning, RecordError
from padwise.runtime.generation.request import SamplingParams
from padwise.transformers_compat import generation_defaults

_SAMPLING = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")
_HONOURED = {*_SAMPLING, "do_sample", "stop_strings", "max_length"}
_HONOURED |= {"bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"}
# Keys that say how transformers computes or what else it returns, and so leave the tokens as they are.
_IRRELEVANT = {
    *("transformers_version", "use_cache", "cache_implementation", "cache_config", "max_cache_len"),
    *("compile_config", "disable_compile", "prefill_chunk_size", "continuous_batching_config", "low_memory"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    "renormalize_logits",
}


def default_sampling_params(config: GenerationConfig, checkpoint: Checkpoint, spec: TokenSpec) -> SamplingParams:
    """Where the config is silent, they are transformers' own, except that nothing stops at 20."""
    if ignored := _ignored_keys(config, spec):
        _warn(f"The generation config sets {', '.join(ignored)}, which padwise does not apply.")
    given = {name: getattr(config, name, None) for name in _SAMPLING} | {"stop": config.stop_strings}
    if given["top_k"] == -1:  # vLLM's way to keep all
        given["top_k"] = 0
    given["stop_ids"] = list(spec.effective_stop_ids)
    for token_id in spec.effective_stop_ids:
        if token_id not in spec.stop_ids:
            token = checkpoint.text_of(token_id)
            _warn(f"{token} ends the model's output and is not among its stop ids. Stopping on it too.")
    try:
        settings = SamplingParams(temperature=1.0, top_k=50).changed(given)
    except RecordError as error:
        raise ModelError(f"{checkpoint.name}: in its generation config, {error}.") from error
    return settings if config.do_sample else replace(settings, temperature=0.0)


def warn_if_greedy(chosen: SamplingParams, given: Mapping[str, Any]) -> None:
    idle = [name for name in ("top_k", "top_p", "min_p") if given.get(name) is not None]
    if idle and chosen.temperature == 0 and given.get("temperature") is None:
        _warn(f"The model's generation config is greedy, so {idle[0]} does nothing. Give a temperature too.")


def _ignored_keys(config: GenerationConfig, spec: TokenSpec) -> list[str]:
    known = _HONOURED | _IRRELEVANT | ({"forced_bos_token_id"} if spec.architecture.kind != "decoder" else set())
    defaults = generation_defaults()

    def asks_for_something(name: str, value: Any) -> bool:
        if value is None or value == defaults.get(name):
            return False
        return name.endswith("_id") or bool(value) or bool(defaults.get(name))  # 0 is an id, and elsewhere mostly "off"

    return [
        name
        for name, value in vars(config).items()
        if name not in known and not name.startswith("_") and asks_for_something(name, value)
    ]


def _warn(message: str) -> None:
    warnings.warn(message, PadwiseWarning, stacklevel=5)
