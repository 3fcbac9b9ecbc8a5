"""Rules on what a batch trains."""

from collections.abc import Iterator

from padwise.audit.batch.parsed_batch import among, places, shifted
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Subject
from padwise.records.record import IGNORE_INDEX
from padwise.wording import count


@rule("eos-not-trained", Stage.BATCH, "error")
def eos_not_trained(subject: Subject) -> Iterator[Problem]:
    """A trained span ends in a real EOS or turn end whose label is -100.

    A collator that masks labels by id does this wherever the pad is EOS. The loss looks normal, and the model unlearns
    stopping. A row that was cut has no EOS, and passes.
    """
    batch = subject.batch
    if (labels := subject.labels("causal", "seq2seq")) is None:
        return
    trained = labels != IGNORE_INDEX
    if subject.task == "seq2seq":  # only the longest answers can have been cut, so each of the others ended
        is_short = trained.sum(1, keepdims=True) < trained.sum(1).max()
        has_end = among(labels, batch.roles.ends).any(1, keepdims=True)
        hidden = shifted(trained) & ~trained & is_short & ~has_end
    else:
        is_end = among(batch.ids, batch.roles.ends) & ~batch.pads
        has_ended = shifted(is_end & trained) | shifted(is_end & trained, 2)  # as when EOS follows a turn end
        hidden = is_end & ~trained & ~batch.firsts & shifted(trained & ~batch.pads) & ~has_ended
    if hidden.any():
        yield Problem(
            f"The label is -100 at {count(int(hidden.sum()), 'real EOS token')}, so the model will not learn to stop.",
            "Mask labels by length and not by id, as padwise.Collator does.",
            places(hidden, "labels"),
        )


@rule("pad-trained", Stage.BATCH, "error")
def pad_trained(subject: Subject) -> Iterator[Problem]:
    """A pad has a label other than -100.

    The model learns to write pads, and they are so easy to predict that the loss falls with their number.
    """
    batch = subject.batch
    if (labels := subject.labels("causal", "mlm", "seq2seq")) is None:
        return
    if subject.task == "seq2seq":
        is_pad = among(labels, batch.roles.pads)
        found = is_pad & shifted(is_pad) if batch.roles.pads & batch.roles.ends else is_pad
    else:
        found = batch.pads & (labels != IGNORE_INDEX)
    if found.any():
        yield Problem(
            f"The batch trains {count(int(found.sum()), 'pad')}: the model learns them, and the loss is too low.",
            "Set the labels of pads to -100, as padwise.Collator does.",
            places(found, "labels"),
        )


@rule("first-label-trained", Stage.BATCH, "error")
def first_label_trained(subject: Subject) -> Iterator[Problem]:
    """A sequence's first token is trained, after left padding or across a packed boundary.

    Each token is predicted from the position before it, which here is a pad or the end of another sequence.
    """
    if (labels := subject.labels("causal")) is None:
        return
    found = subject.batch.firsts & (labels != IGNORE_INDEX)
    found[:, 0] = False
    if found.any():
        yield Problem(
            f"The first token of {count(int(found.sum()), 'sequence')} is trained from a pad or from another sequence.",
            "Set each sequence's first label to -100, as padwise.Collator does.",
            places(found, "labels"),
        )


@rule("no-supervised-tokens", Stage.BATCH, "error")
def no_supervised_tokens(subject: Subject) -> Iterator[Problem]:
    """A row has no label but -100; in masked language modelling, the whole batch has none.

    Usually the row was cut before its answer, or the answer was not found. A batch of such rows has a loss of NaN.
    """
    if (labels := subject.labels("causal", "mlm", "seq2seq")) is None:
        return
    trained = labels[:, subject.task == "causal" :] != IGNORE_INDEX  # nothing predicts a first token
    empty = ~trained.any(1, keepdims=True)
    if empty.all() or (empty.any() and subject.task != "mlm"):
        yield Problem(
            f"There is nothing to learn from in {count(int(empty.sum()), 'row')} of {len(empty)}."
            + (" The loss will be NaN." if empty.all() else ""),
            "Raise the maximum length, or remove rows that have no answer. `padwise check MODEL DATA` finds them.",
            places(empty, "labels"),
        )
