"""Rules on the embedding rows."""

import shlex
from collections.abc import Iterable, Iterator

import numpy as np

from padwise.audit.finding import Location
from padwise.audit.measure.model.untrained import untrained_outputs, untrained_tokens
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import NO_ROWS, NO_WEIGHTS, Skip, Subject
from padwise.checkpoint.architecture import modeling_source
from padwise.checkpoint.files import CONFIG
from padwise.checkpoint.lora_setting import lora_setting
from padwise.checkpoint.settings import config_setting, config_value
from padwise.checkpoint.stops import turn_ends
from padwise.checkpoint.weights.starts import is_same_row
from padwise.checkpoint.weights.untrained import Sign
from padwise.wording import listed

_FEW_TOKENS = 0.9  # of the rows. Published models keep far fewer spare
_VERY_FEW_TOKENS = 0.5
_MANY_ROWS = 1000
_SPARE_SAMPLE = 64


def used_tokens(subject: Subject) -> dict[int, Location]:
    """Find the tokens that the template or the data uses, except pad and UNK, which have no meaning to learn."""
    spec, scan = subject.spec, subject.scan_or_reason
    used = {} if isinstance(scan, str) else dict(scan.use.first_places)
    used |= {marker.id: Location(marker.sources[0]) for marker in spec.markers if marker.id is not None}
    meaningful = {token.id for role, token in spec.roles.items() if token and role not in ("pad", "unk")}
    meaningful |= {marker.id for marker in spec.markers if marker.id is not None}
    idle = {token.id for token in (spec.pad, spec.unk) if token} - meaningful
    return {token_id: where for token_id, where in used.items() if token_id not in idle}


def named(subject: Subject, ids: Iterable[int]) -> str:
    return listed(f"{subject.checkpoint.text_of(each) or 'a spare row'} ({each})" for each in ids)


@rule("untrained-token", Stage.WEIGHTS, "warning", "note")
def untrained_token(subject: Subject) -> Iterator[Problem]:
    """A token that the template or the data uses has a zero or untrained embedding row.

    The model cannot tell such tokens apart, and with frozen embeddings, as under LoRA, never learns to. Chat markers in
    a base model are the usual case. A row counts as untrained in these cases:
    - It is zero.
    - It is still the mean row, or its random start.
    - It lies in a tight cluster, since rows with no gradient of their own drift together.

    Each threshold is relative to this model's typical rows. If the output head is not tied, a turn end's row in the
    head counts too.

    A row counts as trained if it has moved from where `add-tokens` started it, or from the model that `--against`
    names. Any other row that lies close to the mean is a note, since a short run moves a row very little.
    """
    checkpoint, used = subject.checkpoint, used_tokens(subject)
    if checkpoint.input_rows is None:
        subject.require_weights()
    inputs, outputs = list(used), [each for each in used if checkpoint.text_of(each) in turn_ends(checkpoint)]
    if adapter := checkpoint.adapter:  # what it leaves frozen is for `adapter-freezes-token`
        inputs = [] if adapter.has_lora_on() else [each for each in inputs if adapter.trains(each)]
        outputs = (
            [] if adapter.has_lora_on(head=True) else [each for each in outputs if adapter.trains(each, head=True)]
        )
    in_head = _unmoved(subject, untrained_outputs(checkpoint, outputs), head=True)
    signs = {each: (sign, " in the output head") for each, sign in in_head.items()}
    signs |= {each: (sign, "") for each, sign in _unmoved(subject, untrained_tokens(checkpoint, inputs)).items()}
    for sign, table in dict.fromkeys(signs.values()):
        ids = [token_id for token_id in signs if signs[token_id] == (sign, table)]
        effect = "It may be untrained, or trained briefly." if sign.is_doubtful else "The model has not learned it."
        yield Problem(
            f"The row of {'each of ' if ids[1:] else ''}{named(subject, ids)} {sign}{table}. {effect}",
            _how_to_train(subject, ids, sign),
            list(dict.fromkeys(used[token_id] for token_id in ids))[:1000],
            "note" if sign.is_doubtful else None,
        )


def _unmoved(subject: Subject, signs: dict[int, Sign], *, head: bool = False) -> dict[int, Sign]:
    """Drop the signs of rows that have moved from their values in the base."""
    checkpoint = subject.checkpoint
    earlier = checkpoint.without_adapter if checkpoint.adapter else subject.base
    if not signs or earlier is None:
        return signs
    now, before = (each.head_rows if head else each.input_rows for each in (checkpoint, earlier))
    if now is None or before is None or now.shape[1:] != before.shape[1:] or checkpoint.gguf:
        return signs

    def has_moved(token_id: int) -> bool:
        if token_id >= len(before):  # an adapter that trains new rows has the only copy of them
            return checkpoint.adapter is not None
        return not is_same_row(now[[token_id]][0], before[[token_id]][0])

    return {each: sign for each, sign in signs.items() if sign in (Sign.ZERO, Sign.AT_START) or not has_moved(each)}


def _how_to_train(subject: Subject, ids: list[int], sign: Sign) -> str:
    checkpoint = subject.checkpoint
    if checkpoint.adapter:
        return "The adapter was set to train it. Train on data that holds it, and use none of these tokens as the pad."
    train = f"Train on data that holds it; under LoRA, with LoraConfig(..., {lora_setting(checkpoint, ids)})."
    if sign.is_doubtful:
        return f"Pass --against with the model that it was trained from, to settle this. If it is untrained: {train}"
    texts = [text for text in map(checkpoint.text_of, ids) if text in checkpoint.added_tokens]
    if sign is Sign.AT_START or checkpoint.gguf or not texts:
        return train
    return f"Restart it with `padwise add-tokens MODEL {shlex.join(map(str, texts[:20]))} --reinit -o DIR`. {train}"


@rule("tokenizer-mismatch", Stage.WEIGHTS, "error", "warning")
def tokenizer_mismatch(subject: Subject) -> Iterator[Problem]:
    """The tokenizer has far fewer tokens than the model has trained rows, so it is another model's.

    Every id then stands for the wrong text, and no exception is raised. Some spare rows are
    normal. The rule applies only if a tenth of the rows, and at least 1,000, have no token and look trained. Without
    the weights, it gives a warning if half of the rows have no token.
    """
    checkpoint, rows, tokens = subject.checkpoint, subject.spec.embedding_rows, subject.checkpoint.token_count
    if tokens is None or rows is None:
        raise Skip(checkpoint.backend_problem if tokens is None else NO_ROWS)
    if tokens > _FEW_TOKENS * rows or rows - tokens < _MANY_ROWS or checkpoint.is_own_code:
        return
    table = checkpoint.input_rows
    if table and len(table) == rows:
        sample = np.linspace(tokens, rows - 1, _SPARE_SAMPLE).astype(int).tolist()
        if len(untrained_tokens(checkpoint, sample)) > _SPARE_SAMPLE / 2:
            return
    elif tokens > _VERY_FEW_TOKENS * rows:
        raise Skip(NO_WEIGHTS)
    yield Problem(
        f"The tokenizer has {tokens:,} tokens, and the model {rows:,} {'trained' if table else 'embedding'} rows. "
        f"It is {'' if table else 'probably '}another model's, whose ids stand for other text.",
        "Put in the tokenizer that the model was trained with: `padwise fix MODEL --tokenizer THAT -o DIR`.",
        [Location(next(iter(checkpoint.tokenizer_files.vocabularies), None)), Location(CONFIG, "vocab_size")],
        None if table else "warning",
    )


@rule("weights-do-not-fit", Stage.WEIGHTS, "error")
def weights_do_not_fit(subject: Subject) -> Iterator[Problem]:
    """`vocab_size` is not the number of rows that the stored embeddings have.

    The model fails to load, or with `ignore_mismatched_sizes` gets random embeddings. A config that was copied from the
    base over a model with added tokens is the usual cause.
    """
    checkpoint, embeddings = subject.checkpoint.without_adapter, subject.require_weights()
    configured = config_setting(checkpoint, "vocab_size")
    # Some classes add rows of their own, for images or for sound.
    follows_config = "Embedding(config.vocab_size," in "".join(modeling_source(checkpoint.config).split())
    if checkpoint.model is None and configured and follows_config and configured.value != len(embeddings.input):
        yield Problem(
            f"vocab_size is {configured.value}, and {embeddings.input.name} has {len(embeddings.input):,} rows. "
            "The model will not load.",
            f"Set vocab_size to {len(embeddings.input)}.",
            [Location(CONFIG, "vocab_size"), Location(embeddings.input.file, embeddings.input.name)],
        )


@rule("tie-mismatch", Stage.WEIGHTS, "error")
def tie_mismatch(subject: Subject) -> Iterator[Problem]:
    """`config.json` says that the embeddings are tied, but the checkpoint holds a different output head.

    Loaders that trust the config, and `resize_token_embeddings`, put the input rows in the head's place, and what the
    head learned is lost. The usual cause is merging an adapter that saved only the embeddings or only the head. A T5
    with `scale_decoder_outputs: false` is not reported, since transformers 5 saves a separate head that way.
    """
    checkpoint, embeddings = subject.checkpoint, subject.require_weights()
    saved = checkpoint.files.document(CONFIG)
    if checkpoint.model is not None:
        raise Skip("the model was not read from files")
    is_tied = saved.get("tie_word_embeddings", config_value(checkpoint, "tie_word_embeddings"))
    if is_tied and saved.get("scale_decoder_outputs") is not False and (head := embeddings.own_head):
        yield Problem(
            f"The config ties the output head to {embeddings.input.name}, but {head.name} differs from it. "
            "A loader that ties them discards the head.",
            "Set tie_word_embeddings to false, if the head was trained apart.",
            [Location(CONFIG, "tie_word_embeddings"), Location(head.file, head.name)],
        )
