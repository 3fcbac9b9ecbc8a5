"""Rules on a GGUF file's metadata, by what llama.cpp does with it."""

import re
from collections.abc import Iterator
from difflib import get_close_matches

from gguf import Keys, TokenType

from padwise.audit.finding import Location, Severity
from padwise.audit.fixes import Retype, SetKey, safe
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Needs, Subject
from padwise.checkpoint.chat.matching import MARKER_SHAPE
from padwise.checkpoint.gguf.file import KIND, PRE, SCORES, TOKENS, TYPES, Gguf
from padwise.checkpoint.gguf.obstacles import obstacle
from padwise.checkpoint.gguf.spellings import STOP_SPELLINGS
from padwise.checkpoint.gguf.vocabulary import ID_KEYS, SPECIAL_TYPES, Vocabulary
from padwise.checkpoint.gguf.word_splitting import PRE_TOKENIZERS
from padwise.checkpoint.stops import turn_ends
from padwise.wording import count, listed

_ADD_BOS, _ADD_EOS = Keys.Tokenizer.ADD_BOS, Keys.Tokenizer.ADD_EOS
_FLAGS = (_ADD_BOS, _ADD_EOS, Keys.Tokenizer.ADD_PREFIX, Keys.Tokenizer.REMOVE_EXTRA_WS, "tokenizer.ggml.add_sep_token")
_START_SPELLINGS = ("<|begin_of_text|>", "<｜begin▁of▁sentence｜>", "<|startoftext|>", "<bos>", "<s>", "[CLS]")
_CONVERT_AGAIN = "Convert the model again, with a current llama.cpp."
# Without that file, the converter writes one score for all tokens, and no token for a spare row.
_WITH_SENTENCEPIECE = (
    "Convert the model again, with the original's SentencePiece file, such as tokenizer.model, in its folder."
)
_UNCHECKED = "Nothing that needs the ids of a text was checked."


def _at(gguf: Gguf, key: str) -> list[Location]:
    return [Location(gguf.path.name, key)]


@rule("gguf-pre-tokenizer", Stage.FILES, "error", "warning", needs=Needs.GGUF_FILE)
def gguf_pre_tokenizer(subject: Subject) -> Iterator[Problem]:
    """A GGUF file with a BPE vocabulary does not name its pre-tokenizer, or names one that padwise does not know.

    `tokenizer.ggml.pre` says how text is split into words. Without it llama.cpp uses a default that few models were
    trained with, so numbers, punctuation and code get different ids.

    If padwise does not know the name, it builds no tokenizer and can check no text. llama.cpp refuses such a file too,
    unless it is newer than padwise. An unknown name is only a warning if `--tokenizer` gives the original tokenizer.
    """
    gguf, vocabulary = subject.gguf, Vocabulary(subject.gguf)
    if vocabulary.pre_name == "default" and not gguf.metadata.get(PRE):
        yield Problem(
            "No pre-tokenizer is named, so llama.cpp splits words by its default. Numbers, contractions and code will "
            "get other ids than in training.",
            f"Convert the model again with a current llama.cpp, or set {PRE} to the name that its converter gives "
            "this tokenizer, such as llama-bpe, qwen2 or gpt-2.",
            _at(gguf, PRE),
        )
    elif vocabulary.pre_name and vocabulary.pre is None:
        is_unchecked = subject.checkpoint.tokenizer is None
        near = "".join(f", such as {name}" for name in get_close_matches(vocabulary.pre_name, PRE_TOKENIZERS, n=1))
        yield Problem(
            f"padwise does not know the pre-tokenizer {vocabulary.pre_name!r}. "
            + (_UNCHECKED if is_unchecked else "The given tokenizer was checked in its place."),
            "If llama.cpp loads the file, upgrade padwise, or name the original with --tokenizer. If not, "
            f"set {PRE} to a name that it knows{near}.",
            _at(gguf, PRE),
            None if is_unchecked else "warning",
            unchecked="the tokenizer" if is_unchecked else None,
        )


@rule("gguf-vocabulary", Stage.FILES, "error", "warning", needs=Needs.GGUF_FILE)
def gguf_vocabulary(subject: Subject) -> Iterator[Problem]:
    """A GGUF file's vocabulary is incomplete, or of a kind that padwise cannot tokenize.

    These cases are errors:
    - The file lacks its merges, has a token twice or has fewer tokens than embedding rows. llama.cpp refuses it.
    - The scores were lost. llama.cpp then cuts words at the wrong places.
    - padwise does not know the tokenizer model, so it can check no text.

    A SentencePiece vocabulary without its byte tokens is a warning: llama.cpp fails on any character that it lacks.
    """
    checkpoint, gguf = subject.checkpoint, subject.gguf
    is_own, found = checkpoint.tokenizer_files is checkpoint.files, obstacle(Vocabulary(gguf))
    if found and found.effect:
        remedy = _WITH_SENTENCEPIECE if found.key == SCORES else _CONVERT_AGAIN
        yield Problem(f"{found.reason[0].upper()}{found.reason[1:]}, so {found.effect}.", remedy, _at(gguf, found.key))
    elif is_own and checkpoint.tokenizer is None and not (found and found.key == PRE):
        yield Problem(
            f"There is no tokenizer for this file: {checkpoint.tokenizer_problem}. {_UNCHECKED}",
            "Name the model that it was made from with --tokenizer.",
            _at(gguf, KIND),
            unchecked="the tokenizer",
        )
    if (rows := gguf.setting("vocab_size")[0]) > len(gguf.tokens):
        yield Problem(
            f"There are {len(gguf.tokens):,} tokens for {rows:,} embedding rows, so llama.cpp refuses to load it.",
            _WITH_SENTENCEPIECE
            if gguf.vocabulary_kind == "llama"
            else f"Convert the model again, with its own tokenizer and a vocab_size of {rows} in config.json.",
            _at(gguf, TOKENS),
        )
    if gguf.vocabulary_kind == "llama" and (missing := _missing_bytes(gguf)):
        yield Problem(
            f"There is no token for {count(len(missing), 'byte')}, such as <0x{missing[0]:02X}>. llama.cpp fails on a "
            "character that the vocabulary lacks, where the original gives UNK.",
            "Keep such characters out of prompts, or use a model whose vocabulary has all the bytes.",
            _at(gguf, TOKENS),
            "warning",
        )


def _missing_bytes(gguf: Gguf) -> list[int]:
    in_text = (*range(0x20), *range(0x21, 0xC0), *range(0xC2, 0xF5))  # a space becomes ▁, and UTF-8 has no others
    return [b for b in in_text if f"<0x{b:02X}>" not in gguf.ids and not (b < 0x80 and chr(b) in gguf.ids)]


@rule("gguf-value-type", Stage.FILES, "error", needs=Needs.GGUF_FILE)
def gguf_value_type(subject: Subject) -> Iterator[Problem]:
    """In a GGUF file, a token's id is not stored as a UINT32, or a flag is not stored as a BOOL.

    llama.cpp refuses to load the file. A script that edits the metadata is the usual cause. `fix` stores the same value
    with the right type.
    """
    gguf = subject.gguf
    expected = {key: "UINT32" for role, key in ID_KEYS.items() if role != "cls"} | dict.fromkeys(_FLAGS, "BOOL")
    for key, right in expected.items():
        if (stored := gguf.value_types.get(key, right)) == right:
            continue
        text = str(gguf.metadata[key]).lower()
        flags = {"1": True, "true": True, "0": False, "false": False}
        value = flags.get(text) if right == "BOOL" else int(text) if text.isdecimal() and len(text) < 10 else None
        yield Problem(
            f"{key} is stored as {stored}, so llama.cpp refuses to load the file.",
            f"Store {key} as {right}.",
            _at(gguf, key),
            fixes=[] if value is None else [safe(SetKey(gguf.path.name, key, value))],
        )


@rule("gguf-missing-id", Stage.FILES, "error", "warning", needs=Needs.GGUF_FILE)
def gguf_missing_id(subject: Subject) -> Iterator[Problem]:
    """A GGUF file has no id for a BOS or an EOS that llama.cpp will use.

    llama.cpp then takes a default id, which in most BPE vocabularies is the comma. Every prompt then starts with a
    comma, or every reply ends at its first comma. It is a warning if the default id is a special token, which may be
    right. BOS needs no id if nothing adds or writes it. `fix` takes the template's turn end, or a token with a usual
    spelling.
    """
    gguf, vocabulary = subject.gguf, Vocabulary(subject.gguf)
    for role in _roles_in_use(subject, vocabulary):
        default = vocabulary.role_ids.get(role)
        is_old_cls = role == "bos" and default is not None and default == vocabulary.role_ids.get("cls")
        if role not in ("bos", "eos") or ID_KEYS[role] in gguf.metadata or is_old_cls:
            continue
        missing = f"There is no {role.upper()} id"
        if default is None:
            effect = "fails on every prompt" if vocabulary.adds(role) else "has no text for the template's token"
            if role == "eos" and not vocabulary.adds(role):
                effect = "stops only on the spellings that it knows"
            severity: Severity | None = None if vocabulary.adds(role) or not vocabulary.stop_ids else "warning"
            yield _needs_id(subject, vocabulary, role, f"{missing}, so llama.cpp {effect}.", severity)
        elif vocabulary.is_ordinary(default):
            taken = f"{missing}, so llama.cpp takes {default}, the ordinary token {gguf.tokens[default]!r}."
            yield _needs_id(subject, vocabulary, role, f"{taken} {_effect_of_ordinary(role)}")
        else:
            taken = f"{missing}. llama.cpp takes {default}, which is {gguf.tokens[default]}; other loaders take none."
            yield _needs_id(subject, vocabulary, role, taken, "warning")


@rule("gguf-ordinary-id", Stage.FILES, "error", needs=Needs.GGUF_FILE)
def gguf_ordinary_id(subject: Subject) -> Iterator[Problem]:
    """In a GGUF file, a stop id or a BOS that is in use is an ordinary word.

    Generation then ends at that word, or each prompt starts with it. The usual cause is a config that kept Llama's ids,
    1 and 2, beside another vocabulary. `fix` takes the template's turn end, or a token with a usual spelling.
    """
    gguf, vocabulary = subject.gguf, Vocabulary(subject.gguf)
    for role in _roles_in_use(subject, vocabulary):
        token_id, key = vocabulary.role_ids.get(role), ID_KEYS[role]
        if token_id is None or token_id != gguf.metadata.get(key) or not vocabulary.is_ordinary(token_id):
            continue
        if role == "eot" and gguf.tokens[token_id] == r"\n\n":  # RWKV's turns do end in a blank line, spelled so
            continue
        found = f"{key} is {token_id}, the ordinary token {gguf.tokens[token_id]!r}."
        yield _needs_id(subject, vocabulary, role, f"{found} {_effect_of_ordinary(role)}")


def _roles_in_use(subject: Subject, vocabulary: Vocabulary) -> Iterator[str]:
    template = subject.checkpoint.template
    if vocabulary.adds("bos") or (template and "bos_token" in template.whole_text):
        yield "bos"
    if not vocabulary.is_encoder:
        yield from ("eos", "eot", "eom")
    elif vocabulary.adds("eos"):
        yield "eos"


def _effect_of_ordinary(role: str) -> str:
    return "Prompts will start with that text." if role == "bos" else "Generation will stop at that text."


def _needs_id(
    subject: Subject, vocabulary: Vocabulary, role: str, message: str, severity: Severity | None = None
) -> Problem:
    gguf, key = vocabulary.gguf, ID_KEYS[role]
    spellings = _START_SPELLINGS if role == "bos" else (*turn_ends(subject.checkpoint)[-1:], *STOP_SPELLINGS)
    ids = (gguf.ids[text] for text in spellings if text in gguf.ids)
    # By the file's own types: Qwen's vocabulary has </s> as a piece of HTML, which only llama.cpp takes for an ending.
    special = [
        each
        for each in ids
        if gguf.types[each] in SPECIAL_TYPES and (role == "bos" or _can_stop(subject, vocabulary, each))
    ]
    if special:
        remedy = f"Set {key} to {special[0]}, the id of {gguf.tokens[special[0]]}."
        return Problem(message, remedy, _at(gguf, key), severity, [safe(SetKey(gguf.path.name, key, special[0]))])
    remedy = f"Set {key} to the id of the original model's {'BOS' if role == 'bos' else 'EOS'}."
    return Problem(message, remedy, _at(gguf, key), severity)


def _can_stop(subject: Subject, vocabulary: Vocabulary, token_id: int) -> bool:
    return token_id in vocabulary.stop_ids or vocabulary.gguf.tokens[token_id] in turn_ends(subject.checkpoint)


@rule("gguf-adds-eos", Stage.FILES, "error", needs=Needs.GGUF_FILE)
def gguf_adds_eos(subject: Subject) -> Iterator[Problem]:
    """A chat model's GGUF file makes llama.cpp add EOS to every prompt.

    The token lands after the assistant's header, so the model sees a reply that has ended, and answers with nothing or
    with a new turn. A tokenizer that was saved with `add_eos_token` on for training is the usual cause. Embedding
    models and encoder-decoders need that EOS, and are not reported. `fix` turns the flag off.
    """
    gguf, vocabulary = subject.gguf, Vocabulary(subject.gguf)
    embeds = vocabulary.is_encoder or gguf.setting("pooling_type")[0]
    is_chat = subject.checkpoint.template and subject.spec.architecture.kind == "decoder" and not embeds
    if is_chat and vocabulary.adds("eos"):
        message = "llama.cpp adds EOS to each prompt, after the assistant's header. The model sees its reply as ended."
        fix = safe(SetKey(gguf.path.name, _ADD_EOS, False))
        yield Problem(message, f"Set {_ADD_EOS} to false.", _at(gguf, _ADD_EOS), fixes=[fix])


@rule("gguf-token-type", Stage.FILES, "error", needs=Needs.GGUF_FILE | Needs.MODEL_AT_REST)
def gguf_token_type(subject: Subject) -> Iterator[Problem]:
    """In a GGUF file, a template marker or a role's token is typed as normal text, or as unused.

    llama.cpp finds only control and user-defined tokens in a prompt, so it splits this token into pieces of text.
    Spellings that llama.cpp retypes by itself, such as `<|im_end|>`, are not reported. `fix` makes the token a control
    token. Paired tags, such as `<think>` and `</think>`, become user-defined instead, so that they stay visible in the
    output.
    """
    checkpoint, gguf = subject.checkpoint, subject.gguf
    vocabulary, ids = Vocabulary(gguf), gguf.ids
    # A spare row serves well as a pad, which no prompt spells.
    roles = {
        text
        for role, text in vocabulary.role_texts.items()
        if role != "pad" or gguf.types[ids[text]] != TokenType.UNUSED
    }
    written = MARKER_SHAPE.findall(checkpoint.template.whole_text if checkpoint.template else "")
    texts = {*roles, *written, *(marker.token for marker in subject.spec.markers)}
    used = sorted({ids[text] for text in texts if text in ids} - vocabulary.overridden_types.keys())

    def right_type(text: str) -> int:
        tag = re.fullmatch(r"</?(\w+)>", text)
        is_paired = tag and text not in roles and {f"<{tag[1]}>", f"</{tag[1]}>"} <= ids.keys()
        return int(TokenType.USER_DEFINED if is_paired else TokenType.CONTROL)

    for kind, name, effect in (
        (TokenType.NORMAL, "normal text", "prints it in"),
        (TokenType.UNUSED, "unused", "drops it from"),
    ):
        if mistyped := {each: right_type(gguf.tokens[each]) for each in used if gguf.types[each] == kind}:
            names = {TokenType.CONTROL: "control", TokenType.USER_DEFINED: "user-defined"}
            yield Problem(
                f"The type of {listed(f'{gguf.tokens[each]} ({each})' for each in mistyped)} is {name}. "
                f"llama.cpp splits such a token in a prompt, and {effect} a reply.",
                f"Set the type of {listed(f'{each} to {new} ({names[new]})' for each, new in mistyped.items())}.",
                _at(gguf, TYPES),
                fixes=[safe(*(Retype(each, new) for each, new in mistyped.items()))],
            )
