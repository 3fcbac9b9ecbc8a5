"""Rules on whether a model still gives text the ids that its base gives it."""

import json
import shlex
from collections.abc import Iterator, Sequence

from padwise.audit.edits import CopyFiles, Edit, SetKey, unsafe
from padwise.audit.finding import Location, Severity
from padwise.audit.release.ids import Retokenized
from padwise.audit.release.release import Release
from padwise.audit.release.samples import BUILT_IN
from padwise.audit.rules.model.post_processor import framing_with
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Skip, Subject
from padwise.audit.scan.evidence import excerpt
from padwise.checkpoint.chat.matching import shared_length
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.files import TOKENIZER_CONFIG, TOKENIZER_JSON
from padwise.encoding.frame import Frame
from padwise.wording import count, listed


def with_tokenizers(subject: Subject) -> Release:
    release = subject.release
    for checkpoint, whose in ((release.model, ""), (release.base, "in the base, ")):
        if checkpoint.backend is None:
            raise Skip(whose + checkpoint.backend_problem)
    return release


def _where(checkpoint: Checkpoint) -> list[Location]:
    files = checkpoint.tokenizer_files
    names = [TOKENIZER_JSON] if TOKENIZER_JSON in files.paths else files.vocabularies or list(files.paths)
    return list(map(Location, names[:1]))


def _other_tokenizer(release: Release, message: str, severity: Severity | None = None) -> Problem:
    """A problem that the base's tokenizer would cure."""
    model, base = release.model, release.base
    if model.gguf:
        remedy = "Convert it again from a model that passes this check, with a current llama.cpp."
        return Problem(message, remedy, _where(model), severity)
    new = [text for text in model.added_tokens if text not in release.vocabularies[0]]
    if new or base.gguf or not base.tokenizer_files.paths:
        adding = f", with {listed(new)} added to it again" if new else ""
        return Problem(message, f"Save the tokenizer that the model was trained with{adding}.", _where(model), severity)
    files, remedy = base.tokenizer_files, "If it was trained with the base's tokenizer, put that back: `{}`."
    if release.moved_tokens or TOKENIZER_JSON not in files.paths:  # no fix renumbers a token
        if model.template and model.template.whole_text != (base.template and base.template.whole_text):
            return Problem(
                message, f"Copy the base's {listed(files.vocabularies)} over its own.", _where(model), severity
            )
        command = shlex.join(["padwise", "fix", model.name, "--tokenizer", files.name, "-o", "DIR"])
        return Problem(message, remedy.format(command), _where(model), severity)
    edits: list[Edit] = [
        CopyFiles({name: files.paths[name] for name in (*files.vocabularies, "merges.txt") if name in files.paths})
    ]
    edits.append(SetKey(TOKENIZER_CONFIG, "tokenizer_class", type(base.tokenizer).__name__))
    command = f"{restoring_command(release)} --unsafe"
    return Problem(message, remedy.format(command), _where(model), severity, [unsafe(*edits)])


def restoring_command(release: Release) -> str:
    command = shlex.join(["padwise", "fix", release.model.name, "--against", release.base.name])
    return f"{command} -o {'OUT.gguf' if release.model.gguf else 'DIR'}"


@rule("token-id-moved", Stage.RELEASE, "error")
def token_id_moved(subject: Subject) -> Iterator[Problem]:
    """A token has another id than in the base, or one that the base uses is gone.

    The weights know tokens by id alone, so the model reads and writes other text than it learned. New tokens, and
    reserved ones that were renamed, are only listed as changes.
    """
    release = with_tokenizers(subject)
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
    # A token under a new name keeps its row, as long as nothing writes the old name.
    written = {marker.token for marker in subject.spec.markers}
    gone = [t for t in dict.fromkeys(used) if t not in after and (t in written or not release.model.text_of(before[t]))]
    if gone:
        message = f"The vocabulary has lost {listed(gone)}. The model gets ordinary text where it learned its token."
        yield _other_tokenizer(release, message)


@rule("text-ids-differ", Stage.RELEASE, "error", "warning")
def text_ids_differ(subject: Subject) -> Iterator[Problem]:
    """Ordinary text gets other ids than in the base.

    Merges were lost, or a normaliser or a pre-tokenizer changed, so the model sees sequences that it never learned.
    The texts are built-in ones, the first 2,000 rows of DATA, chats under both templates, and the text of each of the
    base's tokens. Text that holds a newly added token is left out.

    It is a warning where the model follows the base's `tokenizer.json` and transformers does not, and where a GGUF
    file and its source differ only on single tokens, or on built-in texts outside ASCII.
    """
    release = with_tokenizers(subject)
    if release.moved_tokens:
        raise Skip("ids have moved")
    texts = release.texts
    of_texts, of_tokens = ([e for e in found if not e.follows_file] for found in (texts.of_texts, texts.of_tokens))
    effect = "The model sees sequences that it never learned."
    if of_texts and release.is_conversion and all(e.text in BUILT_IN.texts and not e.text.isascii() for e in of_texts):
        yield Problem(
            f"{_first_difference(release, of_texts)} Only text outside ASCII differs, as llama.cpp has its own rules.",
            "Pass your own texts as DATA, to see whether any of them is affected.",
            _where(release.model),
            "warning",
        )
    elif of_texts:
        extent = f"{len(of_texts):,} of {count(texts.texts, 'text')} get other ids."
        yield _other_tokenizer(release, f"{extent} {_first_difference(release, of_texts)} {effect}")
    elif of_tokens:
        extent = f"The text of {count(len(of_tokens), 'token')} gets other ids."
        message = f"{extent} {_first_difference(release, of_tokens)} {effect}"
        yield _other_tokenizer(release, message, "warning" if release.is_conversion else None)
    elif found := texts.of_texts or texts.of_tokens:
        yield Problem(
            f"{_first_difference(release, found)} They agree where {TOKENIZER_JSON} is read as it stands, which "
            "transformers does not do.",
            "Have transformers follow the file, before you tune the model: `padwise fix --unsafe` does so.",
            _where(release.model),
            "warning",
        )


def _first_difference(release: Release, found: Sequence[Retokenized]) -> str:
    text, before, after, _ = min(found, key=lambda each: len(each.text))
    first = shared_length(before, after)
    old, new = (
        [each.text_of(i) for i in ids[first : first + 4]]
        for each, ids in ((release.base, before), (release.model, after))
    )
    place = len(release.base.require_backend().decode(before[:first], skip_special_tokens=False))
    return f"In {excerpt(text, place)!r}, the base has {old} where this has {new}."


@rule("frame-changed", Stage.RELEASE, "error", "warning")
def frame_changed(subject: Subject) -> Iterator[Problem]:
    """The tokenizer puts other special tokens around a text than the base's does.

    A lost BOS, [CLS] or [SEP] is an error, since the model has always seen it. A new one is a warning: it is right only
    if the model was trained with it. `fix --unsafe` restores the base's.
    """
    release = with_tokenizers(subject)
    if release.moved_tokens:
        raise Skip("ids have moved")
    old, new = Frame.of(release.base.require_backend().post_processor), subject.frame
    if (old.prefix, old.suffix) == (new.prefix, new.suffix):
        return
    before, after = (
        " ".join(map(str, [*map(each.text_of, frame.prefix), "TEXT", *map(each.text_of, frame.suffix)]))
        for each, frame in ((release.base, old), (release.model, new))
    )
    is_lost = not {*old.prefix} <= {*new.prefix} or not {*old.suffix} <= {*new.suffix}
    yield Problem(
        f"A text is encoded as {after}, and in the base as {before}.",
        f"Unless the model was trained so, restore that: `{restoring_command(release)} --unsafe`.",
        _where(release.model),
        None if is_lost else "warning",
        [unsafe(*_framing(subject, old))],
    )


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
