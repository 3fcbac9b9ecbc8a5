"""Train a real SentencePiece model, and the `tokenizers` pipeline that encodes as it does."""

import io
import re
from collections.abc import Iterator
from typing import Any

from sentencepiece import SentencePieceTrainer, sentencepiece_model_pb2

from padwise.editing.tokenizer_training.algorithms import ALWAYS, TrainingOptions, too_small, with_bytes_last
from padwise.errors import PadwiseError, first_line
from padwise.transformers_compat import merges_by_score, sentencepiece_pipeline

MOST_SENTENCES = 2_000_000  # the trainer holds them in memory; of more, it draws this many


def train_sentencepiece(parts: Iterator[str], options: TrainingOptions) -> tuple[Any, bytes]:
    model = _renumbered(_trained(parts, options), options)
    scored = with_bytes_last([(piece.piece, piece.score) for piece in model.pieces])
    if options.preset.pieces == "unigram":
        return sentencepiece_pipeline(model, scored), model.SerializeToString()
    ids = {piece: index for index, (piece, _) in enumerate(scored)}
    merges = merges_by_score(ids, {piece.piece: piece.score for piece in model.pieces if piece.type == piece.NORMAL})
    return sentencepiece_pipeline(model, ids, merges), model.SerializeToString()


def _trained(parts: Iterator[str], options: TrainingOptions) -> Any:
    unk, written = options.preset.roles["unk"], io.BytesIO()

    def with_alphabet() -> Iterator[str]:  # the trainer aborts on a required character that it has not seen
        yield from parts
        yield " ".join(ALWAYS)

    try:
        SentencePieceTrainer.train(
            sentence_iterator=with_alphabet(),
            model_writer=written,
            model_type=options.preset.pieces,
            vocab_size=options.size,
            hard_vocab_limit=False,
            character_coverage=options.character_coverage,
            byte_fallback=options.byte_fallback,
            required_chars=ALWAYS.replace(" ", "▁"),
            input_sentence_size=MOST_SENTENCES,
            # Text comes back from decoding as it went in only without these three.
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            unk_piece=unk,
            bos_id=-1,
            eos_id=-1,
            control_symbols=[token for token in options.preset.specials if token != unk],
            minloglevel=2,
        )
    except (RuntimeError, ValueError, OSError) as error:
        if sizes := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise too_small(options.size, int(sizes[1]), ", or lower --character-coverage") from error
        raise PadwiseError(f"SentencePiece cannot train on this ({first_line(error)}). Change that setting.") from error
    return sentencepiece_model_pb2.ModelProto.FromString(written.getvalue())


def _renumbered(model: Any, options: TrainingOptions) -> Any:
    pieces = {piece.piece: piece for piece in model.pieces}
    order = options.preset.in_order(list(pieces))
    result = sentencepiece_model_pb2.ModelProto(trainer_spec=model.trainer_spec, normalizer_spec=model.normalizer_spec)
    result.pieces.extend(pieces[piece] for piece in order)
    for role in ("pad", "bos", "eos", "unk"):
        if token := options.preset.roles.get(role):
            setattr(result.trainer_spec, f"{role}_piece", token)
            setattr(result.trainer_spec, f"{role}_id", order.index(token))
    return result
