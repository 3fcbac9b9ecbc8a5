"""What a model's generation config asks for. Each key that changes transformers' tokens is applied or refused."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

from transformers import GenerationConfig

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec
from padwise.errors import ModelError, PadwiseWarning, RecordError, first_line
from padwise.runtime.generation.logits_processors import PROCESSOR_KEYS, LogitsProcessors
from padwise.runtime.generation.request import SamplingParams
from padwise.transformers_compat import generation_defaults

_SAMPLING = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")
_HONOURED = {*_SAMPLING, "do_sample", "stop_strings", "max_length"}
_HONOURED |= {"bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"}
# Ways to search that padwise lacks. A temperature chooses greedy decoding or sampling in their place.
_SEARCHES = ("num_beams", "penalty_alpha", "dola_layers")
_REFUSED = ("guidance_scale", "watermarking_config", "token_healing", "constraints", "force_words_ids")
# Keys that say how transformers computes or what else it returns, and those that matter only to beams.
_IRRELEVANT = {
    *("transformers_version", "use_cache", "cache_implementation", "cache_config", "max_cache_len"),
    *("compile_config", "disable_compile", "prefill_chunk_size", "continuous_batching_config", "low_memory"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("renormalize_logits", "length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty"),
}


@dataclass(frozen=True)
class Decoding:
    """How a model's generation config asks for its tokens to be chosen."""

    defaults: SamplingParams  # where the config is silent, transformers' own, except that nothing stops at 20
    processor_settings: dict[str, Any]  # the keys that transformers' logits processors apply
    search: str | None  # a setting such as "num_beams=4", under which a request must give its own temperature


def read_decoding(config: GenerationConfig, checkpoint: Checkpoint, spec: TokenSpec) -> Decoding:
    asked, defaults = _asked_for(config), _sampling_params(config, checkpoint, spec)
    for name in _REFUSED:
        if name in asked:
            raise ModelError(
                f"{checkpoint.name}: its generation config sets {name}, which padwise does not implement. "
                "Take that key out, or use transformers' generate."
            )
    if idle := [name for name in asked if name not in {*_HONOURED, *_IRRELEVANT, *_SEARCHES, *PROCESSOR_KEYS}]:
        _warn(f"The generation config sets {', '.join(idle)}, which padwise does not apply.")
    for token_id in spec.effective_stop_ids:
        if token_id not in spec.stop_ids:
            token = checkpoint.text_of(token_id)
            _warn(f"{token} ends the model's output and is not among its stop ids. Stopping on it too.")
    settings = {name: asked[name] for name in PROCESSOR_KEYS if name in asked}
    try:
        LogitsProcessors(settings, replace(defaults, temperature=1.0), [0], 1, None, "cpu")
    except (ValueError, TypeError, LookupError) as error:  # transformers' own checks
        raise ModelError(f"{checkpoint.name}: in its generation config, {first_line(error)}.") from error
    return Decoding(defaults, settings, next((f"{name}={asked[name]}" for name in _SEARCHES if name in asked), None))


def _sampling_params(config: GenerationConfig, checkpoint: Checkpoint, spec: TokenSpec) -> SamplingParams:
    given = {name: getattr(config, name, None) for name in _SAMPLING} | {"stop": config.stop_strings}
    if given["top_k"] == -1:  # vLLM's way to keep all
        given["top_k"] = 0
    given["stop_ids"] = list(spec.effective_stop_ids)
    try:
        settings = SamplingParams(temperature=1.0, top_k=50).changed(given)
    except RecordError as error:
        raise ModelError(f"{checkpoint.name}: in its generation config, {error}.") from error
    return settings if config.do_sample else replace(settings, temperature=0.0)


def _asked_for(config: GenerationConfig) -> dict[str, Any]:
    defaults = generation_defaults() | {"guidance_scale": 1}

    def asks_for_something(name: str, value: Any) -> bool:
        if value is None or value == defaults.get(name):
            return False
        return name.endswith("_id") or bool(value) or bool(defaults.get(name))  # 0 is an id, and elsewhere mostly "off"

    return {name: value for name, value in vars(config).items() if name[0] != "_" and asks_for_something(name, value)}


def _warn(message: str) -> None:
    warnings.warn(message, PadwiseWarning, stacklevel=8)
