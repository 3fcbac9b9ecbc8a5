"""Rules on whether a model's files are whole, and agree with each other."""

from collections.abc import Iterator

from padwise.audit.edits import SetRole, safe
from padwise.audit.finding import Location
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Subject
from padwise.checkpoint.checkpoint import NO_VOCABULARY, ROLES, token_text
from padwise.checkpoint.files import TOKEN_MAP, TOKENIZER_CONFIG, TOKENIZER_JSON
from padwise.checkpoint.vocabulary import damaged_vocabularies
from padwise.checkpoint.weights.shards import damaged_weights


@rule("unreadable-file", Stage.FILES, "error")
def unreadable_file(subject: Subject) -> Iterator[Problem]:
    """A config, tokenizer or weights file cannot be parsed.

    Loading fails, or falls back to defaults that belong to another model. The usual causes are a download that was cut
    short, a clone without Git LFS, and an edit that left a comma or a byte-order mark. The other rules run without
    the file.
    """
    checkpoint = subject.checkpoint
    # transformers reads only one copy of the vocabulary, and other tools read the others.
    parsed = [TOKENIZER_JSON] if subject.saved_tokenizer is not None else []
    damaged = damaged_vocabularies(checkpoint.tokenizer_files, skip=parsed)
    damaged |= damaged_weights(checkpoint.adapter.files) if checkpoint.adapter else {}
    for file, reason in (damaged | dict(checkpoint.unreadable) | damaged_weights(checkpoint.files)).items():
        yield Problem(
            f"{file} cannot be read: {reason}. Whatever loads it will fail, or use defaults in its place.",
            "Repair the file, or download it again.",
            [Location(file)],
        )


@rule("missing-vocabulary", Stage.FILES, "error")
def missing_vocabulary(subject: Subject) -> Iterator[Problem]:
    """There is a tokenizer config or a model config, and no vocabulary file.

    transformers can load such a folder without complaint, as a tokenizer that holds only the special tokens, numbered
    from 0. Ordinary text then gives no tokens at all, and every special id is wrong.
    """
    if subject.checkpoint.tokenizer_problem == NO_VOCABULARY:
        has_config = TOKENIZER_CONFIG in subject.checkpoint.tokenizer_files.paths
        yield Problem(
            "There is no vocabulary: no tokenizer.json, tokenizer.model, vocab.json or vocab.txt. transformers may "
            "still load the folder, with the special tokens renumbered and all other text lost.",
            "Copy the tokenizer's files from the base model, or name it with --tokenizer.",
            [Location(TOKENIZER_CONFIG if has_config else subject.checkpoint.tokenizer_files.name)],
        )


@rule("stale-token-map", Stage.FILES, "warning")
def stale_token_map(subject: Subject) -> Iterator[Problem]:
    """`special_tokens_map.json` contradicts `tokenizer_config.json`.

    transformers lets the map win, unless the config has `added_tokens_decoder`; other tools read one file or the other.
    So an edit to one of them works in some places and is ignored in the rest. `fix` writes the one that transformers
    uses in both.
    """
    subject.require_readable(TOKEN_MAP, TOKENIZER_CONFIG)
    config, token_map = map(subject.checkpoint.tokenizer_files.document, (TOKENIZER_CONFIG, TOKEN_MAP))
    for role in ROLES:
        key = f"{role}_token"
        configured, mapped = token_text(config.get(key)), token_text(token_map.get(key))
        in_use = subject.checkpoint.role_texts.get(role)
        if key in config and mapped and mapped != configured and (configured or mapped != in_use):
            yield Problem(
                f"The {role} token is {configured or 'null'} in {TOKENIZER_CONFIG}, and {mapped} in {TOKEN_MAP}. "
                f"transformers uses {in_use or 'none'}; other tools may not.",
                "Write the same token in both.",
                [Location(TOKEN_MAP, key), Location(TOKENIZER_CONFIG, key)],
                fixes=[safe(SetRole(role, in_use or mapped))],
            )
