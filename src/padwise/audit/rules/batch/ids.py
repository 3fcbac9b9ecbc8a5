"""Rules on the ids in a batch."""

from collections.abc import Iterator

import numpy as np

from padwise.audit.measure.batch.parsed_batch import among, shifted
from padwise.audit.measure.batch.places import Places
from padwise.audit.measure.reference.difference import Cause
from padwise.audit.rules.batch.differences import ECHOES_OF_A_MISREAD_ROW, flags_of
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Needs, Skip, Subject
from padwise.batch_keys import IGNORE_INDEX
from padwise.checkpoint.settings import placeholder_ids
from padwise.records.unpacking import Flags

_MANY_UNKNOWN = 0.2


def _doubled(subject: Subject, wanted: frozenset[int]) -> Flags:
    """Flag each wanted token that the same token follows in its sequence."""
    batch = subject.batch
    is_wanted = among(batch.ids, wanted) & ~batch.pads
    is_followed = (batch.ids[:, :-1] == batch.ids[:, 1:]) & is_wanted[:, 1:] & ~batch.firsts[:, 1:]
    is_wanted[:, :-1] &= is_followed
    is_wanted[:, -1] = False
    return is_wanted


@rule("double-bos", Stage.BATCH, "error", explains=ECHOES_OF_A_MISREAD_ROW)
def double_bos(subject: Subject) -> Iterator[Problem]:
    """A sequence starts with two BOS or [CLS] tokens.

    Usually the template wrote one BOS, and the tokenizer added another.
    """
    found = _doubled(subject, subject.batch.roles.openers) & subject.batch.firsts
    found[~found.any(1)] = flags_of(subject, Cause.DOUBLED_START)[~found.any(1)]
    if found.any():
        yield Problem(
            "BOS is doubled at the start of a sequence, which the model never saw.",
            "Encode with SafeTokenizer, or tokenize rendered text with add_special_tokens=False.",
            Places(found, "input_ids"),
        )


@rule("double-eos", Stage.BATCH, "error", explains=ECHOES_OF_A_MISREAD_ROW)
def double_eos(subject: Subject) -> Iterator[Problem]:
    """A sequence ends with two EOS or [SEP] tokens.

    Usually one EOS was appended to the text, and the tokenizer added another.
    """
    batch = subject.batch
    found = {"input_ids": _doubled(subject, batch.roles.closers) & np.roll(batch.lasts, -1, 1)}
    if batch.task == "seq2seq" and batch.labels is not None:
        is_eos = among(batch.labels, batch.roles.closers - batch.roles.pads)
        found["labels"] = is_eos & shifted(is_eos)
    for key, flags in found.items():
        flags[~flags.any(1)] = flags_of(subject, Cause.DOUBLED_END, key)[~flags.any(1)]
        if flags.any():
            yield Problem(
                "EOS is doubled at the end of a sequence, which the model never saw.",
                "Remove the EOS that was appended, or encode with SafeTokenizer. If they are pads, add a mask.",
                Places(flags, key),
            )


@rule("id-out-of-range", Stage.BATCH, "error", explains=ECHOES_OF_A_MISREAD_ROW)
def id_out_of_range(subject: Subject) -> Iterator[Problem]:
    """An id or a label is negative or past the embedding rows.

    The run will crash, on a GPU with a device-side assert that names no cause. Labels may be -100, and image and audio
    placeholders may lie past the rows.
    """
    batch, rows = subject.batch, subject.spec.embedding_rows
    if rows is None:
        raise Skip("the number of embedding rows is unknown")
    media = frozenset(placeholder_ids(subject.checkpoint))
    for key, ids, allowed in (("input_ids", batch.ids, media), ("labels", batch.labels, frozenset({IGNORE_INDEX}))):
        if ids is not None and (found := ((ids < 0) | (ids >= rows)) & ~among(ids, allowed)).any():
            yield Problem(
                f"{key} holds {ids[found][0]}, and the model has rows for 0 to {rows - 1}.",
                "Encode with this model's tokenizer, or give the tokens that you added their rows.",
                Places(found, key),
            )


@rule("unk-in-data", Stage.BATCH, "warning", needs=Needs.COLLATED_BATCH)
def unk_in_data(subject: Subject) -> Iterator[Problem]:
    """More than a fifth of a row's tokens are UNK.

    The vocabulary lacks its script, or words were looked up with `convert_tokens_to_ids` and not tokenized.
    """
    batch = subject.batch
    texts = {"input_ids": (batch.ids, ~batch.pads)}
    if batch.task == "seq2seq" and batch.labels is not None:
        texts["labels"] = batch.labels, batch.labels != IGNORE_INDEX
    for key, (ids, is_real) in texts.items():
        is_unknown = among(ids, batch.roles.unknown - batch.roles.special - batch.roles.pads) & is_real
        is_many = is_unknown.sum(1, keepdims=True) > np.maximum(_MANY_UNKNOWN * is_real.sum(1, keepdims=True), 1)
        if is_many.any():
            yield Problem(
                f"Much of {'an answer' if key == 'labels' else 'a text'} has become UNK.",
                "Run `padwise check MODEL DATA` on the text, which shows what is lost.",
                Places(is_unknown & is_many, key),
            )
