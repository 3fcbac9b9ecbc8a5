"""Where each runtime stops a model. They read different files."""

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.gguf.spellings import llama_cpp_stop_ids
from padwise.checkpoint.settings import config_setting, ids_in
from padwise.checkpoint.stops import configured_stop_ids, tokenizer_eos

AS_GGUF = "a GGUF file made from it"


def stop_ids_by_runtime(checkpoint: Checkpoint) -> dict[str, set[int]]:
    """Return each runtime's stop ids for a folder. llama.cpp takes the tokenizer's EOS, not the generation config."""
    generation, eos = set(configured_stop_ids(checkpoint)), tokenizer_eos(checkpoint)
    in_config = ids_in(config_setting(checkpoint, "eos_token_id"))
    converted = eos or (in_config if len(in_config) == 1 else ())  # it passes over a list
    keys = {"eos": converted[0]} if converted else {}
    spelled = {text: token.id for text, token in checkpoint.added_tokens.items()}
    return {
        "transformers": generation,
        "vLLM": generation | set(eos),
        "SGLang": generation | {*eos, *in_config},
        AS_GGUF: set(llama_cpp_stop_ids(spelled, keys, "")),
    }
