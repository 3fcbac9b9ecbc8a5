"""Rules on whether a model's files are whole, and agree with each other."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from padwise.audit.finding import Location
from padwise.audit.fixes import SetRole, safe
from padwise.audit.measure.release.tensors import lacks_adapter_weights
from padwise.audit.measure.run.run import NOT_APPLICABLE
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import NO_DATA, NO_ROWS_OF_DATA, Needs, Subject
from padwise.checkpoint.checkpoint import (
    NO_BASE,
    NO_VOCABULARY,
    OWN_TOKENIZER,
    ROLES,
    TRUST_CODE,
    Checkpoint,
    token_text,
)
from padwise.checkpoint.damage import damaged_files, spare_pointers
from padwise.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, TOKEN_MAP, TOKENIZER_CONFIG
from padwise.checkpoint.reading import stand_in_notice
from padwise.checkpoint.sentence_modules import MODULES
from padwise.checkpoint.weights.shards import weight_files
from padwise.wording import listed

_OTHER_TOKENIZER = "Name a tokenizer that padwise can read with --tokenizer, or ignore this rule to pass without one."
_SAVE_ADAPTER = "Save the adapter again with save_pretrained. To check the other files alone, pass --no-weights."


@rule("unreadable-file", Stage.FILES, "error", "note")
def unreadable_file(subject: Subject) -> Iterator[Problem]:
    """A config, tokenizer or weights file cannot be parsed.

    Loading fails, or falls back to defaults that belong to another model. The usual causes are a download that was cut
    short, a clone without Git LFS, and an edit that left a comma or a byte-order mark. The other rules run without the
    file. An LFS pointer is only a note if it replaces a second copy of the vocabulary or the weights.
    """
    checkpoint = subject.checkpoint
    for file, reason in damaged_files(checkpoint, is_json_whole=subject.saved_tokenizer is not None).items():
        is_weights = file.endswith((".safetensors", ".bin"))
        yield Problem(
            f"{file} cannot be read: {reason}. Whatever loads it will fail, or use defaults in its place.",
            "Repair the file, or download it again."
            + (" To check the other files alone, pass --no-weights." if is_weights else ""),
            [Location(file)],
            unchecked=file,
        )
    if spare := spare_pointers(checkpoint):
        yield Problem(
            f"A Git LFS pointer stands in place of {listed(spare)}. transformers reads another copy, and a converter "
            "may want this one.",
            "Run `git lfs pull`, or delete what you do not need.",
            list(map(Location, spare)),
            "note",
        )


@rule("incomplete-check", Stage.FILES, "error", "note")
def incomplete_check(subject: Subject) -> Iterator[Problem]:
    """Part of the model, its base or the data could not be read, so the rules on that part did not run.

    The cause is one of these:
    - An adapter has no weights, or its base cannot be reached.
    - The tokenizer is custom code, which runs only with `--trust-remote-code`. If a transformers class can stand in for
      the code, the report describes the stand-in, whose ids may not be the real ones.
    - padwise cannot inspect this kind of tokenizer.
    - A Trainer's folder holds only the tokenizer.
    - The weights have no config.
    - No row of DATA could be scanned.

    Ignore this rule to pass on what was checked. It is a note when you run a model that was built in memory with no
    tokenizer.
    """
    scan, checkpoint = subject.scan_or_reason, subject.checkpoint
    gaps = list(_gaps_in_model(checkpoint))
    has_only_weights = checkpoint.model is not None and checkpoint.tokenizer is None and not checkpoint.files.paths
    is_only_run = has_only_weights and scan == NO_DATA and not isinstance(subject.run.probe, str)
    yield from (replace(gap, severity="note") if is_only_run else gap for gap in gaps)
    yield from _gaps_in_base(subject.base) if subject.base else ()
    if isinstance(scan, str) and scan not in (NO_DATA, NO_ROWS_OF_DATA) and not gaps:
        yield Problem(f"The data was not scanned: {scan}.", _OTHER_TOKENIZER, unchecked="the data")
    elif not isinstance(scan, str) and 0 < scan.rows == scan.bad.rows:  # reading refuses data with no rows
        message = "The data was not scanned: none of its rows can be read and rendered."
        yield Problem(message, "Give rows that this model takes.", unchecked="the data")
    can_reply = subject.spec.architecture.is_causal_lm
    if subject.run.stopping == NOT_APPLICABLE and can_reply and checkpoint.chat_format:
        yield Problem(
            "Stopping was not measured: no reply ends in a stop token that has an embedding row, within the context.",
            "Mend the findings on the template and the stop ids, or give DATA with short replies.",
            unchecked="whether the model stops",
        )


def is_complete(subject: Subject) -> bool:
    """Say whether the rules could read all of the model, and all of the base that it is compared with."""
    gaps = [*_gaps_in_model(subject.checkpoint), *(_gaps_in_base(subject.base) if subject.base else ())]
    return subject.checkpoint.backend is not None and not gaps


def _gaps_in_model(checkpoint: Checkpoint) -> Iterator[Problem]:
    if checkpoint.base_problem:
        yield Problem(
            f"The adapter was checked without its base. {checkpoint.base_problem.partition(': ')[2]}",
            "Name the base with --base.",
            [Location(ADAPTER_CONFIG, "base_model_name_or_path")],
            unchecked="the adapter's base",
        )
    elif lacks_adapter_weights(checkpoint):
        yield Problem(
            f"The adapter has no {ADAPTER_WEIGHTS}, so nothing can load it.",
            _SAVE_ADAPTER,
            [Location(ADAPTER_WEIGHTS)],
            unchecked="the adapter's weights",
        )
    has_own_rules = checkpoint.gguf is not None and checkpoint.tokenizer_files is checkpoint.files
    is_explained = checkpoint.tokenizer_problem in (NO_VOCABULARY, NO_BASE) or checkpoint.unreadable or has_own_rules
    if checkpoint.needs_tokenizer_code and checkpoint.tokenizer_problem in ("", OWN_TOKENIZER):
        has_stand_in = checkpoint.tokenizer is not None
        yield Problem(
            stand_in_notice(checkpoint)
            if has_stand_in
            else "Its tokenizer is code that comes with it, and was not run.",
            TRUST_CODE,
            [Location(TOKENIZER_CONFIG, "auto_map")],
            unchecked="the tokenizer's own code",
        )
    elif checkpoint.backend is None and not is_explained:
        message = f"The rules on the tokenizer did not run: {checkpoint.backend_problem}."
        yield Problem(message, _OTHER_TOKENIZER, unchecked="the tokenizer")
    if _lacks_config(checkpoint):
        yield Problem(
            f"There are weights and no {CONFIG}, so nothing can load them.",
            f"Save the model again, or copy its {CONFIG} here.",
            [Location(CONFIG)],
            unchecked="the model's config",
        )
    has_model = checkpoint.adapter or CONFIG in checkpoint.files.paths
    if not has_model and (saved := checkpoint.files.trainer_checkpoints):
        yield Problem(
            f"The folder holds only a tokenizer. The model is in Trainer's {listed(saved[::-1])}.",
            f"Check one of those, such as {Path(checkpoint.name, saved[-1])}.",
            unchecked="the model itself",
        )


def _gaps_in_base(base: Checkpoint) -> Iterator[Problem]:
    if base.base_problem:
        yield Problem(
            f"{base.name} was compared without its base, so without its stop ids and most of its weights. "
            f"{base.base_problem.partition(': ')[2]}",
            "Name the base with --base.",
            unchecked="the adapter's base",
        )
        return
    if lacks_adapter_weights(base):
        yield Problem(f"{base.name} has no {ADAPTER_WEIGHTS}.", _SAVE_ADAPTER, unchecked="the adapter's weights")
    if base.needs_tokenizer_code:
        message = f"The tokenizer of {base.name} is code that comes with it, and was not run."
        yield Problem(message, TRUST_CODE, unchecked="the ids against the base's")
    elif base.backend is None:
        yield Problem(
            f"No ids were compared with those of {base.name}, where {base.backend_problem}.",
            "Give --against a model that has its tokenizer.",
            unchecked="the ids against the base's",
        )


def _lacks_config(checkpoint: Checkpoint) -> bool:
    """Say whether the weights lack a config. sentence-transformers' static embeddings need none."""
    return bool(weight_files(checkpoint.files)) and checkpoint.files.paths.keys().isdisjoint([CONFIG, MODULES])


@rule("missing-vocabulary", Stage.FILES, "error")
def missing_vocabulary(subject: Subject) -> Iterator[Problem]:
    """The folder has a tokenizer config or a model config, but no vocabulary file.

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
            unchecked="the tokenizer",
        )


@rule("stale-token-map", Stage.FILES, "warning", needs=Needs.MODEL_AT_REST)
def stale_token_map(subject: Subject) -> Iterator[Problem]:
    """`special_tokens_map.json` contradicts `tokenizer_config.json`.

    transformers follows the map, unless the config has `added_tokens_decoder`. Other tools read only one of the two
    files, so an edit to one file works in some tools and not in others. `fix` writes the token that transformers uses
    into both files.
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
