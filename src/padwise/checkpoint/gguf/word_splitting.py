"""How a BPE vocabulary splits text into words, by the name that `tokenizer.ggml.pre` gives its way.

These describe what llama.cpp does, which is not always what the model's own tokenizer does: it tells upper from lower
case only in ASCII, for one.
"""

from dataclasses import dataclass

from padwise.checkpoint.gguf.characters import ASCII_PUNCTUATION, LETTER, MARK, NUMBER, PUNCTUATION, SYMBOL, code_points


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    keeps_known_words: bool = False  # a word of the vocabulary is one token, whether or not merges would reach it
    keeps_known_newlines: bool = False  # the same, for a run of newlines only
    is_byte_level: bool = True
    replacements: tuple[tuple[str, str], ...] = ()  # a pattern and its replacement, before the splitting
    lowercases: bool = False
    starts_lines_with_space: bool = False
    has_unk: bool = False  # else a character that the vocabulary lacks becomes bytes, or nothing
    adds_bos: bool = False  # unless a key says otherwise
    adds_sep: bool = False
    forces_bos: bool = False  # whatever a key says
    has_default_bos: bool = True


def _either(*patterns: str) -> str:
    return "|".join(patterns)


def _word(letter: str = LETTER) -> str:
    """Return a pattern for letters, with the space or the punctuation mark before them."""
    return rf"[^\r\n{LETTER}{NUMBER}]?{letter}+"


# Spelled out, because (?i) would also take the long s.
_CONTRACTION = "(?:'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL]))"
_ACCENTED = f"[{LETTER}{MARK}]"
_NOT_LOWER, _NOT_UPPER = f"[{_ACCENTED}&&[^a-z]]", f"[{_ACCENTED}&&[^A-Z]]"
_CASED_WORD = f"(?:{_word(f'{_NOT_LOWER}*{_NOT_UPPER}')}|{_word(_NOT_LOWER)}{_NOT_UPPER}*)"
_WHOLE_WORD = f"{_word(_ACCENTED)}{_CONTRACTION}?"

_THREE_DIGITS = f"{NUMBER}{{1,3}}"
_THOUSANDS = f"{_THREE_DIGITS}(?=(?:{NUMBER}{{3}})*(?!{NUMBER}))"
_TEXT_AND_THOUSANDS = _either(f"[^{NUMBER}]*+{_THOUSANDS}", f"[^{NUMBER}]+")  # the first group stays with the text

_OTHER = rf"[^\s{LETTER}{NUMBER}]"
_OTHERS, _OTHERS_AND_SLASHES = rf" ?{_OTHER}+[\r\n]*", rf" ?{_OTHER}+[\r\n/]*"
_SIGNS = f" ?[{PUNCTUATION}{SYMBOL}]+"
_BLANKS = r"\s+(?!\S)|\s+"
_SPACES = rf"\s*[\r\n]+|{_BLANKS}"
_LINES = r"[^\n]+|\n+"

_HAN = code_points("3400-4DBF 4E00-9FFF F900-FAFF 20000-2A6DF 2A700-2EBEF 2F800-2FA1F")
_HAN_AND_KANA = code_points("3040-30FF 4E00-9FA5") + "+"
_ASIAN = rf"[{code_points('800-9FA5 AC00-D7FF')}&&\S]+"
_AFMOE_ASIAN = (
    code_points("E40-EFF 1000-109F 1100-11FF 1780-17FF 2F00-2FDF 3040-30FF 3400-4DBF 4E00-FAFF FF65-FF9F") + "+"
)
_YOUTU_ASIAN = _either(
    code_points("3131-318E AC00-D7A3") + "+",
    code_points("2014 2018-2019 201C-201D 2026 3001-303F FE30-FE4F FF01 FF0C FF1A-FF1B") + "+",
    code_points("3105-312F") + "+",
    _HAN_AND_KANA,
)
_NOT_DEEPSEEKS = code_points(
    "560-588 10C7-10FF 1C80-1C8F 2D00-2D2F A790-A7FF AB30-AB6F 10570-105BF 10D50-10D8F 16E40-1DFFF"
)
_DEEPSEEK_LETTER = rf"[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_NOT_DEEPSEEKS}]]"
_DEEPSEEK_SIGN = code_points("21-2F 3A-7E 2018-201F 3001-3002 FF01-FF0F FF1A-FF5E")
_DEEPSEEK_WORD = _either(f"{ASCII_PUNCTUATION}[A-Za-z]+", rf"[^\r\n{LETTER}{PUNCTUATION}{SYMBOL}]?{_ACCENTED}+")
_DEEPSEEK_3 = _either(_DEEPSEEK_WORD, rf"{_SIGNS}[\r\n]*", _SPACES)

_GPT_2 = _either("'(?:[stmd]|re|ve|ll)", f" ?{LETTER}+", f" ?{NUMBER}+", f" ?{_OTHER}+", _BLANKS)
_LLAMA_3 = _either(_CONTRACTION, _word(), _THREE_DIGITS, _OTHERS, _SPACES)
_QWEN_2 = _either(_CONTRACTION, _word(), NUMBER, _OTHERS, _SPACES)
_QWEN_3_5 = _either(_CONTRACTION, _word(_ACCENTED), NUMBER, rf" ?[^\s{_ACCENTED}{NUMBER}]+[\r\n]*", _SPACES)
_TEKKEN = _either(_CASED_WORD, NUMBER, _OTHERS_AND_SLASHES, _SPACES)
_GPT_4O = _either(f"{_CASED_WORD}{_CONTRACTION}?", _THREE_DIGITS, _OTHERS_AND_SLASHES, _SPACES)
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
_JAIS_SPACES = _either(r"\s*[\r\n]+", *(rf"\s{{{2**power}}}(?!\S)" for power in range(9, 0, -1)), r"\s")
_PHRASE = rf"[^\r\n{LETTER}{NUMBER}]?{LETTER}{MARK}*(?: ?{LETTER}{MARK}*)*"
_JOINED_WORD = _word(rf"[{_ACCENTED}\x{{200C}}\x{{200D}}]")
_ESCAPED_SPACES = ((" ", "▁"),)

_BY_NAMES = {
    "default": PreTokenizer((f"[{PUNCTUATION}$+<=>^~|]+", _GPT_2, f"{NUMBER}+", "[0-9]{3}")),
    "falcon": PreTokenizer((f"[{PUNCTUATION}$+<=>^~|`]+", _GPT_2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum modern-bert exaone4 "
    "jina-es jina-de jina-v2-es jina-v2-de": PreTokenizer((_GPT_2,)),
    "roberta-bpe jina-v1-en jina-v2-code": PreTokenizer((_GPT_2,), adds_sep=True),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((NUMBER, _GPT_2)),
    "chameleon": PreTokenizer(
        (
            *("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}"),
            *(NUMBER, f"[{PUNCTUATION}{ASCII_PUNCTUATION}]", _GPT_2),
        ),
        adds_bos=True,
    ),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, NUMBER)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": PreTokenizer(
        (_LLAMA_3,), keeps_known_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe": PreTokenizer((_LLAMA_3,)),
    "chatglm-bpe": PreTokenizer((_LLAMA_3,), has_default_bos=False),
    "glm4 glm5": PreTokenizer((_LLAMA_3,), keeps_known_words=True, has_default_bos=False),
    "jais-2": PreTokenizer((_either(_CONTRACTION, _word(), _THREE_DIGITS, _OTHERS, _JAIS_SPACES),)),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _LLAMA_3), keeps_known_words=True),
    "k2-horizon": PreTokenizer((_either(_CONTRACTION, "'ſ", _JOINED_WORD, _THREE_DIGITS, _OTHERS, _SPACES),)),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2 "
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((_QWEN_2,)),
    "qwen35": PreTokenizer((_QWEN_3_5,)),
    "laguna": PreTokenizer((_LINES, _QWEN_2)),
    "ufakzeka": PreTokenizer((_either(_word(), NUMBER, _OTHERS, _SPACES),)),
    "seed-coder": PreTokenizer((_either(_CONTRACTION, _word(), NUMBER, f" ?{_OTHER}+", _SPACES),)),
    "exaone-moe": PreTokenizer((_either(_CONTRACTION, _PHRASE, NUMBER, rf" ?{_OTHER}+[\r\n/]?", _SPACES),)),
    "tekken pixtral": PreTokenizer((_TEKKEN,), keeps_known_words=True, adds_bos=True),
    "tekken-num3": PreTokenizer(
        (_either(_CASED_WORD, _THOUSANDS, _OTHERS_AND_SLASHES, _SPACES),), keeps_known_words=True, adds_bos=True
    ),
    "nemotron-3.5-embed": PreTokenizer(
        (_TEKKEN,), keeps_known_words=True, adds_bos=True, replacements=((r"(?<=[\[<])\x{200C}", ""),)
    ),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_GPT_4O,)),
    "granite-embed-multi-97m": PreTokenizer((_GPT_4O,), keeps_known_words=True),
    "inkling2": PreTokenizer((_GPT_4O,), keeps_known_words=True, has_default_bos=False),
    "tiny_aya cohere2moe": PreTokenizer(
        (_TEXT_AND_THOUSANDS, _either(_WHOLE_WORD, _THREE_DIGITS, _OTHERS_AND_SLASHES, _SPACES))
    ),
    "youtu": PreTokenizer(
        (_YOUTU_ASIAN, _either(_WHOLE_WORD, NUMBER, _OTHERS_AND_SLASHES, _SPACES)), keeps_known_words=True
    ),
    "flint": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, _either(_WHOLE_WORD, rf"{_SIGNS}[\r\n]*", _SPACES))),
    "kimi-k2": PreTokenizer(
        (_either(f"{_HAN}+", f"{_word(f'[{LETTER}&&[^{_HAN}]]')}{_CONTRACTION}?", _THREE_DIGITS, _OTHERS, _SPACES),)
    ),
    "deepseek-llm": PreTokenizer(
        (r"[\r\n]", rf"\s?{_DEEPSEEK_LETTER}+", rf"\s?{_DEEPSEEK_SIGN}+", r"\s+\z", _ASIAN, f"{NUMBER}+")
    ),
    "deepseek-coder": PreTokenizer((r"[\r\n]", rf"\s?{LETTER}+", rf"\s?{PUNCTUATION}+", _ASIAN, NUMBER)),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_3)),
    "spark2_5": PreTokenizer(
        (_THREE_DIGITS, _HAN_AND_KANA, _either(_DEEPSEEK_WORD, _SIGNS, r"[\r\n]", _BLANKS), NUMBER)
    ),
    "afmoe": PreTokenizer((_TEXT_AND_THOUSANDS, _AFMOE_ASIAN, _DEEPSEEK_3)),
    "superbpe": PreTokenizer((f"{NUMBER}+", "(?=(?:[0-9]{3})+(?![0-9]))")),
    "zonos3": PreTokenizer((_either(_THREE_DIGITS, rf" ?{_OTHER}{{2,}}[\r\n/]*", r" +(?!\S)"),)),
    "gemma4 granite-embed-multi-311m": PreTokenizer(
        (_LINES,), is_byte_level=False, replacements=_ESCAPED_SPACES, forces_bos=True, keeps_known_newlines=True
    ),
    "sarvam-moe domyn-small": PreTokenizer((_LINES,), is_byte_level=False, replacements=_ESCAPED_SPACES),
    "mmbert": PreTokenizer(
        (r"\n+|▁[^▁\n]*",),
        is_byte_level=False,
        replacements=_ESCAPED_SPACES,
        starts_lines_with_space=True,
        keeps_known_newlines=True,
    ),
    "whitespace": PreTokenizer((r"\S+",), is_byte_level=False),
    "soprano": PreTokenizer(
        (NUMBER, _either(r"\s+", f"[{LETTER}{NUMBER}_]+", rf"[^\s{LETTER}{NUMBER}_]+")),
        is_byte_level=False,
        replacements=((r"\s+", " "),),
        lowercases=True,
        has_unk=True,
    ),
}
PRE_TOKENIZERS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
