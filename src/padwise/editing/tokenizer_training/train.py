"""`train_tokenizer`: train, put the special tokens in place, save, and try the result on held-out rows."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors
from tqdm.auto import tqdm
from typing_extensions import Unpack

from padwise.audit.measure.data.coverage import CharacterCoverage, ScriptLoss
from padwise.batching.lengths import require_count
from padwise.checkpoint.files import GENERATION_CONFIG, TEMPLATE_FILE, TOKENIZER_CONFIG, TOKENIZER_JSON
from padwise.checkpoint.reading import read_checkpoint
from padwise.checkpoint.spec import build_spec
from padwise.editing.tokenizer_training.algorithms import (
    TrainingOptions,
    renumbered,
    too_small,
    train_bpe,
    train_unigram,
    train_wordpiece,
)
from padwise.editing.tokenizer_training.corpus import Corpus
from padwise.editing.tokenizer_training.presets import PRESETS, Preset
from padwise.editing.tokenizer_training.sentence_piece import train_sentencepiece
from padwise.encoding.annotated_text import AnnotatedText
from padwise.encoding.record_encoder import RecordEncoder
from padwise.errors import PadwiseError, PadwiseWarning, require_one_of
from padwise.locations.remote import local_path
from padwise.options import DataSource, FileOptions, require_among, with_options
from padwise.records.options import ReadOptions
from padwise.records.outputs.folder import atomic_folder, check_folder_target
from padwise.records.source import open_data

_TRAINERS = {"bpe": train_bpe, "wordpiece": train_wordpiece, "unigram": train_unigram}


@dataclass(frozen=True)
class HeldOut:
    """How the tokenizer does on rows that it was not trained on."""

    rows: int
    chars: int
    tokens: int
    bytes_per_token: float
    unk_tokens: int
    lost_chars: int  # to UNK, dropped, or removed by the normaliser
    lost_by_script: tuple[ScriptLoss, ...]


@dataclass(frozen=True)
class TrainedTokenizer:
    """What `train_tokenizer` made.

    Attributes:
        vocab_size: How many tokens it has.
        special_tokens: Each special token's id.
        roles: The token that plays each role.
        stop_ids: The ids on which a model should stop.
        rows: How many rows it was trained on.
        read: Lines on the files that were read or skipped, each with its heading.
        held_out: What it made of rows that it was not trained on. None if the data has too few to spare one.
    """

    vocab_size: int
    special_tokens: Mapping[str, int]
    roles: Mapping[str, str]
    stop_ids: tuple[int, ...]
    rows: int
    held_out: HeldOut | None
    read: tuple[tuple[str, str], ...] = ()


@with_options
def train_tokenizer(
    data: DataSource,
    output: str | os.PathLike[str],
    *,
    algorithm: str = "bpe",
    preset: str = "chatml",
    vocab_size: int = 32000,
    special_tokens: Sequence[str] = (),
    reserve: int = 0,
    token_ids: Mapping[str, int] | None = None,
    byte_fallback: bool | None = None,
    character_coverage: float | None = None,
    lowercase: bool = False,
    text_field: str | None = None,
    overwrite: bool = False,
    progress: bool = False,
    **options: Unpack[FileOptions],
) -> TrainedTokenizer:
    """Train a tokenizer that `AutoTokenizer` loads, with its special tokens and chat template in place.

    Args:
        data: A file, a folder, a glob, a URI or the id of a hub data set; a list of those; or rows in memory, such as
            a list of dicts, a `datasets.Dataset`, an Arrow table or a DataFrame.
        output: The folder to write.
        algorithm: "bpe", "unigram", "sentencepiece" or "wordpiece".
        preset: Whose special tokens and template it gets: "bert", "roberta", "gpt2", "t5", "llama" or "chatml".
        vocab_size: The most tokens in the vocabulary, special ones included.
        special_tokens: Special tokens to add to the preset's.
        reserve: How many more special tokens to set aside for later use.
        token_ids: Fixed ids, by role or by token, such as `{"pad": 3}`.
        byte_fallback: For "unigram" and "sentencepiece": whether unknown characters become bytes, and not UNK. By
            default they do.
        character_coverage: For "sentencepiece": the share of characters that get tokens of their own. By default
            0.9995.
        lowercase: For "wordpiece": lower the case of all text.
        text_field: The column that holds the text, where its name is not a usual one.
        overwrite: Replace `output` if it exists, with all that is in it.
        progress: Show a progress bar on standard error.
    """
    require_among(options, FileOptions)
    require_one_of("algorithm", algorithm, (*_TRAINERS, "sentencepiece"))
    require_one_of("preset", preset, tuple(PRESETS))
    require_count("vocab_size", vocab_size)
    _require_suited(algorithm, preset, byte_fallback, character_coverage, lowercase)
    if not 0 <= reserve < vocab_size:
        raise PadwiseError(f"reserve is from 0 to the vocabulary's size, not {reserve}.")
    family = PRESETS[preset] if algorithm == "bpe" else PRESETS[preset].with_unk()
    extra = [special_tokens] if isinstance(special_tokens, str) else special_tokens
    family = family.adjusted(extra, reserve, token_ids or {})
    if vocab_size <= len(family.specials):
        raise too_small(vocab_size, None)
    family.require_room(vocab_size)
    training = TrainingOptions(family, vocab_size, byte_fallback is not False, character_coverage or 0.9995, lowercase)

    rows, source = open_data(data, ReadOptions.of({**options, "text_field": text_field}))
    inputs = filter(None, map(local_path, source.files if source else ()))
    check_folder_target(output := Path(output).expanduser(), overwrite=overwrite, inputs=inputs)
    with tqdm(rows, "Reading", unit=" rows", leave=False, delay=1, disable=None if progress else True) as counted:
        corpus = Corpus(counted, family.specials)
        tokenizer, model_file = _train(algorithm, corpus, training)
    ids = _put_specials(tokenizer, family)
    with atomic_folder(output, overwrite=overwrite) as folder:
        _save(folder, tokenizer, model_file, family, ids)
        held_out = _try_out(folder, corpus)

    if (size := tokenizer.get_vocab_size()) < vocab_size:
        message = f"The corpus is too small for {vocab_size:,} tokens, and gave {size:,}."
        warnings.warn(message, PadwiseWarning, stacklevel=2)
    stop_ids = tuple(ids[token] for token in family.stops)
    trained_rows = corpus.rows - len(corpus.held)
    return TrainedTokenizer(size, ids, dict(family.roles), stop_ids, trained_rows, held_out, tuple(corpus.log.lines))


def _require_suited(algorithm: str, preset: str, fallback: bool | None, coverage: float | None, lower: bool) -> None:
    if algorithm == "wordpiece" and PRESETS[preset].stops:
        raise PadwiseError(
            f"WordPiece does not suit the {preset} preset: it forgets spaces and newlines, so a model could not write "
            "them. Use bpe, unigram or sentencepiece."
        )
    for option, is_given, users in (
        ("--byte-fallback", fallback is not None, ("unigram", "sentencepiece")),
        ("--character-coverage", coverage is not None, ("sentencepiece",)),
        ("--lowercase", lower, ("wordpiece",)),
    ):
        if is_given and algorithm not in users:
            raise PadwiseError(f"{option} applies to {' and '.join(users)}, not to {algorithm}. Leave it out.")
    if coverage is not None and not 0.98 <= coverage <= 1:
        raise PadwiseError(f"--character-coverage is from 0.98 to 1, not {coverage}.")


def _train(algorithm: str, corpus: Corpus, options: TrainingOptions) -> tuple[Any, bytes | None]:
    try:
        if algorithm == "sentencepiece":
            return train_sentencepiece(corpus.parts(), options)
        return renumbered(_TRAINERS[algorithm](corpus.parts(), options), options.preset), None
    finally:
        if corpus.error:
            raise corpus.error


def _put_specials(tokenizer: Tokenizer, preset: Preset) -> dict[str, int]:
    ids = {token: tokenizer.token_to_id(token) for token in sorted(preset.specials, key=tokenizer.token_to_id)}
    # The mask stands for a word with the space before it.
    mask = preset.roles.get("mask")
    tokenizer.add_special_tokens([AddedToken(t, special=True, normalized=False, lstrip=t == mask) for t in ids])
    framing = [(token, token_id) for token, token_id in ids.items() if token in preset.single.split()]
    tokenizer.post_processor = processors.TemplateProcessing(preset.single, preset.pair, framing)
    return ids


def _save(folder: Path, tokenizer: Tokenizer, model_file: bytes | None, preset: Preset, ids: Mapping[str, int]) -> None:
    def write(name: str, document: Mapping[str, Any]) -> None:
        (folder / name).write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", "utf-8")

    (folder / TOKENIZER_JSON).write_text(tokenizer.to_str(pretty=True), "utf-8")
    config = {
        "tokenizer_class": "TokenizersBackend",  # a family's own class would rebuild the pipeline
        **{f"{role}_token": token for role, token in preset.roles.items()},
        "additional_special_tokens": [token for token in preset.specials if token not in preset.roles.values()],
        "model_input_names": ["input_ids", *(["token_type_ids"] if preset.has_segments else []), "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    write(TOKENIZER_CONFIG, config)
    if model_file:
        (folder / "tokenizer.model").write_bytes(model_file)
    if preset.template:
        (folder / TEMPLATE_FILE).write_text(preset.template, "utf-8")
        named = {f"{role}_token_id": ids[preset.roles[role]] for role in ("bos", "pad") if role in preset.roles}
        write(GENERATION_CONFIG, {"eos_token_id": [ids[token] for token in preset.stops], **named})


def _try_out(folder: Path, corpus: Corpus) -> HeldOut | None:
    """Encode the held-out rows with the tokenizer that transformers loads from the files."""
    checkpoint = read_checkpoint(folder)
    pipeline = RecordEncoder(checkpoint, build_spec(checkpoint)).pipeline
    texts = [(row, AnnotatedText(text, content=(text,))) for row, texts in corpus.held for text in texts]
    tokenized = pipeline.tokenize([annotated for _, annotated in texts])
    if not (tokens := sum(len(each.array) for each in tokenized)):
        return None
    coverage = CharacterCoverage()
    coverage.add([(row, annotated, each) for (row, annotated), each in zip(texts, tokenized, strict=True)], pipeline)
    lost = coverage.lost + coverage.removed.counts
    return HeldOut(
        rows=len(corpus.held),
        chars=coverage.characters.total(),
        tokens=tokens,
        bytes_per_token=sum(len(annotated.text.encode()) for _, annotated in texts) / tokens,
        unk_tokens=coverage.unk_tokens,
        lost_chars=lost.total(),
        lost_by_script=tuple(coverage.by_script(lost)),
    )
