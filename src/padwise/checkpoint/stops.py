"""Where a turn or a text ends: the ids that a model's files configure, and those at which its output really ends."""

from padwise.checkpoint.chat.format import Ending
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.gguf.spellings import llama_cpp_stop_ids
from padwise.checkpoint.settings import Setting, config_setting, generation_setting, ids_in

AS_GGUF = "a GGUF file made from it"


def stop_setting(checkpoint: Checkpoint) -> Setting | None:
    """Return what transformers' `generate` stops on, with its source, or None for a tokenizer without a model."""
    return generation_setting(checkpoint, "eos_token_id")


def configured_stop_ids(checkpoint: Checkpoint) -> tuple[int, ...]:
    """Return the configs' stop ids. A tokenizer without a model has its EOS, which a model would be given."""
    setting = stop_setting(checkpoint)
    return tokenizer_eos(checkpoint) if setting is None else ids_in(setting)


def effective_stop_ids(checkpoint: Checkpoint) -> tuple[int, ...]:
    """Return the configured ids, then each other token that ends the model's output. padwise itself stops on these."""
    ids = configured_stop_ids(checkpoint)
    if not ids or checkpoint.template is None:
        ids += tokenizer_eos(checkpoint)
    endings = (checkpoint.id_of(ending.last) for ending in unstopped_endings(checkpoint, ids))
    return tuple(dict.fromkeys([*ids, *(token_id for token_id in endings if token_id is not None)]))


def unstopped_endings(checkpoint: Checkpoint, stop_ids: tuple[int, ...]) -> dict[Ending, str]:
    """Return the template's endings that none of `stop_ids` would stop at, each with the kind of turn that it ends."""
    chat = checkpoint.chat_format
    return chat.unstopped(lambda marker: checkpoint.id_of(marker) in stop_ids) if chat else {}


def turn_ends(checkpoint: Checkpoint) -> tuple[str, ...]:
    """Return the markers with which the template closes a reply."""
    chat = checkpoint.chat_format
    return chat.reply.closing if chat and chat.reply else ()


def ending_ids(checkpoint: Checkpoint) -> frozenset[int]:
    """Return each id that may end the model's output: a stop id, or any marker with which a reply is closed."""
    closing = (token_id for token_id in map(checkpoint.id_of, turn_ends(checkpoint)) if token_id is not None)
    return frozenset([*effective_stop_ids(checkpoint), *closing])


def output_ends(checkpoint: Checkpoint) -> set[str]:
    """Return the texts with which the model ends its output: its turn ends, or else its EOS."""
    return {*turn_ends(checkpoint)} or {text for text in [checkpoint.role_texts.get("eos")] if text}


def tokenizer_eos(checkpoint: Checkpoint) -> tuple[int, ...]:
    text = checkpoint.role_texts.get("eos")
    token_id = None if text is None else checkpoint.id_of(text)
    return () if token_id is None else (token_id,)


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
