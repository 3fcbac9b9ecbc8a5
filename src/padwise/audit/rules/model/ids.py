"""Rules on the ids that a model's files give."""

from collections.abc import Iterator

from padwise.audit.finding import Location
from padwise.audit.fixes import Fix, GrowRows, SetKey, SetRole, safe
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import NO_ROWS, Needs, Skip, Subject
from padwise.checkpoint.checkpoint import ROLES, Checkpoint
from padwise.checkpoint.files import ADDED_TOKENS, CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG, TOKENIZER_JSON
from padwise.checkpoint.heads import Head
from padwise.checkpoint.loading import is_id_value
from padwise.checkpoint.settings import Setting, config_setting, configured_ids, ids_in, placeholder_ids
from padwise.checkpoint.spec import Token
from padwise.wording import count, listed


def _at(setting: Setting) -> Location:
    return Location(setting.source, setting.key)


@rule("token-not-in-vocabulary", Stage.FILES, "error", needs=Needs.MODEL_AT_REST)
def token_not_in_vocabulary(subject: Subject) -> Iterator[Problem]:
    """A role, such as pad or EOS, names a token that is in no vocabulary file.

    transformers silently appends the token to the vocabulary. Its id then has no embedding row, or a spare row that was
    never trained. A typing mistake in the token is the usual cause.
    """
    for role, token in appended_roles(subject).items():
        yield Problem(
            f"The {role} token {token.token} is in no vocabulary file. transformers appends it as id {token.id}, "
            "which the model never learned.",
            "Name a token that the vocabulary has, or add this one with `padwise add-tokens`.",
            [subject.role_location(role)],
        )


def appended_roles(subject: Subject) -> dict[str, Token]:
    checkpoint, backend = subject.checkpoint, subject.backend
    files = checkpoint.tokenizer_files
    if not files.paths:
        raise Skip("the tokenizer was not read from files")
    subject.require_readable(TOKENIZER_JSON, ADDED_TOKENS)
    declared = {token["content"] for token in files.document(TOKENIZER_CONFIG).get("added_tokens_decoder", {}).values()}
    declared |= files.document(ADDED_TOKENS).keys()
    saved = subject.saved_tokenizer
    return {
        role: token
        for role in ROLES
        if (token := subject.spec.roles[role]) and token.token not in declared
        if backend.model.token_to_id(token.token) is None and (saved is None or saved.token_to_id(token.token) is None)
    }


@rule("id-out-of-range", Stage.FILES, "error", "warning")
def id_out_of_range(subject: Subject) -> Iterator[Problem]:
    """A configured id is negative, of the wrong type or past the embedding rows, or the tokenizer emits such an id.

    The first batch that holds the id fails with an index error, or on a GPU with a device-side assert.
    - Ids in a nested `text_config` count too.
    - Image and audio placeholders do not count, as the model replaces them before the lookup.
    - A mask token is only a warning if the model has no head to predict it and the data does not contain it.
    - For a model with custom code, padwise can count the rows only from the weights.

    `fix` writes the id of the role's token, or grows the embeddings. Growing them for ordinary tokens needs `--unsafe`,
    as the tokenizer is then probably another model's.
    """
    checkpoint, rows = subject.checkpoint, subject.spec.embedding_rows
    if checkpoint.is_own_code and checkpoint.model is None:
        rows = len(checkpoint.input_rows) if checkpoint.input_rows else None
    for setting in configured_ids(checkpoint):
        if setting.role is None:
            continue
        if not is_id_value(setting.key, setting.value):
            fault = "which is not an integer"
        elif any(each < 0 for each in ids_in(setting)):
            fault = "and no id is negative"
        elif rows is not None and any(each >= rows and not checkpoint.text_of(each) for each in ids_in(setting)):
            fault = f"and the model has only {rows:,} embedding rows"
        else:
            continue
        message = f"{setting.key} is {setting.value!r:.60}, {fault}. Loading, padding or generating with it will fail."
        yield _wrong_id(subject, setting, message, "Set it to the id of that token, or to null.")
    if rows is None:
        subject.require_base()
        raise Skip("the model's own code decides its rows" if checkpoint.is_own_code else NO_ROWS)
    if beyond := _ids_beyond(checkpoint, rows):
        yield Problem(
            f"The tokenizer has {count(len(beyond), 'id')} past the model's {rows:,} embedding rows: "
            f"{listed((f'{checkpoint.text_of(i)} ({i})' for i in beyond), most=3)}. A batch that holds one will crash.",
            f"Grow the embeddings to at least {beyond[-1] + 1:,} rows, or use the model's own tokenizer.",
            [Location(CONFIG, "vocab_size")],
            "warning" if _is_idle_mask(subject, beyond) else None,
            _more_rows(subject, beyond),
        )


def _is_idle_mask(subject: Subject, ids: list[int]) -> bool:
    mask, scan = subject.spec.mask, subject.scan_or_reason
    may_predict_masks = subject.spec.architecture.head in (Head.MASKED_LANGUAGE_MODEL, Head.UNSTATED)
    if mask is None or ids != [mask.id] or may_predict_masks:
        return False
    return isinstance(scan, str) or (mask.token not in scan.control_text.counts)


def _wrong_id(subject: Subject, setting: Setting, message: str, remedy_without_fix: str) -> Problem:
    """Make a problem whose fix keeps the setting's valid ids, and puts the role's own id in place of the others."""
    checkpoint, rows = subject.checkpoint, subject.spec.embedding_rows or 2**31
    own = subject.spec.roles.get((setting.role or "").removeprefix("forced_"))
    ids = []
    for value in setting.value if isinstance(setting.value, list) else [setting.value]:
        meant = _id_meant(checkpoint, value)
        text = None if meant is None else checkpoint.text_of(meant)
        if meant is not None and text in checkpoint.added_tokens:
            ids.append(meant)
        elif own and own.id < rows:
            ids.append(own.id)
    if not ids:
        return Problem(message, remedy_without_fix, [_at(setting)])
    as_list = isinstance(setting.value, list) and setting.role in ("eos", "forced_eos")
    edit = SetKey(setting.source, setting.key, list(dict.fromkeys(ids)) if as_list else ids[0])
    return Problem(message, f"Set {edit.key} to {edit.value}.", [_at(setting)], fixes=[safe(edit)])


def _id_meant(checkpoint: Checkpoint, value: object) -> int | None:
    if isinstance(value, str):
        return int(value) if value.isdecimal() else checkpoint.id_of(value)
    return int(value) if type(value) is int or (isinstance(value, float) and value.is_integer()) else None


def _more_rows(subject: Subject, beyond: list[int]) -> list[Fix]:
    try:
        if any(token.id in beyond for token in appended_roles(subject).values()):
            return []  # a row would make a typing mistake permanent
    except Skip:
        return []
    added = {token.id for token in subject.checkpoint.added_tokens.values()}
    return [Fix((GrowRows(beyond[-1] + 1),), is_safe=added.issuperset(beyond))]


def _ids_beyond(checkpoint: Checkpoint, rows: int) -> list[int]:
    ids = {token.id for token in checkpoint.added_tokens.values()}
    if checkpoint.backend is not None:
        ids.update(checkpoint.backend.get_vocab(with_added_tokens=False).values())
        named = checkpoint.require_tokenizer().special_tokens_map.items()
        media = (text for key, text in named if any(word in key for word in ("image", "video", "audio")))
        ids -= set(map(checkpoint.id_of, media))
    return sorted(each for each in ids - placeholder_ids(checkpoint) if each >= rows)


@rule("ids-disagree", Stage.FILES, "warning", "error")
def ids_disagree(subject: Subject) -> Iterator[Problem]:
    """Two files give the pad different ids, or the model's BOS or EOS id is an ordinary token.

    The tokenizer then pads with one token while the model expects another. This is an error if the model computes with
    its pad id: RoBERTa derives positions from it, and decoder classifiers use it to find the last token. A model whose
    EOS id is an ordinary token stops at that word, and runs past its real ending.

    `fix` writes the tokenizer's ids into the configs. If the model computes with its pad id, `fix` gives the model's id
    to the tokenizer instead. If that token cannot be a pad, `fix` changes the model's id, which needs `--unsafe` when
    positions depend on it.
    """
    checkpoint, spec = subject.checkpoint, subject.spec
    architecture = spec.architecture
    id_matters = architecture.positions_follow_pad or architecture.pools_by_pad
    settings = list(configured_ids(checkpoint))
    pads = {_at(each): each.value for each in settings if each.role == "pad" and type(each.value) is int}
    if id_matters and (in_effect := config_setting(checkpoint, "pad_token_id")) and not pads:
        pads[_at(in_effect)] = in_effect.value
    if spec.pad:
        pads[subject.role_location("pad")] = spec.pad.id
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
            _one_pad(subject, pads, breaks_model=breaks_model),
        )

    for setting in settings:
        if (role := setting.role) not in ("bos", "eos") or checkpoint.gguf:  # which has a rule of its own
            continue
        for token_id in ids_in(setting):
            text = checkpoint.text_of(token_id)
            own = spec.roles[role]
            if text is not None and text not in checkpoint.added_tokens and not (own and own.id == token_id):
                effect = f"Generation will {'stop at' if role == 'eos' else 'start from'} that text."
                message = f"{setting.key} is {token_id}, the ordinary token {text!r}. {effect}"
                yield _wrong_id(subject, setting, message, "Set it to a special token, or to null.")


def _one_pad(subject: Subject, pads: dict[Location, int], *, breaks_model: bool) -> list[Fix]:
    checkpoint, spec = subject.checkpoint, subject.spec

    def in_configs(pad_id: int) -> list[SetKey]:
        places = [where for where, value in pads.items() if value != pad_id and where != subject.role_location("pad")]
        return [
            SetKey(where.file if where.file == GENERATION_CONFIG else CONFIG, where.key or "", pad_id)
            for where in places
        ]

    own = spec.architecture.config_pad_id
    if spec.pad is None:
        return [] if own is None else [safe(*in_configs(own))]
    if spec.pad.id >= (spec.embedding_rows or 2**31):
        return []
    if not breaks_model or own is None:
        return [safe(*in_configs(spec.pad.id))]
    text, others = checkpoint.text_of(own), {token.id for token in spec.roles.values() if token}
    if text in checkpoint.added_tokens and (spec.architecture.pools_by_pad or own not in others):
        return [safe(SetRole("pad", text), *in_configs(own))]
    return [Fix(tuple(in_configs(spec.pad.id)), is_safe=not spec.architecture.positions_follow_pad)]
