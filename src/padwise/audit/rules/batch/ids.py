"""Rules on the ids in a batch."""

from collections.abc import Iterator

import numpy as np

from padwise.audit.batch.parsed_batch import among, places, shifted
from padwise.audit.rules.model.ids import placeholder_ids
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Skip, Subject
from padwise.records.record import IGNORE_INDEX
from padwise.records.unpacking import Flags
from padwise.wording import count


def _doubled(subject: Subject, wanted: frozenset[int]) -> Flags:
    """The first of two like tokens in one sequence."""
    batch = subject.batch
    is_wanted = among(batch.ids, wanted) & ~batch.pads
    is_followed = (batch.ids[:, :-1] == batch.ids[:, 1:]) & is_wanted[:, 1:] & ~batch.firsts[:, 1:]
    is_wanted[:, :-1] &= is_followed
    is_wanted[:, -1] = False
    return is_wanted


@rule("double-bos", Stage.BATCH, "error")
def double_bos(subject: Subject) -> Iterator[Problem]:
    """A sequence starts with two BOS or [CLS] tokens.

    Usually the template wrote one, and the tokenizer added another.
    """
    if (found := _doubled(subject, subject.batch.roles.openers) & subject.batch.firsts).any():
        yield Problem(
            f"BOS is doubled at the start of {count(int(found.sum()), 'sequence')}, which the model never saw.",
            "Encode with SafeTokenizer, or tokenize rendered text with add_special_tokens=False.",
            places(found, "input_ids"),
        )


@rule("double-eos", Stage.BATCH, "error")
def double_eos(subject: Subject) -> Iterator[Problem]:
    """A sequence ends with two EOS or [SEP] tokens.

    Usually one was appended to the text, and the tokenizer added another.
    """
    batch = subject.batch
    found = {"input_ids": _doubled(subject, batch.roles.closers) & np.roll(batch.lasts, -1, 1)}
    if batch.task == "seq2seq" and batch.labels is not None:
        is_eos = among(batch.labels, batch.roles.closers - batch.roles.pads)
        found["labels"] = is_eos & shifted(is_eos)
    for key, flags in found.items():
        if flags.any():
            yield Problem(
                f"EOS is doubled at the end of {count(int(flags.sum()), 'sequence')}, which the model never saw.",
                "Encode with SafeTokenizer, or do not append EOS to the text.",
                places(flags, key),
            )


@rule("id-out-of-range", Stage.BATCH, "error")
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
                places(found, key),
            )
