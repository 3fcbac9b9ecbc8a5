"""How a byte-level vocabulary splits text into words, by the name that `tokenizer.ggml.pre` gives its way.

A name that is not listed here splits as GPT-2 does.
"""

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_OPENER = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = rf"{_WORD_OPENER}{_UPPER}*{_LOWER}+|{_WORD_OPENER}{_UPPER}+{_LOWER}*"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _either(*patterns: str) -> tuple[str]:
    return ("|".join(patterns),)


_LLAMA_3 = _either(_CONTRACTION, _WORD_OPENER + r"\p{L}+", _THREE_DIGITS, _SYMBOLS + r"[\r\n]*", _SPACES)
_QWEN_2 = _either(_CONTRACTION, _WORD_OPENER + r"\p{L}+", _DIGIT, _SYMBOLS + r"[\r\n]*", _SPACES)
_QWEN_3_5 = _either(_CONTRACTION, _WORD_OPENER + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES)
_TEKKEN = _either(_CASED_WORD, _DIGIT, _SYMBOLS + r"[\r\n/]*", _SPACES)
_GPT_4O = _either(f"(?:{_CASED_WORD}){_CONTRACTION}?", _THREE_DIGITS, _SYMBOLS + r"[\r\n/]*", _SPACES)
_GPT_2 = _either("'s|'t|'re|'ve|'m|'ll|'d", r" ?\p{L}+", r" ?\p{N}+", _SYMBOLS, r"\s+(?!\S)|\s+")

_LIKE_LLAMA_3 = (
    "llama3",
    "llama-v3",
    "llama-bpe",
    "falcon3",
    "falcon-h1",
    "pixtral",
    "midm-2.0",
    "lfm2",
    "jina-v5-nano",
)

# Each pattern splits the pieces that the one before it left.
WORD_PATTERNS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((*_LIKE_LLAMA_3, "dbrx", "smaug-bpe"), _LLAMA_3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "kormo", "f2llmv2", "megrez"), _QWEN_2),
    **dict.fromkeys(("gpt-4o", "llama4", "kanana2", "talkie", "minimax-m2"), _GPT_4O),
    "qwen35": _QWEN_3_5,
    "tekken": _TEKKEN,
    "falcon": (r"[\p{P}$+<=>^~|`]+", *_GPT_2, "[0-9]{3}"),
}
# In these, a word that is in the vocabulary is one token, whether or not merges would reach it.
KEEP_KNOWN_WORDS = frozenset({*_LIKE_LLAMA_3, "tekken"})
