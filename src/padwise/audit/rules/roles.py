"""Rules on the special tokens' roles and ids."""

from collections.abc import Iterator

from padwise.audit.finding import Location
from padwise.audit.rule import Problem, Skip, Stage, Subject, rule
from padwise.audit.wording import count, listed
from padwise.tokens.checkpoint import ROLES, Checkpoint
from padwise.tokens.files import ADDED_TOKENS, CONFIG, TOKENIZER_CONFIG, TOKENIZER_JSON
from padwise.tokens.loading import is_id_value
from padwise.tokens.settings import Setting, config_setting, configured_ids, generation_setting, ids_in
from padwise.tokens.spec import Token

_ROLE_KEYS = {f"{role}_token_id" for role in (*ROLES, "decoder_start", "forced_bos", "forced_eos")}


def _at(setting: Setting) -> Location:
    return Location(setting.source, setting.key)


def _named_at(token: Token, role: str) -> Location:
    return Location(token.sources[0], f"{role}_token")


def _role_key(setting: Setting) -> str:
    return setting.key.rpartition(".")[2]


@rule("token-not-in-vocabulary", Stage.FILES, "error")
def token_not_in_vocabulary(subject: Subject) -> Iterator[Problem]:
    """A role names a token that no file gives an id.

    transformers appends it to the vocabulary without a word. Its id then has no embedding row, or a spare one that was
    never trained. A typing mistake in the token is the usual cause.
    """
    checkpoint, backend = subject.checkpoint, subject.backend
    files = checkpoint.tokenizer_files
    if not files.paths:
        raise Skip("the tokenizer was not read from files")
    subject.require_readable(TOKENIZER_JSON, ADDED_TOKENS)
    declared = {token["content"] for token in files.document(TOKENIZER_CONFIG).get("added_tokens_decoder", {}).values()}
    declared |= files.document(ADDED_TOKENS).keys()
    saved = subject.saved_tokenizer
    for role in ROLES:
        token = subject.spec.roles[role]
        if token is None or token.token in declared or backend.model.token_to_id(token.token) is not None:
            continue
        if saved is None or saved.token_to_id(token.token) is None:
            yield Problem(
                f"The {role} token {token.token} is in no vocabulary file. transformers appends it as id {token.id}, "
                "which the model never learned.",
                "Name a token that the vocabulary has, or add this one together with an embedding row.",
                [_named_at(token, role)],
            )


@rule("id-out-of-range", Stage.FILES, "error")
def id_out_of_range(subject: Subject) -> Iterator[Problem]:
    """A configured id is negative, of the wrong type or past the embedding rows; or the tokenizer can emit such an id.

    The first batch that holds it fails with an index error, or on a GPU with a device-side assert. Ids in a nested
    `text_config` count too. Image and audio placeholders do not, as the model replaces them before the lookup.
    """
    checkpoint, rows = subject.checkpoint, subject.spec.embedding_rows
    for setting in configured_ids(checkpoint):
        if _role_key(setting) not in _ROLE_KEYS:
            continue
        if not is_id_value(setting.key, setting.value):
            fault = "which is not an integer"
        elif any(each < 0 for each in ids_in(setting)):
            fault = "and no id is negative"
        elif rows is not None and any(each >= rows for each in ids_in(setting)):
            fault = f"and the model has only {rows:,} embedding rows"
        else:
            continue
        yield Problem(
            f"{setting.key} is {setting.value!r:.60}, {fault}. Loading, padding or generating with it will fail.",
            "Set it to the id of that token, or to null.",
            [_at(setting)],
        )
    if rows is None:
        raise Skip("no config gives the number of embedding rows")
    if beyond := _ids_beyond(checkpoint, rows):
        yield Problem(
            f"The tokenizer has {count(len(beyond), 'id')} past the model's {rows:,} embedding rows: "
            f"{listed((f'{checkpoint.text_of(i)} ({i})' for i in beyond), most=3)}. A batch that holds one will crash.",
            f"Grow the embeddings to at least {beyond[-1] + 1:,} rows, or use the model's own tokenizer.",
            [Location(CONFIG, "vocab_size")],
        )


def placeholder_ids(checkpoint: Checkpoint) -> set[int]:
    """The configured ids that have no role, such as an image's, which the model replaces before any lookup."""
    return {i for each in configured_ids(checkpoint) if _role_key(each) not in _ROLE_KEYS for i in ids_in(each)}


def _ids_beyond(checkpoint: Checkpoint, rows: int) -> list[int]:
    ids = {token.id for token in checkpoint.added_tokens.values()}
    if checkpoint.backend is not None:
        ids.update(checkpoint.backend.get_vocab(with_added_tokens=False).values())
        named = checkpoint.tokenizer.special_tokens_map.items()
        media = (text for key, text in named if any(word in key for word in ("image", "video", "audio")))
        ids -= set(map(checkpoint.id_of, media))
    return sorted(each for each in ids - placeholder_ids(checkpoint) if each >= rows)


@rule("ids-disagree", Stage.FILES, "warning", "error")
def ids_disagree(subject: Subject) -> Iterator[Problem]:
    """Two files give the pad different ids, or the model's BOS or EOS id is an ordinary token.

    The tokenizer then pads with one token while the model expects another. That is an error where the model computes
    positions from the pad id, as RoBERTa does, or finds the token to classify by it, as decoder classifiers do. A model
    whose EOS id is an ordinary token stops at that word, and runs past its real ending.
    """
    checkpoint, spec = subject.checkpoint, subject.spec
    architecture = spec.architecture
    id_matters = architecture.positions_follow_pad or architecture.pools_by_pad
    settings = list(configured_ids(checkpoint))
    pads = {_at(each): each.value for each in settings if _role_key(each) == "pad_token_id" and type(each.value) is int}
    if id_matters and (in_effect := config_setting(checkpoint, "pad_token_id")) and not pads:
        pads[_at(in_effect)] = in_effect.value
    if spec.pad:
        pads[_named_at(spec.pad, "pad")] = spec.pad.id
    if len(set(pads.values())) > 1:
        breaks_model = id_matters and spec.pad is not None and architecture.config_pad_id not in (None, spec.pad.id)
        uses = "counts positions from" if architecture.positions_follow_pad else "finds each row's last token by"
        effect = (
            f"The model {uses} its own, so padded results are wrong."
            if breaks_model
            else "Code that finds pads by id will miss some."
        )
        yield Problem(
            f"The pad id is {listed(f'{value} in {where.file}' for where, value in pads.items())}. {effect}",
            "Use one pad id in every file.",
            list(pads),
            "error" if breaks_model else None,
        )

    for setting in settings:
        if _role_key(setting) not in ("bos_token_id", "eos_token_id"):
            continue
        for token_id in ids_in(setting):
            text = checkpoint.text_of(token_id)
            if text is not None and text not in checkpoint.added_tokens:
                role = _role_key(setting)[:3]
                own = spec.roles[role]
                yield Problem(
                    f"{setting.key} is {token_id}, the ordinary token {text!r}. "
                    f"Generation will {'stop at' if role == 'eos' else 'start from'} that text.",
                    f"Set it to {own.id}, the id of {own.token}." if own else "Set it to a special token, or to null.",
                    [_at(setting)],
                )


@rule("missing-pad", Stage.FILES, "warning")
def missing_pad(subject: Subject) -> Iterator[Problem]:
    """There is no pad token.

    transformers refuses to pad, and the two common cures both have a catch: a new token needs an embedding row, and EOS
    as the pad is hidden from the loss by collators that mask by id. `padwise.Collator` needs no pad token.
    """
    subject.require_readable(TOKENIZER_CONFIG)
    checkpoint = subject.checkpoint
    if checkpoint.tokenizer is None and TOKENIZER_CONFIG not in checkpoint.tokenizer_files.documents:
        raise Skip(checkpoint.tokenizer_problem)
    if "pad" not in checkpoint.role_texts:
        yield Problem(
            "There is no pad token, so transformers' tokenizer refuses to pad a batch.",
            "Use padwise.Collator, which needs none; or set pad_token to an unused special token, or else to EOS.",
            [Location(TOKENIZER_CONFIG, "pad_token")],
        )


@rule("pad-is-eos", Stage.FILES, "note")
def pad_is_eos(subject: Subject) -> Iterator[Problem]:
    """The pad token is also EOS.

    This is common and legitimate. But a collator that masks labels by id, such as `DataCollatorForLanguageModeling`,
    hides every real EOS along with the pads, and the model never learns to stop. TRL's collator and padwise's are safe.
    """
    spec = subject.spec
    if spec.pad and spec.eos and spec.pad.id == spec.eos.id:
        yield Problem(
            f"{spec.pad.token} is both pad and EOS. A collator that masks labels by id, such as "
            "DataCollatorForLanguageModeling, hides every EOS, and the model unlearns stopping.",
            "Mask by length, as padwise.Collator and TRL do.",
            [_named_at(spec.pad, "pad")],
        )


@rule("eos-not-stop", Stage.FILES, "warning")
def eos_not_stop(subject: Subject) -> Iterator[Problem]:
    """With no chat template, the tokenizer's EOS is not a stop id.

    A fine-tune learns to end its text with the tokenizer's EOS, and `generate` runs on past it. A generation config
    replaces the model config's ids, so one without `eos_token_id` stops on nothing.
    """
    spec = subject.spec
    if subject.checkpoint.template or not spec.architecture.generates or spec.eos is None:
        return
    stops = generation_setting(subject.checkpoint, "eos_token_id")
    if stops is None:
        raise Skip("no config gives the stop ids")
    if spec.eos.id not in spec.stop_ids:
        yield Problem(
            f"The tokenizer's EOS is {spec.eos.token} ({spec.eos.id}), and generation stops on "
            f"{listed(spec.stop_ids) or 'no id'}. The model will run on past the end of its text.",
            f"Set eos_token_id to {[*spec.stop_ids, spec.eos.id]}.",
            [_at(stops)],
        )
