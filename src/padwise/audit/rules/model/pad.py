"""Rules on the pad token."""

import re
from collections.abc import Iterator

from padwise.audit.fixes import AddToken, Fix, SetRole, SetRoleId, safe, unsafe
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Needs, Skip, Subject
from padwise.checkpoint.files import TOKENIZER_CONFIG
from padwise.checkpoint.settings import configured_ids, ids_in


@rule("missing-pad", Stage.FILES, "warning", needs=Needs.MODEL_AT_REST)
def missing_pad(subject: Subject) -> Iterator[Problem]:
    """There is no pad token.

    transformers refuses to pad, and both common cures have a catch. A new token needs an embedding row. With EOS as the
    pad, collators that mask by id hide EOS from the loss. `padwise.Collator` needs no pad token.

    `fix` takes the special token that the model's config names, or else an unused special token. If there is neither,
    it makes EOS the pad in the tokenizer only. With `--unsafe` it adds a new token and its row instead.
    """
    subject.require_readable(TOKENIZER_CONFIG)
    checkpoint = subject.checkpoint
    if checkpoint.tokenizer is None and TOKENIZER_CONFIG not in checkpoint.tokenizer_files.documents:
        raise Skip(checkpoint.tokenizer_problem)
    if "pad" not in checkpoint.role_texts and not checkpoint.gguf:  # llama.cpp never pads
        yield Problem(
            "There is no pad token, so transformers' tokenizer refuses to pad a batch.",
            "Use padwise.Collator, which needs none; or set the pad to an unused special token, or else to EOS.",
            [subject.role_location("pad")],
            fixes=list(_first_pads(subject)),
        )


def _first_pads(subject: Subject) -> Iterator[Fix]:
    checkpoint, spec = subject.checkpoint, subject.spec
    configured = [i for setting in configured_ids(checkpoint) if setting.role == "pad" for i in ids_in(setting)]
    for text in map(checkpoint.text_of, [*configured, *filter(None, [spec.architecture.config_pad_id])]):
        if text in checkpoint.added_tokens:
            yield safe(SetRole("pad", text))
    if unused := _unused_special(subject):
        yield safe(SetRole("pad", unused))
    yield from _new_pad(subject)
    if spec.eos:
        yield safe(SetRole("pad", spec.eos.token))


@rule("pad-is-eos", Stage.FILES, "note")
def pad_is_eos(subject: Subject) -> Iterator[Problem]:
    """The pad token is also EOS.

    This is common and legitimate. But a collator that masks labels by id, such as `DataCollatorForLanguageModeling`,
    hides every real EOS along with the pads, and the model never learns to stop. TRL's collator and padwise's are safe.
    `fix --unsafe` makes an unused special token the pad, or adds a token if none is unused.
    """
    spec = subject.spec
    if spec.pad and spec.eos and spec.pad.id == spec.eos.id and not subject.checkpoint.gguf:
        fixes = _new_pad(subject)
        if unused := _unused_special(subject):
            token_id = subject.checkpoint.added_tokens[unused].id
            fixes.insert(0, unsafe(SetRole("pad", unused), SetRoleId("pad", token_id)))
        yield Problem(
            f"{spec.pad.token} is both pad and EOS. A collator that masks labels by id, such as "
            "DataCollatorForLanguageModeling, hides every EOS, and the model unlearns stopping.",
            "Mask by length, as padwise.Collator and TRL do.",
            [subject.role_location("pad")],
            fixes=fixes,
        )


def _unused_special(subject: Subject) -> str | None:
    """Find a special token that no role, config, frame or template names. Prefer one called pad or reserved."""
    checkpoint, spec = subject.checkpoint, subject.spec
    if checkpoint.backend is None:
        return None
    taken = {
        *spec.effective_stop_ids,
        *subject.frame.ids,
        *(i for each in configured_ids(checkpoint) for i in ids_in(each)),
    }
    named = {*checkpoint.require_tokenizer().special_tokens_map.values(), *(marker.token for marker in spec.markers)}
    unused = [
        text
        for text, token in sorted(checkpoint.added_tokens.items(), key=lambda item: -item[1].id)
        if token.special and token.id < (spec.embedding_rows or token.id + 1) and token.id not in taken
        if text not in named and not re.search("(?i)im_(start|end)|image|video|vision|audio|end_?of|eo[tms]", text)
    ]
    return max(unused, key=lambda t: ("pad" in t.lower(), bool(re.search("reserved|unused", t))), default=None)


def _new_pad(subject: Subject) -> list[Fix]:
    free = [text for text in ("<|pad|>", "<|padding|>", "<|pad_token|>") if subject.checkpoint.id_of(text) is None]
    return [unsafe(AddToken(free[0], "pad"))] if free else []
