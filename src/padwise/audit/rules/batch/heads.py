"""Rules on what the model's head reads in a batch."""

from collections.abc import Iterator

import numpy as np

from padwise.audit.measure.batch.dependence import Leak
from padwise.audit.measure.batch.parsed_batch import among
from padwise.audit.measure.batch.places import Places
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Skip, Subject
from padwise.batch_keys import ANSWER_SPAN
from padwise.checkpoint.heads import Head
from padwise.records.unpacking import Flags

_ENDING = 4  # tokens that may follow the one that is read, such as a short answer and a turn end


@rule("pad-pooled", Stage.BATCH, "error", "warning")
def pad_pooled(subject: Subject) -> Iterator[Problem]:
    """A head, or the script's own pooling, reads a pad.

    A decoder's head reads the last token that is not `config.pad_token_id`, whatever the mask says. An encoder's head
    reads the first column. An answer's `start_positions` and `end_positions` count columns, left pads included.

    For any other head, a dry run follows which tokens' results the script uses, and runs the model again with its pads
    changed. That finds a mean over all columns, and `[:, -1]` on rows that are padded on the right. It is a
    warning if the script reads a decoder's result from a real token well before the row's end.
    """
    found = list(_read_by_head(subject))
    yield from found or _seen_to_be_read(subject)


def _seen_to_be_read(subject: Subject) -> Iterator[Problem]:
    batch, dependence = subject.batch, subject.examined.dependence
    reads = batch.observed.reads
    if reads is not None and batch.labels is None and not batch.is_sampled and (found := reads & batch.pads).any():
        if reads.sum(1).max() == 1:
            message = "The script takes a row's result from one column, which holds a pad."
            remedy = "Take the row's own first or last token, by its attention_mask, or pad on the other side."
        else:
            message = "The script pools or scores the results of pads too, so a row's result depends on its padding."
            remedy = "Leave the pads out: of a mean by the attention_mask, and of a loss by the label -100."
        yield Problem(message, remedy, Places(found, "input_ids"))
    elif batch.observed.is_divided_by_width:
        message = "The script's mean divides by the padded length, so a row's result shrinks with its padding."
        yield Problem(message, "Divide the masked sum by attention_mask.sum(1).", Places(batch.pads, "input_ids"))
    elif batch.observed.counts_pads_as_zero:
        message = "The script's maximum takes a pad's zeros, so a padded row's result is never negative."
        yield Problem(message, "Fill the pads with -inf before the maximum.", Places(batch.pads, "input_ids"))
    elif (early := _read_early(subject)).any():
        is_by_id = (np.roll(among(batch.ids, batch.roles.pads), -1, 1) | ~early).all()
        yield Problem(
            "The script takes a row's result from a token well before its end, which has not seen the rest."
            + (" The next token has the pad's id, though it is a real one." if is_by_id else ""),
            "Take each row's last token by its attention_mask.",
            Places(early, "input_ids"),
            None if is_by_id else "warning",
        )
    elif Leak.PADS in dependence.of_rows and Leak.PADS not in dependence.of_tokens:
        yield Problem(
            "The model's result for a row changes with the embeddings of its pads, so it depends on its padding.",
            "Mask the pads in the model's attention, and leave them out of its pooling.",
            Places(dependence.of_rows[Leak.PADS], "input_ids"),
        )


def _read_early(subject: Subject) -> Flags:
    """Flag the one token that the script reads of each of a decoder's rows, where that is not near the row's end."""
    batch, reads = subject.batch, subject.batch.observed.reads
    is_decoder = subject.spec.architecture.kind == "decoder" and subject.examined.execution.has_known_class
    if reads is None or not is_decoder or batch.labels is not None or batch.is_sampled or reads.sum(1).max() != 1:
        return np.zeros_like(batch.pads)
    left: Flags = (~batch.pads)[:, ::-1].cumsum(1)[:, ::-1] > _ENDING + 1
    return reads & left


def _read_by_head(subject: Subject) -> Iterator[Problem]:
    batch, architecture = subject.batch, subject.spec.architecture
    rows, width = np.arange(len(batch.ids)), batch.ids.shape[1]
    for key in ANSWER_SPAN:
        if (columns := batch.others.get(key)) is None or columns.size != len(rows):
            continue
        if (found := batch.pads & (np.arange(width) == columns.reshape(-1, 1))).any():
            remedy = "Pad on the right, and work out the spans after the rows are cut."
            yield Problem(f"{key} points at a pad.", remedy, Places(found, key))
        elif (columns >= width).all():
            message = f"{key} points past the end of each row, where the model ignores it, so the loss will be NaN."
            yield Problem(message, "Count tokens and not characters.", Places(batch.lasts, key))
    if architecture.head is not Head.SEQUENCE_CLASSIFIER:
        return
    pad_id = architecture.config_pad_id
    if architecture.pools_by_pad:
        pooled = (np.arange(width) * (batch.ids != pad_id)).argmax(1)
        cause = "is not set" if pad_id is None else f"is {pad_id}, and the rows are padded with another id"
        cause, remedy = f"config.pad_token_id {cause}", "Set model.config.pad_token_id to the id that pads the batch."
    elif architecture.pools_first_token:
        pooled, cause, remedy = rows * 0, "it reads the first column", "Pad on the right."
    elif architecture.pools_last_column:
        pooled, cause, remedy = rows * 0 + width - 1, "it reads the last column", "Pad on the left."
    else:
        return
    pads = batch.pads if batch.absent is None else batch.pads & ~batch.absent
    if (found := pads & (np.arange(width) == pooled[:, None])).any():
        yield Problem(f"The head scores a row by one of its pads: {cause}.", remedy, Places(found, "input_ids"))


@rule("differs-from-alone", Stage.BATCH, "error")
def differs_from_alone(subject: Subject) -> Iterator[Problem]:
    """The model's head gets different input for a sequence in the batch than for the sequence alone.

    `check_batch(..., run=True)` runs each sequence alone. That needs to know nothing of the model, so it finds leaks,
    wrong positions and pooled pads that no other rule foresees. Where a model is at hand, padwise also changes half of
    the rows, and sees whether the results of the others move. A dry run gives a model of the script's own class one row
    without its pads.
    """
    if (moved := subject.examined.dependence.places(Leak.OTHER_ROWS)) is not None:
        yield Problem(
            "A row's result changes when only other rows of its batch are changed.",
            "Look for a layer that takes the batch's axis for the sequence's, as torch's do without batch_first=True, "
            "and for a reshape that mixes the two.",
            Places(moved, "input_ids"),
        )
    batch, dependence = subject.batch, subject.examined.dependence
    row, removed = (batch.observed.reruns and batch.observed.reruns.changed_alone) or (0, [])
    if list(removed) == batch.pads[row].tolist() and not dependence.of_rows and not dependence.of_tokens:
        yield Problem(
            "A row gets another result without its pads, though their values do not reach it. So it depends on how "
            "many there are.",
            "Look for positions that count left pads, a mean that divides by the padded length, and a maximum or a "
            "softmax in which a pad counts as zero.",
            Places(batch.pads & (np.arange(len(batch.ids)) == row)[:, None], "input_ids"),
        )
    if (alone := subject.examined.alone) and alone.differs.any():
        yield Problem(
            f"A sequence gets another result in the batch than alone, by more than {alone.dtype} explains "
            f"({alone.tolerance:.2%}).",
            "Mend the other findings first. Otherwise batch with padwise.Collator"
            + (", after padwise.unpad(model)." if subject.spec.architecture.may_pack else ", and do not pack."),
            Places(alone.differs, "input_ids"),
        )
    if (reruns := subject.batch.observed.reruns) and reruns.problem:
        raise Skip(reruns.problem)
