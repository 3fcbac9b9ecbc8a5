"""The tokens that llama.cpp knows by their spelling: it stops on some, and overrides the types of others."""

from collections.abc import Mapping

from gguf import TokenType

# Those that end a turn come before those that end a text.
STOP_SPELLINGS = (
    *("<|im_end|>", "<|eot_id|>", "<|eot|>", "<|return|>", "<|end|>", "<end_of_turn>", "<turn|>", "<|ifm|im_end|>"),
    *("<end_of_utterance>", "[e~[", "<｜end▁of▁sentence｜>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>"),
    *("[EOS]", "[EOT]", "<EOT>", "_<EOT>", "<|eom_id|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
)
_MORE_STOPS = {"flint": ("<|user|>", "<|observation|>")}  # by pre-tokenizer
# Where no key gives a fill-in-the-middle role its id, a token with one of these spellings takes it.
_FIM_SPELLINGS = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|> "
    "<|plamo:fim_prefix|>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|> "
    "<|plamo:fim_suffix|>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|> "
    "<|plamo:fim_middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|> <|plamo:file_separator|>",
}
FIM_ROLES = tuple(_FIM_SPELLINGS)
STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_ALWAYS_PRINTED = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")


def llama_cpp_stop_ids(ids: Mapping[str, int], key_ids: Mapping[str, int], pre: str = "") -> tuple[int, ...]:
    """Return the ids at which llama.cpp ends generation, those of the keys first.

    Args:
        ids: Each token's id, by its text.
        key_ids: The id in each `tokenizer.ggml.ROLE_token_id`, by role, such as `{"eos": 2, "eot": 7}`.
        pre: The name in `tokenizer.ggml.pre`, if it is known.
    """
    roles = {**_fim_by_spelling(ids, key_ids), **key_ids}
    stops = [*(roles[role] for role in STOP_ROLES if role in roles), *_stops_by_spelling(ids, pre)]
    exempt = _exempt(ids, key_ids)
    return tuple(token_id for token_id in dict.fromkeys(stops) if token_id not in exempt)


def overridden_types(ids: Mapping[str, int], key_ids: Mapping[str, int], pre: str = "") -> dict[int, int]:
    """Return the type that llama.cpp gives each of these ids, whatever the file says."""
    types = dict.fromkeys([*_fim_by_spelling(ids, key_ids).values(), *_stops_by_spelling(ids, pre)], TokenType.CONTROL)
    types |= {ids[text]: TokenType.USER_DEFINED for text in _ALWAYS_PRINTED if text in ids}
    return types | _exempt(ids, key_ids)


def _stops_by_spelling(ids: Mapping[str, int], pre: str) -> list[int]:
    return [ids[text] for text in (*STOP_SPELLINGS, *_MORE_STOPS.get(pre, ())) if text in ids]


def _fim_by_spelling(ids: Mapping[str, int], key_ids: Mapping[str, int]) -> dict[str, int]:
    found = {role: [ids[text] for text in texts.split() if text in ids] for role, texts in _FIM_SPELLINGS.items()}
    return {role: candidates[0] for role, candidates in found.items() if candidates and role not in key_ids}


def _exempt(ids: Mapping[str, int], key_ids: Mapping[str, int]) -> dict[int, int]:
    """Return the type of each stop spelling that means something else here. Not even a key stops on such a token."""
    exempt = {}
    has_calls = ids.keys() & {"<|call|>", "<|calls|>"} and ids.keys() & {"<|return|>", "<|flush|>"}
    if has_calls and "<|end|>" in ids:  # it ends one message of a reply, as in gpt-oss
        exempt[ids["<|end|>"]] = TokenType.USER_DEFINED
    is_plamo = "<|plamo:eos|>" in ids and ids["<|plamo:eos|>"] in map(key_ids.get, STOP_ROLES)
    if "</s>" in ids and (is_plamo or ids.keys() & {"<|tool_response>", '<rfl:parameter name="'}):  # it is HTML
        exempt[ids["</s>"]] = TokenType.NORMAL
    return exempt
