"""The `tokenizers` pipeline that gives llama.cpp's ids, for each kind of vocabulary that a GGUF file can hold.

transformers' own converters are not used: they give other ids, which change from one of its versions to the next.
"""

from collections.abc import Callable

from gguf import TokenType
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from padwise.checkpoint.gguf.character_map import character_map_steps
from padwise.checkpoint.gguf.characters import ASCII_PUNCTUATION, MARK, PUNCTUATION, code_points, literally
from padwise.checkpoint.gguf.file import SCORES
from padwise.checkpoint.gguf.vocabulary import Vocabulary

_LONGEST_WORD = 2000  # llama.cpp has no limit, but WordPiece's time grows with the cube of a word's length
_CHINESE = code_points("3400-4DBF 4E00-9FFF F900-FAFF 20000-2A6DF 2A700-2B81F 2B920-2CEAF 2F800-2FA1F")
_HANGUL_START, _HANGUL_LEADS, _SYLLABLES_TO_A_LEAD = 0xAC00, 19, 588


def _bpe(vocabulary: Vocabulary) -> Tokenizer:
    pre, gguf = vocabulary.pre, vocabulary.gguf
    assert pre is not None
    unk = gguf.tokens[vocabulary.role_ids["unk"]] if pre.has_unk else None
    model = models.BPE(
        gguf.ids,
        vocabulary.merges,
        ignore_merges=pre.keeps_known_words,
        byte_fallback=not pre.is_byte_level and not pre.has_unk,
        **({"unk_token": unk} if unk else {}),
    )
    runs = (text for text, i in gguf.ids.items() if not text.strip("\n") and i not in vocabulary.added_tokens)
    if pre.keeps_known_newlines and any(len(model.tokenize(run)) > 1 for run in runs):
        raise ValueError("llama.cpp takes a run of newlines whole, and no merge makes its token")
    normalising = [_replace(pattern, text) for pattern, text in pre.replacements]
    splitting = [_split(pattern) for pattern in pre.patterns]
    if pre.lowercases:
        normalising.append(normalizers.Lowercase())
    if pre.starts_lines_with_space:
        normalising += [normalizers.Prepend("▁"), _replace(r"\A▁(?=[▁\n])", ""), _replace(r"\n(?=[^▁\n])", "\n▁")]
    if vocabulary.option("metaspace.prepend_scheme", "never") == "first":
        splitting.insert(0, pre_tokenizers.Metaspace(prepend_scheme="first", split=False))
    if vocabulary.kind == "whitespace":
        splitting.insert(0, pre_tokenizers.WhitespaceSplit())
        if vocabulary.option("normalizer.lowercase", vocabulary.pre_name != "whitespace"):
            normalising += _lowercase()
    if not pre.is_byte_level:
        return _assembled(model, normalising, splitting, _piece_decoder(has_prefix=False))
    splitting.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    if missing := "".join(sorted(set(pre_tokenizers.ByteLevel.alphabet()) - gguf.ids.keys())):
        splitting.append(_split(f"[{literally(missing)}]"))  # such a byte gives no token, yet nothing merges across it
    return _assembled(model, normalising, splitting, decoders.ByteLevel())


def _sentencepiece_bpe(vocabulary: Vocabulary) -> Tokenizer:
    gguf, has_prefix = vocabulary.gguf, vocabulary.option("add_space_prefix", True)
    unk = gguf.tokens[vocabulary.role_ids["unk"]]
    model = models.BPE(gguf.ids, _merges_by_score(vocabulary), unk_token=unk, fuse_unk=True, byte_fallback=True)
    normalising = [normalizers.Replace(" ", "▁"), *([normalizers.Prepend("▁")] if has_prefix else [])]
    return _assembled(model, normalising, [], _piece_decoder(has_prefix))


def _merges_by_score(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """List the merges of any two neighbours that make a piece, the best score first.

    Among equal scores the leftmost pair goes first. In a run of spaces, that is the one with the longest left side.
    """
    ids, scores = vocabulary.gguf.ids, vocabulary.gguf.metadata[SCORES]
    ranked = sorted(
        (-scores[token_id], -cut, piece)
        for piece, token_id in ids.items()
        if token_id not in vocabulary.added_tokens
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    )
    return [(piece[:-negated], piece[-negated:]) for _, negated, piece in ranked]


def _unigram(vocabulary: Vocabulary) -> Tokenizer:
    gguf, types = vocabulary.gguf, [vocabulary.type_of(i) for i in range(len(vocabulary.gguf.tokens))]
    scores = [
        0.0 if kind == TokenType.USER_DEFINED else score
        for kind, score in zip(types, gguf.metadata[SCORES], strict=False)
    ]
    model = models.Unigram(list(zip(gguf.tokens, map(float, scores), strict=True)), vocabulary.role_ids["unk"])
    normalising = [normalizers.NFC()] if vocabulary.option("normalizer.nfc", False) else []
    if character_map := vocabulary.option("precompiled_charsmap", None):
        normalising += character_map_steps(bytes(byte & 0xFF for byte in character_map))
    if vocabulary.option("remove_extra_whitespaces", False):
        normalising += [_replace(r"(?<! ) +\z", ""), normalizers.Prepend(" "), _replace(" +", " ")]
    elif vocabulary.option("add_space_prefix", False):
        normalising += [normalizers.Prepend(" "), _replace(r"\A (?= *\z)", "")]
    normalising.append(normalizers.Replace(" ", "▁"))
    # Normalising can make a control token's spelling, which llama.cpp does not take for that token.
    barred = [
        text
        for text, kind in zip(gguf.tokens, types, strict=True)
        if kind not in (TokenType.NORMAL, TokenType.USER_DEFINED, TokenType.UNUSED)
    ]
    cuts = "|".join(f"{literally(text[:-1])}(?={literally(text[-1])})" for text in barred if text[1:])
    splitting = [_split(cuts, "merged_with_previous")] if cuts else []
    return _assembled(model, normalising, splitting, decoders.Metaspace())


def _wordpiece(vocabulary: Vocabulary) -> Tokenizer:
    """Build a WordPiece pipeline. GGUF marks the pieces that start a word, and WordPiece those that continue one."""

    def respelled(index: int, piece: str) -> str:
        if index in vocabulary.added_tokens or (piece.startswith("[") and piece.endswith("]")):
            return piece
        return piece[1:] if piece.startswith("▁") else f"##{piece}"

    pieces = [respelled(index, piece) for index, piece in enumerate(vocabulary.gguf.tokens)]
    ids = {piece: index for index, piece in enumerate(pieces)}
    model = models.WordPiece(ids, unk_token=pieces[vocabulary.role_ids["unk"]], max_input_chars_per_word=_LONGEST_WORD)
    lowercases = vocabulary.option("normalizer.lowercase", True)
    normalising = [
        *(_without_accents() if vocabulary.option("normalizer.strip_accents", lowercases) else []),
        _replace(r"[\p{Cc}\p{Cf}\p{Co}\x{FFFD}&&\S]", ""),
        *(_lowercase() if lowercases else []),
    ]
    splitting = [
        pre_tokenizers.WhitespaceSplit(),
        _split(f"[{PUNCTUATION}{ASCII_PUNCTUATION}{_CHINESE}]"),
        _split("(?<=[^▁])▁(?=[^▁])", "removed"),  # llama.cpp reads it as the mark of a word's start
    ]
    return _assembled(model, normalising, splitting, decoders.WordPiece())


def _without_accents() -> list[normalizers.Normalizer]:
    """Strip accents as llama.cpp does: it keeps each decomposition's first character, even of a Korean syllable."""
    starts = (_HANGUL_START + lead * _SYLLABLES_TO_A_LEAD for lead in range(_HANGUL_LEADS))
    korean = [
        _replace(f"[{chr(start)}-{chr(start + _SYLLABLES_TO_A_LEAD - 1)}]", chr(0x1100 + lead))
        for lead, start in enumerate(starts)
    ]
    return [*korean, normalizers.NFD(), _replace(MARK, "")]


def _lowercase() -> list[normalizers.Normalizer]:
    return [normalizers.Replace("İ", "i"), normalizers.Lowercase()]  # one character for one


def _replace(pattern: str, text: str) -> normalizers.Normalizer:
    return normalizers.Replace(Regex(pattern), text)


def _split(pattern: str, behavior: str = "isolated") -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Split(Regex(pattern), behavior)


def _piece_decoder(has_prefix: bool) -> decoders.Decoder:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if has_prefix else steps)


def _assembled(
    model: models.Model,
    normalising: list[normalizers.Normalizer],
    splitting: list[pre_tokenizers.PreTokenizer],
    decoder: decoders.Decoder,
) -> Tokenizer:
    pipeline = Tokenizer(model)
    if normalising:
        pipeline.normalizer = normalizers.Sequence(normalising)
    if splitting:
        pipeline.pre_tokenizer = pre_tokenizers.Sequence(splitting)
    pipeline.decoder = decoder
    return pipeline


# Each builds a pipeline with no added tokens and no post-processor.
KINDS: dict[str, Callable[[Vocabulary], Tokenizer]] = {
    **dict.fromkeys(("gpt2", "gemma4", "whitespace"), _bpe),
    "llama": _sentencepiece_bpe,
    "t5": _unigram,
    "bert": _wordpiece,
}
