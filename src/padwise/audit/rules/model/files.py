"""Rules on whether a model's files are whole, and agree with each other."""

from collections.abc import Iterator
from pathlib import Path

from padwise.audit.edits import SetRole, safe
from padwise.audit.finding import Location
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Subject
from padwise.checkpoint.checkpoint import NO_VOCABULARY, OWN_TOKENIZER, ROLES, TRUST_CODE, Checkpoint, token_text
from padwise.checkpoint.damage import damaged_files, spare_pointers
from padwise.checkpoint.files import ADAPTER_CONFIG, CONFIG, TOKEN_MAP, TOKENIZER_CONFIG
from padwise.checkpoint.reading import stand_in_notice
from padwise.checkpoint.sentence_modules import MODULES
from padwise.checkpoint.weights.shards import weight_files
from padwise.wording import listed


@rule("unreadable-file", Stage.FILES, "error", "note")
def unreadable_file(subject: Subject) -> Iterator[Problem]:
    """A config, tokenizer or weights file cannot be parsed.

    Loading fails, or falls back to defaults that belong to another model. The usual causes are a download that was cut
    short, a clone without Git LFS, and an edit that left a comma or a byte-order mark. The other rules run without
    the file. An LFS pointer is a note where it stands for a second copy of the vocabulary or the weights.
    """
    checkpoint = subject.checkpoint
    for file, reason in damaged_files(checkpoint, is_json_whole=subject.saved_tokenizer is not None).items():
        is_weights = file.endswith((".safetensors", ".bin"))
        yield Problem(
            f"{file} cannot be read: {reason}. Whatever loads it will fail, or use defaults in its place.",
            "Repair the file, or download it again."
            + (" To check the other files alone, pass --no-weights." if is_weights else ""),
            [Location(file)],
        )
    if spare := spare_pointers(checkpoint):
        yield Problem(
            f"A Git LFS pointer stands in place of {listed(spare)}. transformers reads another copy, and a converter "
            "may want this one.",
            "Run `git lfs pull`, or delete what you do not need.",
            list(map(Location, spare)),
            "note",
        )


@rule("incomplete-check", Stage.FILES, "warning")
def incomplete_check(subject: Subject) -> Iterator[Problem]:
    """A part of the model could not be read, so the rules on that part did not run.

    An adapter names a base that cannot be reached; or the tokenizer is code that comes with the model, which runs only
    with `--trust-remote-code`; or a Trainer's folder holds only the tokenizer; or weights have no config. Where
    transformers has a class that can stand in for the tokenizer's code, the report describes the stand-in, whose ids
    may not be the real ones.
    """
    checkpoint = subject.checkpoint
    if checkpoint.base_problem:
        yield Problem(
            f"The adapter was checked without its base. {checkpoint.base_problem.partition(': ')[2]}",
            "Name the base with --base.",
            [Location(ADAPTER_CONFIG, "base_model_name_or_path")],
        )
    if checkpoint.needs_tokenizer_code and checkpoint.tokenizer_problem in ("", OWN_TOKENIZER):
        has_stand_in = checkpoint.tokenizer is not None
        yield Problem(
            stand_in_notice(checkpoint)
            if has_stand_in
            else "Its tokenizer is code that comes with it, and was not run.",
            TRUST_CODE,
            [Location(TOKENIZER_CONFIG, "auto_map")],
        )
    if (original := subject.base) and original.base_problem:
        yield Problem(
            f"{original.name} was compared without its base, so without its stop ids and most of its weights. "
            f"{original.base_problem.partition(': ')[2]}",
            "Name the base with --base.",
        )
    elif original and original.backend is None:
        yield Problem(
            f"No ids were compared with those of {original.name}, where {original.backend_problem}.",
            "Give --against a model that has its tokenizer.",
        )
    if _lacks_config(checkpoint):
        yield Problem(
            f"There are weights and no {CONFIG}, so nothing can load them.",
            f"Save the model again, or copy its {CONFIG} here.",
            [Location(CONFIG)],
        )
    if saved := unchecked_checkpoints(checkpoint):
        yield Problem(
            f"The folder holds only a tokenizer. The model is in Trainer's {listed(saved[::-1])}.",
            f"Check one of those, such as {Path(checkpoint.name, saved[-1])}.",
        )


def is_complete(checkpoint: Checkpoint) -> bool:
    """Whether the rules had all of the model to look at."""
    has_gap = checkpoint.base_problem or checkpoint.needs_tokenizer_code or unchecked_checkpoints(checkpoint)
    return checkpoint.backend is not None and not has_gap and not _lacks_config(checkpoint)


def _lacks_config(checkpoint: Checkpoint) -> bool:
    """sentence-transformers' static embeddings have weights and need none."""
    return bool(weight_files(checkpoint.files)) and checkpoint.files.paths.keys().isdisjoint([CONFIG, MODULES])


def unchecked_checkpoints(checkpoint: Checkpoint) -> list[str]:
    return [] if checkpoint.adapter or CONFIG in checkpoint.files.paths else checkpoint.files.trainer_checkpoints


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
