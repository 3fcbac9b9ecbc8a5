"""The `tokenizers` pipeline for each kind of vocabulary that a GGUF file can hold.

transformers' own converters are not used: they give other ids from one of its versions to the next.
"""

from collections.abc import Callable

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from padwise.checkpoint.gguf.file import NORMAL, ROLE_KEYS, Gguf
from padwise.checkpoint.gguf.word_splitting import KEEP_KNOWN_WORDS, WORD_PATTERNS
from padwise.transformers_compat import merges_by_score


def bare_pipeline(gguf: Gguf) -> Tokenizer:
    """A pipeline with no added tokens and no post-processor. Raises `ValueError` for an unknown kind."""
    if gguf.vocabulary_kind not in _BUILDERS:
        raise ValueError(f"padwise knows no vocabulary of the kind {gguf.vocabulary_kind!r}")
    return _BUILDERS[gguf.vocabulary_kind](gguf)


def _byte_level(gguf: Gguf) -> Tokenizer:
    name = gguf.metadata.get("tokenizer.ggml.pre", "")
    pipeline = Tokenizer(models.BPE(gguf.ids, _stored_merges(gguf), ignore_merges=name in KEEP_KNOWN_WORDS))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in WORD_PATTERNS.get(name, ())]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splits)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    pipeline.decoder = decoders.ByteLevel()
    return pipeline


def _sentencepiece_bpe(gguf: Gguf) -> Tokenizer:
    if "tokenizer.ggml.merges" in gguf.metadata:
        merges = _stored_merges(gguf)
    else:
        pieces = zip(gguf.tokens, gguf.metadata["tokenizer.ggml.scores"], gguf.types, strict=True)
        merges = merges_by_score(gguf.ids, {piece: score for piece, score, kind in pieces if kind == NORMAL})
    unk = gguf.text_of(ROLE_KEYS["unk"])
    pipeline = Tokenizer(models.BPE(gguf.ids, merges, unk_token=unk, fuse_unk=True, byte_fallback=True))
    normalising: list[normalizers.Normalizer] = [normalizers.Replace(" ", "▁")]
    decoding: list[decoders.Decoder] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if gguf.metadata.get("tokenizer.ggml.add_space_prefix", gguf.vocabulary_kind == "llama"):
        normalising.append(normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", left=1))
    pipeline.normalizer, pipeline.decoder = normalizers.Sequence(normalising), decoders.Sequence(decoding)
    return pipeline


def _unigram(gguf: Gguf) -> Tokenizer:
    pieces = list(zip(gguf.tokens, gguf.metadata["tokenizer.ggml.scores"], strict=True))
    pipeline = Tokenizer(models.Unigram(pieces, gguf.metadata.get(ROLE_KEYS["unk"], 2)))  # llama.cpp's default
    if character_map := gguf.metadata.get("tokenizer.ggml.precompiled_charsmap"):
        pipeline.normalizer = normalizers.Precompiled(bytes(byte & 0xFF for byte in character_map))
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    pipeline.decoder = decoders.Metaspace()
    return pipeline


def _wordpiece(gguf: Gguf) -> Tokenizer:
    """GGUF marks the pieces that start a word, where WordPiece marks those that continue one."""

    def respelled(index: int, piece: str) -> str:
        if index in gguf.added_tokens or (piece.startswith("[") and piece.endswith("]")):
            return piece
        return piece[1:] if piece.startswith("▁") else f"##{piece}"

    vocabulary = {respelled(index, piece): index for index, piece in enumerate(gguf.tokens)}
    pipeline = Tokenizer(models.WordPiece(vocabulary, unk_token=gguf.text_of(ROLE_KEYS["unk"]) or "[UNK]"))
    pipeline.normalizer, pipeline.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    pipeline.decoder = decoders.WordPiece()
    return pipeline


def _stored_merges(gguf: Gguf) -> list[tuple[str, str]]:
    return [(left, right) for left, right in (merge.split(" ") for merge in gguf.metadata["tokenizer.ggml.merges"])]


_BUILDERS: dict[str, Callable[[Gguf], Tokenizer]] = {
    "gpt2": _byte_level,
    "llama": _sentencepiece_bpe,
    "gemma4": _sentencepiece_bpe,
    "t5": _unigram,
    "bert": _wordpiece,
}
