"""Rules on what the tokenizer does, found by running it."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from padwise.audit.finding import Location, Severity
from padwise.audit.fixes import Edit, MatchWhole, SetKey, SetRole, safe, unsafe
from padwise.audit.rules.model.markers import adding_markers, missing_markers
from padwise.audit.rules.model.post_processor import framing_with, with_real_ids
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Needs, Subject
from padwise.checkpoint.checkpoint import ROLES
from padwise.checkpoint.files import TOKENIZER_CONFIG, TOKENIZER_JSON
from padwise.checkpoint.vocabulary import read_sentencepiece, steps_of
from padwise.encoding.frame import Frame
from padwise.encoding.sample_texts import SAMPLES
from padwise.encoding.tokenizing.lost_text import CharacterFate, CharacterFates
from padwise.encoding.tokenizing.pipeline import bare_copy
from padwise.wording import character, listed

# Every byte that UTF-8 text can hold, short of the planes that Unicode has left empty, and letters of common scripts.
_ALPHABET = (
    *map(chr, range(0x100)),
    *map(chr, range(0x101, 0x800, 0x40)),
    *(chr(code) for code in (0x905, *range(0x1200, 0x10000, 0x1000), 0x1F642, 0xE0067, 0x100000)),
    *"αЖשع中あ한ก’—€",
)


def _ids(subject: Subject, text: str) -> list[int]:
    """Encode as transformers does. Its tokenizer, unlike the backend, switches saved padding and truncation off."""
    ids: list[int] = subject.checkpoint.require_tokenizer().encode(text, add_special_tokens=False, verbose=False)
    return ids


@rule("flag-ignored", Stage.FILES, "warning", needs=Needs.MODEL_AT_REST)
def flag_ignored(subject: Subject) -> Iterator[Problem]:
    """`add_bos_token` or `add_eos_token` does not match what the tokenizer adds.

    Where there is a `tokenizer.json`, its post-processor decides and transformers ignores these flags. Converters still
    read the flags, so a converted model gets different input from the original. A user who sets a flag gets no sign
    that it has no effect. `fix --unsafe` rewrites the post-processor to follow the flags.
    """
    config, frame = subject.checkpoint.tokenizer_files.document(TOKENIZER_CONFIG), subject.frame
    for role, added in (("bos", frame.prefix), ("eos", frame.suffix)):
        key, token = f"add_{role}_token", subject.spec.roles[role]
        is_added = token.id in added if token else bool(added)
        if isinstance(config.get(key), bool) and config[key] != is_added:
            yield Problem(
                f"{key} is {str(config[key]).lower()}, but encoding {'adds' if is_added else 'does not add'} "
                f"{token.token if token else role.upper()}. Tools that trust the flag will give the model other input.",
                f"Correct the flag, or the post-processor in {TOKENIZER_JSON}.",
                [Location(TOKENIZER_CONFIG, key)],
                fixes=[unsafe(_following_flags(subject))] if token else [],
            )


def _following_flags(subject: Subject) -> Edit:
    config, frame = subject.checkpoint.tokenizer_files.document(TOKENIZER_CONFIG), subject.frame
    ends = {"bos": frame.prefix, "eos": frame.suffix}
    for role, ids in ends.items():
        if (token := subject.spec.roles[role]) and isinstance(flag := config.get(f"add_{role}_token"), bool):
            others = [each for each in ids if each != token.id]
            own = [token.id] if flag else []
            ends[role] = own + others if role == "bos" else others + own
    return SetKey(TOKENIZER_JSON, "post_processor", framing_with(subject.backend, ends["bos"], ends["eos"]))


@rule("stale-post-processor", Stage.FILES, "error")
def stale_post_processor(subject: Subject) -> Iterator[Problem]:
    """The post-processor's ids for its tokens differ from the vocabulary's.

    The post-processor keeps its own copy of the ids of BOS, EOS, [CLS] and [SEP]. The copy goes stale when the
    vocabulary is retrained or renumbered. Every text is then framed with the wrong tokens, though their names still
    look right. `fix` writes the real ids.
    """
    stale = {
        (text, token_id, pipeline.token_to_id(text))
        for pipeline in (subject.backend, subject.saved_tokenizer)
        if pipeline is not None
        for pair in (False, True)
        for text, token_id in Frame.of(pipeline.post_processor, pair=pair).tokens
        if pipeline.token_to_id(text) != token_id
    }
    saved = subject.saved_tokenizer
    for text, token_id, real_id in sorted(stale, key=str):
        truth = "which the vocabulary lacks" if real_id is None else f"whose id is {real_id}"
        yield Problem(
            f"The post-processor writes id {token_id} for {text}, {truth}. Every text is framed with the wrong token.",
            "Write the vocabulary's ids into the post-processor.",
            [Location(TOKENIZER_JSON, "post_processor")],
            fixes=[safe(SetKey(TOKENIZER_JSON, "post_processor", with_real_ids(saved)))]
            if saved and real_id is not None
            else [],
        )


@rule("marker-splits", Stage.FILES, "error", "warning", needs=Needs.TEMPLATE_IN_USE)
def marker_splits(subject: Subject) -> Iterator[Problem]:
    """A template marker, or a role's token other than UNK, is not encoded as one id in every context.

    If the vocabulary has the marker, this is an error. In some places the model gets pieces of text where it expects
    the token, and it may learn to spell out its turn end instead of stopping. `normalized: true` is the usual cause,
    and `fix` mends such markers.

    If the vocabulary lacks the marker, this is a warning: the template was probably written for another model. Markers
    that were designed as text, such as `[INST]` in Llama 2 and early Mistral or Zephyr's `<|user|>`, are not reported.
    """
    spec, backend = subject.spec, subject.backend
    roles = {token.token: token.id for role in ROLES if role != "unk" and (token := spec.roles[role])}
    markers = {marker.token: marker.id for marker in spec.markers}
    judged = {} if subject.checkpoint.gguf else markers | roles  # in a GGUF file, its type decides
    if _splits_special_tokens(subject):
        judged = {}
        if split := [
            text for text, each in markers.items() if each is not None and _context_that_splits(subject, text, each)
        ]:
            yield Problem(
                f"split_special_tokens is on, so transformers encodes {listed(split)} as text, even in a template.",
                "Set split_special_tokens to false. To keep content from writing them, encode with SafeTokenizer.",
                [Location(TOKENIZER_CONFIG, "split_special_tokens")],
                fixes=[unsafe(SetKey(TOKENIZER_CONFIG, "split_special_tokens", False))],
            )
    for text, token_id in judged.items():
        if token_id is not None and (context := _context_that_splits(subject, text, token_id)):
            pieces = [backend.id_to_token(each) for each in _ids(subject, context)]
            yield Problem(
                f"{text} has the id {token_id}, but {context!r} is encoded as {pieces}. "
                "There the model gets text in place of its token.",
                'List it among the added tokens with "normalized": false and "single_word": false.',
                [Location(TOKENIZER_JSON, "added_tokens")],
                fixes=[safe(MatchWhole(text))],
            )

    if missing := missing_markers(subject):
        yield Problem(
            f"The template writes {listed(missing)}, which the vocabulary lacks. The model gets several ordinary "
            "tokens for each, and any content can forge them.",
            adding_markers(subject),
            [Location(spec.markers[0].sources[0])],
            "warning",
        )


def _splits_special_tokens(subject: Subject) -> bool:
    return bool(getattr(subject.checkpoint.tokenizer, "split_special_tokens", False))


def _context_that_splits(subject: Subject, marker: str, token_id: int) -> str | None:
    contexts = (marker, f"Hi{marker}there", f"Hi {marker} there", f"Hi.\n{marker}\n", marker * 2)
    return next((text for text in contexts if _ids(subject, text).count(token_id) < text.count(marker)), None)


@rule("loaders-disagree", Stage.FILES, "warning", "note", needs=Needs.MODEL_AT_REST)
def loaders_disagree(subject: Subject) -> Iterator[Problem]:
    """transformers and the tokenizer's own file give different ids.

    `AutoTokenizer` rebuilds the pipeline of many tokenizer classes, and can drop a step that `tokenizer.json` has.
    Servers that read the file itself then see different ids from those in training. padwise encodes as transformers
    does. `fix --unsafe` makes transformers follow `tokenizer.json`. BPE dropout is also reported, since only the
    tools that read the file apply it.

    Text next to a special token is compared too, since loaders differ on SentencePiece's leading space there. It is a
    note if the ids differ only when the token has a space on each side.
    """
    subject.require_readable(TOKENIZER_JSON)
    backend, (file, encode) = subject.backend, _own_loader(subject)
    if encode is None:
        return
    if dropout := getattr(subject.saved_tokenizer and subject.saved_tokenizer.model, "dropout", None):
        yield Problem(
            f"{file} has a BPE dropout of {dropout:g}, so a text gets other ids each time that the file encodes it.",
            f"Set model.dropout to null in {file}.",
            [Location(file, "model.dropout")],
            fixes=[unsafe(SetKey(file, "model.dropout", None))],
        )
        return
    samples: dict[str, Severity] = dict.fromkeys(SAMPLES, "warning")
    samples |= _beside_special_tokens(subject) if file == TOKENIZER_JSON and not _splits_special_tokens(subject) else {}
    for sample, severity in samples.items():
        ours, theirs = _ids(subject, sample), encode(sample)
        if ours != theirs:
            first = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), 0)
            shown = [[backend.id_to_token(i) for i in ids[first : first + 3]] for ids in (ours, theirs)]
            dropped = [step for step in _steps(subject.saved_tokenizer) if step not in _steps(backend)]
            cause = f" It drops the file's {listed(dropped)} step." if dropped else ""
            yield Problem(
                f"In {sample[-80:]!r}, transformers gives {shown[0]} where {file} gives {shown[1]}.{cause} "
                "Training and serving may see different ids.",
                'Use one loader throughout. With tokenizer_class "TokenizersBackend", transformers follows the file.',
                [Location(file)],
                severity,
                [unsafe(*_following_file(subject))],
            )
            return


def _beside_special_tokens(subject: Subject) -> dict[str, Severity]:
    """Make texts with special tokens in them. Only tokenizer.json can match those: SentencePiece's library cannot."""
    saved, chat, end = subject.saved_tokenizer, subject.checkpoint.chat_format, subject.spec.eos or subject.spec.sep
    assert saved is not None
    samples: dict[str, Severity] = {}
    if chat and all(saved.token_to_id(each.token) == each.id for each in subject.spec.markers):
        samples[re.sub(r"probe\dtext", "Hi.", chat.sample)] = "warning"
    if end and saved.token_to_id(end.token) == end.id:
        samples |= {f"Yes{end.token}No": "warning", f"Hi.{end.token}": "warning", f"Yes {end.token} No": "note"}
    return samples


def _following_file(subject: Subject) -> Iterator[Edit]:
    """Switch to the plain tokenizer class, and write the current class's defaults into the config."""
    tokenizer = subject.checkpoint.tokenizer
    saved = subject.checkpoint.tokenizer_files.document(TOKENIZER_CONFIG)
    yield SetKey(TOKENIZER_CONFIG, "tokenizer_class", "TokenizersBackend")
    yield from (SetRole(r, text) for r, text in subject.checkpoint.role_texts.items() if f"{r}_token" not in saved)
    for key, plain in (("padding_side", "right"), ("model_input_names", ["input_ids", "attention_mask"])):
        if (value := getattr(tokenizer, key)) != plain:
            yield SetKey(TOKENIZER_CONFIG, key, value)


def _own_loader(subject: Subject) -> tuple[str, Callable[[str], list[int]] | None]:
    if (saved := subject.saved_tokenizer) is not None:
        bare = bare_copy(saved)
        return TOKENIZER_JSON, lambda text: list(bare.encode(text, add_special_tokens=False).ids)
    for file, path in subject.checkpoint.tokenizer_files.paths.items():
        if file.endswith(".model"):
            try:
                pieces = read_sentencepiece(path)
            except RuntimeError:  # tiktoken's format, or broken
                continue
            # By piece, because some classes shift SentencePiece's ids on purpose.
            convert = subject.checkpoint.require_tokenizer().convert_tokens_to_ids
            return file, lambda text: convert([pieces.id_to_piece(i) for i in pieces.encode(text)])  # noqa: B023
    return "", None


def _steps(pipeline: Any) -> list[str]:
    """Name a pipeline's normalising and pre-tokenizing steps."""
    parts = (pipeline.normalizer, pipeline.pre_tokenizer) if pipeline is not None else ()
    return [step["type"] for part in parts if part is not None for step in steps_of(part)]


@rule("saved-padding", Stage.FILES, "warning", needs=Needs.MODEL_AT_REST)
def saved_padding(subject: Subject) -> Iterator[Problem]:
    """`tokenizer.json` has padding or truncation saved in it.

    The tokenizer was saved after a call that padded or truncated. transformers switches both off again, but every tool
    that reads the file itself pads and cuts each text to that length, without being asked. `fix` clears both.
    """
    subject.require_readable(TOKENIZER_JSON)
    if (saved := subject.saved_tokenizer) is None:
        return
    effects, edits = {}, list[Edit]()
    config, tokenizer = subject.checkpoint.tokenizer_files.document(TOKENIZER_CONFIG), subject.checkpoint.tokenizer
    # transformers takes its pad token and its sides from these where the config has none.
    for key in ("padding_side", "truncation_side"):
        if tokenizer is not None and key not in config and getattr(tokenizer, key) != getattr(type(tokenizer), key):
            edits.append(SetKey(TOKENIZER_CONFIG, key, getattr(tokenizer, key)))
    if (pad := subject.spec.pad) and pad.sources == (TOKENIZER_JSON,):
        edits.append(SetRole("pad", pad.token))
    if saved.padding:
        effects["padding"] = f"pads to {saved.padding['length'] or 'the longest text'}"
    if saved.truncation:
        effects["truncation"] = f"cuts at {saved.truncation['max_length']}"
    if effects:
        yield Problem(
            f"{TOKENIZER_JSON} {listed(effects.values())}, in every tool that reads the file itself.",
            f"Set {listed(effects)} to null in it.",
            [Location(TOKENIZER_JSON, key) for key in effects],
            fixes=[safe(*edits, *(SetKey(TOKENIZER_JSON, key, None) for key in effects))],
        )


@rule("text-can-vanish", Stage.FILES, "warning", "note")
def text_can_vanish(subject: Subject) -> Iterator[Problem]:
    """A character survives normalisation and pre-tokenization, but gives neither a token nor UNK.

    A BPE vocabulary without an UNK token deletes what it lacks, and nothing counts the loss. It is safe only if it has
    all 256 bytes. `text-dropped` tells whether your data has such characters. It is a note if none of them is
    printable.
    """
    fates, files = CharacterFates(subject.backend), subject.checkpoint.tokenizer_files
    if vanishing := sorted(
        (c for c in _ALPHABET if fates[c] is CharacterFate.DROPPED), key=lambda c: not c.isprintable()
    ):
        kind = "Some characters" if vanishing[0].isprintable() else "Some control and unassigned characters"
        yield Problem(
            f"{kind} give neither a token nor UNK, and vanish from the text: {listed(map(character, vanishing), 4)}.",
            "Check your data for them with `padwise check MODEL DATA`.",
            [Location(next(iter(files.vocabularies or files.paths), None))],
            "warning" if vanishing[0].isprintable() else "note",
        )
