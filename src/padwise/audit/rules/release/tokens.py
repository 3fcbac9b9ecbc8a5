"""Rules on whether a model still gives text the ids that its base gives it."""

import json
import shlex
from collections.abc import Iterator, Sequence

from padwise.audit.finding import Location, Severity
from padwise.audit.fixes import CopyFiles, Edit, Retype, SetKey, unsafe
from padwise.audit.measure.evidence import excerpt
from padwise.audit.measure.release.ids import Retokenized
from padwise.audit.measure.release.release import Release
from padwise.audit.measure.release.token_types import type_like_base
from padwise.audit.measure.samples import BUILT_IN
from padwise.audit.rules.model.post_processor import framing_with
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Skip, Subject
from padwise.checkpoint.chat.matching import shared_length
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.files import TOKENIZER_CONFIG, TOKENIZER_JSON
from padwise.checkpoint.gguf.file import TYPES
from padwise.checkpoint.stops import ending_ids
from padwise.encoding.frame import Frame
from padwise.wording import count, listed


def _with_tokenizers(subject: Subject) -> Release:
    release = subject.release
    for checkpoint, whose in ((release.model, ""), (release.base, "in the base, ")):
        if checkpoint.backend is None:
            raise Skip(whose + checkpoint.backend_problem)
    return release


def _with_unmoved_ids(subject: Subject) -> Release:
    release = _with_tokenizers(subject)
    if release.moved_tokens:
        raise Skip("ids have moved")
    return release


def _where(checkpoint: Checkpoint) -> list[Location]:
    files = checkpoint.tokenizer_files
    names = [TOKENIZER_JSON] if TOKENIZER_JSON in files.paths else files.vocabularies or list(files.paths)
    return list(map(Location, names[:1]))


def _other_tokenizer(release: Release, message: str, severity: Severity | None = None) -> Problem:
    """Make a problem whose remedy is to restore the base's tokenizer."""
    model, base, where = release.model, release.base, _where(release.model)
    if model.gguf:
        remedy = "Convert it again from a model that passes this check, with a current llama.cpp."
        return Problem(message, remedy, where, severity)
    new = [text for text in model.added_tokens if text not in release.vocabularies[0]]
    if new or base.gguf or not base.tokenizer_files.paths:
        adding = f", with {listed(new)} added to it again" if new else ""
        return Problem(message, f"Save the tokenizer that the model was trained with{adding}.", where, severity)
    files, whose = base.tokenizer_files, "adapter" if base.adapter else "base"
    remedy = f"If it was trained with the {whose}'s tokenizer, put that back: `{{}}`."
    if release.moved_tokens or TOKENIZER_JSON not in files.paths:  # no fix renumbers a token
        if model.template and model.template.whole_text != (base.template and base.template.whole_text):
            return Problem(message, f"Copy the base's {listed(files.vocabularies)} over its own.", where, severity)
        command = _fix_command(release, "--tokenizer", files.name, *(_given_base(release) if model.adapter else []))
        return Problem(message, remedy.format(command), where, severity)
    edits: list[Edit] = [
        CopyFiles({name: files.paths[name] for name in (*files.vocabularies, "merges.txt") if name in files.paths})
    ]
    edits += _tokenizer_settings(release)
    command = f"{restoring_command(release)} --unsafe"
    return Problem(message, remedy.format(command), where, severity, [unsafe(*edits)])


def _tokenizer_settings(release: Release) -> Iterator[SetKey]:
    """Restore the base's values for the config keys with which transformers overrides tokenizer.json."""
    old, new = (each.tokenizer_files.document(TOKENIZER_CONFIG) for each in (release.base, release.model))
    yield SetKey(TOKENIZER_CONFIG, "tokenizer_class", type(release.base.tokenizer).__name__)
    added = release.base.require_backend().get_added_tokens_decoder()
    unset: dict[str, object] = {"added_tokens_decoder": {str(i): each.__getstate__() for i, each in added.items()}}
    unset |= {"additional_special_tokens": [], "extra_special_tokens": []}
    for key in (*unset, "do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space", "legacy"):
        if old.get(key) != new.get(key) and (key in old or key in unset):
            yield SetKey(TOKENIZER_CONFIG, key, old.get(key, unset.get(key)))


def restoring_command(release: Release) -> str:
    return _fix_command(release, "--against", release.base.name, *_given_base(release))


def _fix_command(release: Release, *options: str) -> str:
    """Write a `padwise fix` command, with the options that the model was read with."""
    model = release.model
    words = ["padwise", "fix", model.name, *options]
    words += ["--revision", model.revision] if model.revision else []
    words += [] if model.reads_weights else ["--no-weights"]
    words += ["--trust-remote-code"] if model.trust_remote_code else []
    return f"{shlex.join(words)} -o {'OUT.gguf' if model.gguf else 'DIR'}"


def _given_base(release: Release) -> list[str]:
    checkpoint = release.model if release.model.adapter else release.base
    if (adapter := checkpoint.adapter) is None or checkpoint.base_problem:
        return []
    return [] if checkpoint.files.name in (adapter.base_name, adapter.files.name) else ["--base", checkpoint.files.name]


@rule("token-id-moved", Stage.RELEASE, "error")
def token_id_moved(subject: Subject) -> Iterator[Problem]:
    """A token's id differs from its id in the base, or one of the base's added tokens is gone.

    The weights know tokens by id alone, so the model reads and writes the wrong text. A merge loses its new tokens if
    it is saved with the tokenizer from before tuning. New tokens, and reserved tokens that were renamed, are only
    listed as changes.
    """
    release = _with_tokenizers(subject)
    (before, after), spec = release.vocabularies, release.base_spec
    if moved := release.moved_tokens:
        shown = listed((f"{text} from {before[text]} to {after[text]}" for text in moved[:4]), most=4)
        yield _other_tokenizer(
            release,
            f"The id of {count(len(moved), 'token')} has moved: {shown}{' among them' if moved[4:] else ''}. "
            "The weights take each for another token.",
        )
        return
    used = [token.token for token in (spec.bos, spec.eos, spec.cls, spec.sep, spec.mask) if token]
    used += [marker.token for marker in spec.markers if marker.id is not None]
    used += [text for text in release.base.added_tokens if text != release.base.role_texts.get("pad")]
    # A token under a new name keeps its row, as long as nothing writes the old name.
    written = {marker.token for marker in subject.spec.markers}
    absent = [text for text in dict.fromkeys(used) if text in before and text not in after]
    gone = [text for text in absent if text in written or _is_spare(release.model, before[text])]
    if gone:
        message = f"The vocabulary has lost {listed(gone)}. The model gets ordinary text where it learned its token."
        yield _other_tokenizer(release, message)


def _is_spare(checkpoint: Checkpoint, token_id: int) -> bool:
    """Say whether no token has this id. llama.cpp's converter makes up a name for each spare row."""
    text = checkpoint.text_of(token_id)
    return not text or (checkpoint.gguf is not None and text == f"[PAD{token_id}]")


@rule("text-ids-differ", Stage.RELEASE, "error", "warning", "note")
def text_ids_differ(subject: Subject) -> Iterator[Problem]:
    """The model and its base give ordinary text different ids.

    Merges were lost, or a normaliser or a pre-tokenizer changed, so the model sees sequences that it never learned.
    padwise compares built-in texts, the first 2,000 rows of DATA, chats under both templates, and the text of each of
    the base's tokens. Text that holds a newly added token is left out. The rule also finds an added token that is no
    longer found whole, as under another type in a GGUF file. These cases are not errors:
    - The model follows the base's `tokenizer.json`, and transformers does not. This is a warning.
    - A GGUF file and its source differ only on single tokens, or on built-in texts outside ASCII. This is a warning.
    - The tokenizer's NFC step composes accents, and llama.cpp does not. This is a note, or a warning if DATA has such
      text.
    """
    release = _with_unmoved_ids(subject)
    texts = release.texts
    of_texts, of_tokens = ([e for e in found if not e.follows_file] for found in (texts.of_texts, texts.of_tokens))
    effect = "The model sees sequences that it never learned."
    if release.is_conversion and (uncomposed := [each for each in of_texts if each.agrees_if_composed]):
        in_data = [each for each in uncomposed if each.text not in BUILT_IN.texts]
        shown = in_data or uncomposed
        yield Problem(
            f"The tokenizer composes accents, and llama.cpp does not. {_first_difference(release, shown)}",
            "Normalise prompts to NFC before llama.cpp gets them. Typed text is nearly always so already.",
            _where(release.model),
            "warning" if in_data else "note",
        )
    if release.is_conversion:
        of_texts, of_tokens = ([e for e in found if not e.agrees_if_composed] for found in (of_texts, of_tokens))
    if of_texts and release.is_conversion and all(e.text in BUILT_IN.texts and not e.text.isascii() for e in of_texts):
        yield Problem(
            f"{_first_difference(release, of_texts)} Only text outside ASCII differs, as llama.cpp has its own rules.",
            "Pass your own texts as DATA, to see whether any of them is affected.",
            _where(release.model),
            "warning",
        )
    elif of_texts:
        extent = f"{len(of_texts):,} of {count(texts.texts, 'text')} get other ids."
        cause = "" if release.is_conversion else _step_that_differs(release, of_texts)
        yield _other_tokenizer(release, f"{extent} {_first_difference(release, of_texts)} {cause}{effect}")
    elif of_tokens:
        extent = f"The text of {count(len(of_tokens), 'token')} gets other ids."
        message = f"{extent} {_first_difference(release, of_tokens)} {effect}"
        yield _other_tokenizer(release, message, "warning" if release.is_conversion else None)
    elif split := {i: text for i, text in release.retyped.split.items() if text != release.base.role_texts.get("pad")}:
        yield _retyped(release, split, f"The base finds {{}} whole in a text, and this model does not. {effect}")
    elif found := [each for each in texts.of_texts or texts.of_tokens if each.follows_file]:
        yield Problem(
            f"{_first_difference(release, found)} They agree where {TOKENIZER_JSON} is read as it stands, which "
            "transformers does not do.",
            "Have transformers follow the file, before you tune the model: `padwise fix --unsafe` does so.",
            _where(release.model),
            "warning",
        )


def _first_difference(release: Release, found: Sequence[Retokenized]) -> str:
    text, before, after, *_ = min(found, key=lambda each: len(each.text))
    first = shared_length(before, after)
    old, new = (
        [each.text_of(i) for i in ids[first : first + 4]]
        for each, ids in ((release.base, before), (release.model, after))
    )
    place = len(release.base.require_backend().decode(before[:first], skip_special_tokens=False))
    return f"In {excerpt(text, place)!r}, the base has {old} where this has {new}."


def _step_that_differs(release: Release, found: Sequence[Retokenized]) -> str:
    """Name the first step of tokenizing at which the two part, as a sentence with a space after it."""
    text = min((each.text for each in found), key=len)
    backends = [each.require_backend() for each in (release.base, release.model)]
    before, after = (each.normalizer.normalize_str(text) if each.normalizer else text for each in backends)
    if before != after and (after == before.lower() or before == after.lower()):
        which, other = ("This tokenizer", "the base's") if after == before.lower() else ("The base's tokenizer", "this")
        return f"{which} lowercases its text, and {other} does not: compare their do_lower_case. "
    if before != after:
        return "Their normalisers differ. "
    pieces = [each.pre_tokenizer and each.pre_tokenizer.pre_tokenize_str(before) for each in backends]
    words = [[word for word, _ in each] if each else [before] for each in pieces]
    return "Their pre-tokenizers split it differently. " if words[0] != words[1] else ""


@rule("decoding-differs", Stage.RELEASE, "error", "warning")
def decoding_differs(subject: Subject) -> Iterator[Problem]:
    """The model and its base decode the same ids to different text.

    A token's `special` flag, or its type in a GGUF file, decides what a reply shows of it. These cases are errors:
    - The decoder was lost or replaced, and replies come out with `Ġ` in them, or without their spaces.
    - An ordinary token is left out of replies, or is printed as the vocabulary spells it, such as `<0x0A>`.

    It is a warning if an added word is now left out, or if a token that ends the output is now printed. `fix --unsafe`
    restores the base's tokenizer, or in a GGUF file the types.
    """
    release = _with_unmoved_ids(subject)
    if not (release.model.gguf or release.base.gguf):  # llama.cpp has no decoder to lose
        yield from _other_decoder(subject)
    retyped, model = release.retyped, release.model
    # A token that has a role or a place in the template is meant to be special, or is for `decoding-hides-marker`.
    meant = {*model.role_texts.values(), *(marker.token for marker in subject.spec.markers)}
    template = model.template.whole_text if model.template else ""
    words = {i: text for i, text in retyped.hidden.items() if text in release.base.added_tokens}
    pieces = {i: text for i, text in retyped.hidden.items() if i not in words and text not in meant}
    words = {i: text for i, text in words.items() if text not in meant and text not in template}
    endings = ending_ids(model) if subject.spec.architecture.generates else ()
    if pieces:
        yield _retyped(release, pieces, "Replies lose the ordinary text of {}, which the base keeps.")
    if retyped.misspelt:
        yield _retyped(release, retyped.misspelt, "Replies show {} spelled like that, and not as the base's text.")
    if words:
        yield _retyped(release, words, "Decoding a reply drops {}, which the base keeps.", "warning")
    if shown := {i: text for i, text in retyped.shown.items() if i in endings and i not in retyped.split}:
        yield _retyped(release, shown, "A decoded reply ends with the text {}, which the base leaves out.", "warning")


def _retyped(release: Release, tokens: dict[int, str], message: str, severity: Severity | None = None) -> Problem:
    """Make a problem whose remedy is to treat these tokens as the base does. They fill the `{}` in the message."""
    message = message.format(listed(f"{text} ({token_id})" for token_id, text in tokens.items()))
    if (gguf := release.model.gguf) is None:
        return _other_tokenizer(release, message, severity)
    edits = [Retype(token_id, type_like_base(release.base, text)) for token_id, text in tokens.items()]
    remedy = f"Set the type of each as the base has it: `{restoring_command(release)} --unsafe`."
    return Problem(message, remedy, [Location(gguf.path.name, TYPES)], severity, [unsafe(*edits)])


def _other_decoder(subject: Subject) -> Iterator[Problem]:
    release = subject.release
    before, after = release.base.require_backend(), subject.backend
    for text in BUILT_IN.texts:
        ids = before.encode(text, add_special_tokens=False).ids
        old, new = (each.decode(ids, skip_special_tokens=False) for each in (before, after))
        if old.strip() != new.strip() != text.strip() and all(map(release.model.text_of, ids)):
            place = shared_length(old, new)
            message = f"The base decodes {excerpt(old, place)!r}, and this model {excerpt(new, place)!r}."
            yield _other_tokenizer(release, message)
            return


@rule("frame-changed", Stage.RELEASE, "error", "warning")
def frame_changed(subject: Subject) -> Iterator[Problem]:
    """The model and its base put different special tokens around a text.

    A lost BOS, [CLS] or [SEP] is an error, since the model has always seen it. A new special token is right only if the
    model was trained with it. It is an error after a merge, a conversion or a copy, and otherwise a warning. A change
    in an encoder's tokens or segment ids for a pair is judged like a new token. `fix --unsafe` restores the base's
    special tokens.
    """
    release = _with_unmoved_ids(subject)
    old, new = Frame.of(release.base.require_backend().post_processor), subject.frame
    remedy = f"Unless the model was trained so, restore that: `{restoring_command(release)} --unsafe`."
    if (old.prefix, old.suffix) == (new.prefix, new.suffix):
        if subject.spec.architecture.kind == "encoder" and not (release.model.gguf or release.base.gguf):
            before, after = _pair_frame(release.base), _pair_frame(release.model)
            inputs = SetKey(TOKENIZER_CONFIG, "model_input_names", release.base.require_tokenizer().model_input_names)
            if before != after:
                message = f"A pair is encoded as {after}, and in the base as {before}."
                fixes = [unsafe(*_framing(subject, old), inputs)]
                severity: Severity | None = None if release.trains_nothing else "warning"
                yield Problem(message, remedy, _where(release.model), severity, fixes)
        return
    before, after = (
        " ".join(map(str, [*map(each.text_of, frame.prefix), "TEXT", *map(each.text_of, frame.suffix)]))
        for each, frame in ((release.base, old), (release.model, new))
    )
    is_lost = not {*old.prefix} <= {*new.prefix} or not {*old.suffix} <= {*new.suffix}
    yield Problem(
        f"A text is encoded as {after}, and in the base as {before}.",
        remedy,
        _where(release.model),
        None if is_lost or release.trains_nothing else "warning",
        [unsafe(*_framing(subject, old))],
    )


def _pair_frame(checkpoint: Checkpoint) -> str:
    frame = Frame.of(checkpoint.require_backend().post_processor, pair=True)
    has_segments = any(frame.type_ids) and "token_type_ids" in checkpoint.require_tokenizer().model_input_names
    segments = f"the segment ids {' '.join(map(str, frame.type_ids))}" if has_segments else "no segment ids"
    return f"{' '.join(frame.texts)} with {segments}"


def _framing(subject: Subject, frame: Frame) -> Iterator[SetKey]:
    if gguf := subject.checkpoint.gguf:
        for role, ids in (("bos", frame.prefix), ("eos", frame.suffix)):
            yield SetKey(gguf.path.name, f"tokenizer.ggml.add_{role}_token", bool(ids))
        return
    base = subject.release.base
    own = base.require_backend().post_processor
    stored = (
        framing_with(subject.backend, frame.prefix, frame.suffix)
        if base.gguf
        else own and json.loads(own.__getstate__())
    )
    yield SetKey(TOKENIZER_JSON, "post_processor", stored)
    config = subject.checkpoint.tokenizer_files.document(TOKENIZER_CONFIG)
    for role, ids in (("bos", frame.prefix), ("eos", frame.suffix)):
        if f"add_{role}_token" in config:
            yield SetKey(TOKENIZER_CONFIG, f"add_{role}_token", bool(ids))
