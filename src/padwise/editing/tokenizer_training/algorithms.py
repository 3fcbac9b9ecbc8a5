"""Train with the `tokenizers` library. Each function gives a pipeline whose special tokens are not yet in place."""

import json
import string
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from padwise.editing.tokenizer_training.presets import Preset
from padwise.errors import PadwiseError

# In every vocabulary, whatever the corpus: templates write these, and a plain text file's rows hold no newline.
ALWAYS = string.ascii_letters + string.digits + string.punctuation + "\n "
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


@dataclass(frozen=True)
class TrainingOptions:
    preset: Preset
    size: int
    byte_fallback: bool
    character_coverage: float
    lowercase: bool


def too_small(size: int, needed: int | None, other_remedy: str = "") -> PadwiseError:
    least = f" to more than {needed:,}" if needed else ""
    return PadwiseError(
        f"A vocabulary of {size:,} has no room for the special tokens and the alphabet. "
        f"Raise --vocab-size{least}{other_remedy}."
    )


def train_bpe(parts: Iterator[str], options: TrainingOptions) -> Tokenizer:
    if options.size < (needed := len(options.preset.specials) + 256):
        raise too_small(options.size, needed)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(parts, trainers.BpeTrainer(**_settings(options), initial_alphabet=alphabet))
    return tokenizer


def train_wordpiece(parts: Iterator[str], options: TrainingOptions) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece(unk_token=options.preset.roles["unk"]))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=options.lowercase, strip_accents=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    alphabet = (ALWAYS.lower() if options.lowercase else ALWAYS).strip()

    def with_alphabet() -> Iterator[str]:  # each character at a word's start and inside one
        yield from parts
        yield " ".join(character * 2 for character in alphabet)

    tokenizer.train_from_iterator(with_alphabet(), trainers.WordPieceTrainer(**_settings(options)))
    if (needed := tokenizer.get_vocab_size()) > options.size:  # the trainer keeps the alphabet, and says nothing
        raise too_small(options.size, needed)
    return tokenizer


def train_unigram(parts: Iterator[str], options: TrainingOptions) -> Tokenizer:
    specials, fallback = options.preset.specials, BYTES if options.byte_fallback else []
    alphabet = set(ALWAYS.replace(" ", "▁"))

    def noting_alphabet() -> Iterator[str]:
        for part in parts:
            alphabet.update(part.replace(" ", "▁"))
            yield part

    tokenizer = Tokenizer(models.Unigram())
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("▁?[^▁]+|▁+(?![^▁])"), "isolated")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    settings = _settings(options) | {"vocab_size": max(options.size - len(fallback), 1)}
    trainer = trainers.UnigramTrainer(**settings, unk_token=options.preset.roles["unk"], initial_alphabet=[*alphabet])
    try:
        tokenizer.train_from_iterator(noting_alphabet(), trainer)
    finally:
        if options.size <= (needed := len(specials) + len(fallback) + len(alphabet)):
            raise too_small(options.size, needed)

    model = json.loads(tokenizer.to_str())["model"]
    pieces = [(piece, score) for piece, score in model["vocab"] if piece not in fallback]
    pieces[len(specials) : len(specials)] = [(byte, 0.0) for byte in fallback]
    tokenizer.model = models.Unigram(with_bytes_last(pieces), model["unk_id"], options.byte_fallback)
    return tokenizer


def with_bytes_last(pieces: list[tuple[str, float]]) -> list[tuple[str, float]]:
    """Score each byte under any six characters, or text that spells a byte's name would become that byte."""
    lowest, names = 7 * min(score for _, score in pieces), set(BYTES)
    return [(piece, lowest if piece in names else score) for piece, score in pieces]


def _settings(options: TrainingOptions) -> dict[str, Any]:
    return {"vocab_size": options.size, "special_tokens": list(options.preset.specials), "show_progress": False}


def renumbered(tokenizer: Tokenizer, preset: Preset) -> Tokenizer:
    """Return the pipeline with the special tokens at their ids, and with no added tokens."""
    description = json.loads(tokenizer.to_str()) | {"added_tokens": []}
    model = description["model"]
    if isinstance(model["vocab"], list):
        scores = dict(model["vocab"])
        order = preset.in_order(list(scores))
        model |= {"vocab": [[piece, scores[piece]] for piece in order], "unk_id": order.index(preset.roles["unk"])}
    else:
        order = preset.in_order(sorted(model["vocab"], key=model["vocab"].get))
        model["vocab"] = {piece: token_id for token_id, piece in enumerate(order)}
    return Tokenizer.from_str(json.dumps(description))
