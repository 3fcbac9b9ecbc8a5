"""Rules on what a batch trains."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from padwise.audit.measure.batch.parsed_batch import ParsedBatch, among, shifted
from padwise.audit.measure.batch.places import Places
from padwise.audit.rules.batch.differences import ECHOES_OF_A_MISREAD_ROW
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Needs, Skip, Subject
from padwise.batch_keys import IGNORE_INDEX
from padwise.wording import count


def _token_labels(subject: Subject) -> NDArray[np.int64] | None:
    """Return the tokens' labels. Most classifiers have none, so a classifier without them skips no rule."""
    return subject.batch.labels if subject.task == "classify" else subject.labels("causal", "mlm", "seq2seq")


@rule("pad-trained", Stage.BATCH, "error")
def pad_trained(subject: Subject) -> Iterator[Problem]:
    """A pad has a label other than -100.

    The model learns to write pads, and they are so easy to predict that more pads give a lower loss.
    """
    batch = subject.batch
    if (labels := _token_labels(subject)) is None:
        return
    if subject.task == "seq2seq":
        is_pad = among(labels, batch.roles.pads)
        found = is_pad & shifted(is_pad) if batch.roles.pads & batch.roles.ends else is_pad
    else:
        found = batch.pads & (labels != IGNORE_INDEX)
    if found.any():
        yield Problem(
            "Pads are trained: the model learns them, and the loss is too low."
            if batch.is_trained
            else "Pads are scored, so a row's loss or log-probability depends on its padding.",
            "Set the labels of pads to -100, as padwise.Collator does.",
            Places(found, "labels"),
        )


@rule("first-label-trained", Stage.BATCH, "error", needs=Needs.COLLATED_BATCH)
def first_label_trained(subject: Subject) -> Iterator[Problem]:
    """A sequence's first token is trained, after left padding or across a packed boundary.

    Each token is predicted from the position before it, which here is a pad or the end of another sequence.
    """
    if (labels := subject.labels("causal")) is None:
        return
    found = subject.batch.firsts & (labels != IGNORE_INDEX)
    found[:, 0], verb = False, "trained" if subject.batch.is_trained else "scored"
    if found.any():
        yield Problem(
            f"A sequence's first token is {verb} from a pad or from another sequence.",
            "Set each sequence's first label to -100, as padwise.Collator does.",
            Places(found, "labels"),
        )


@rule("no-supervised-tokens", Stage.BATCH, "error", needs=Needs.TRAINED_BATCH)
def no_supervised_tokens(subject: Subject) -> Iterator[Problem]:
    """All of a row's labels are -100.

    Usually the row was cut before its answer, or the answer was not found. A batch of such rows has a loss of NaN. In
    masked language modelling and token classification, the rule applies only if the whole batch has no label.
    """
    if (labels := _token_labels(subject)) is None:
        return
    trained = labels[:, subject.task == "causal" :] != IGNORE_INDEX  # nothing predicts a first token
    if (last_targets := subject.batch.last_targets) is not None:
        trained = np.hstack([trained, last_targets != IGNORE_INDEX])
    empty = ~trained.any(1, keepdims=True)
    if empty.all() or (empty.any() and subject.task in ("causal", "seq2seq")):
        yield Problem(
            "A row has nothing to learn from."
            + (" No row of its batch has, so the loss will be NaN." if empty.all() else ""),
            "Raise the maximum length, or remove rows that have no answer: `padwise check MODEL DATA` finds them. If a "
            "collator looks for a response marker, see that it has the ids that the marker has inside a chat.",
            Places(empty, "labels"),
        )


@rule("labels-misaligned", Stage.BATCH, "error", "warning", explains=ECHOES_OF_A_MISREAD_ROW)
def labels_misaligned(subject: Subject) -> Iterator[Problem]:
    """Labels are not aligned with their tokens.

    The right alignment depends on the model:
    - Most causal models shift the labels themselves. Labels that were already shifted teach the token after next.
    - A few causal heads, such as BART's and Whisper's, do not shift. Labels that equal the ids teach them to copy.
    - An encoder-decoder's `decoder_input_ids` are its labels, one column to the right, after the start token.
    - A token classifier's labels must leave a place for [CLS].
    """
    batch = subject.batch
    if subject.task == "classify" and batch.labels is not None:
        yield from _token_classes(batch, batch.labels)
    if batch.whole and batch.whole.labels is not None:
        yield from _shifted_labels(batch.whole, batch.whole.labels)
    if (labels := subject.labels("causal", "seq2seq")) is None:
        return
    if subject.task == "seq2seq":
        yield from _decoder_inputs(subject, labels)
        return
    yield from _shifted_labels(batch, labels)
    is_token = (labels >= 0) & (labels < (subject.spec.embedding_rows or np.inf))
    if (found := is_token & (labels != batch.ids) & ~batch.pads & ~batch.firsts).any():
        yield Problem(
            "A label is another token than the id above it, so the model is taught one text while it reads another.",
            "Copy the labels from the final ids, and pad both on the same side. padwise.Collator does.",
            Places(found, "labels"),
            "warning",
        )
    if batch.model_shifts_labels is None:
        raise Skip("it is unknown whether the model shifts its labels")


def _shifted_labels(batch: ParsedBatch, labels: NDArray[np.int64]) -> Iterator[Problem]:
    trained = labels != IGNORE_INDEX
    unshifted = "Pass labels that equal the ids, with -100 where nothing is trained."
    remedy = {
        True: f"{unshifted} This model shifts them itself.",
        False: "Shift the labels one column to the left. This model's head does not.",
        None: f"{unshifted} If the model does not shift them, give check_batch Conventions(shifts_labels=False).",
    }[batch.model_shifts_labels]
    for shift in sorted(set(batch.label_shifts.tolist()) - {0}):
        lesson = "a token further ahead than the next" if shift > 0 else "to repeat a token that it has just read"
        yield Problem(
            f"The labels stand {count(abs(shift), 'column')} too far {'left' if shift > 0 else 'right'}, so the model "
            f"{'learns' if batch.is_trained else 'is scored on how well it learned'} {lesson}.",
            remedy,
            Places(trained & (batch.label_shifts == shift)[:, None], "labels"),
        )


def _token_classes(batch: ParsedBatch, labels: NDArray[np.int64]) -> Iterator[Problem]:
    """Find classes that are shifted onto [CLS]. [CLS] and [SEP] may both have a class that every row shares."""
    opening = batch.firsts & among(batch.ids, batch.roles.openers) & (labels != IGNORE_INDEX)
    closing = labels[batch.lasts & among(batch.ids, batch.roles.closers)]
    if opening.any() and (len(set(labels[opening].tolist())) > 1 or (closing.size and (closing == IGNORE_INDEX).all())):
        yield Problem(
            "The first word's class stands under the token that opens the text, so each class is too far left.",
            "Line the classes up with the tokenizer's word_ids(), with -100 for special tokens.",
            Places(opening, "labels"),
        )


def _decoder_inputs(subject: Subject, labels: NDArray[np.int64]) -> Iterator[Problem]:
    given = subject.batch.others.get("decoder_input_ids")
    if given is None or given.shape != labels.shape:
        return
    trained = labels != IGNORE_INDEX
    remedy = "Leave decoder_input_ids out. The model makes them from the labels."
    if (found := trained & shifted(trained) & (given != np.roll(labels, 1, 1))).any():
        message = "decoder_input_ids are not the labels moved one column to the right, as the decoder needs them."
        yield Problem(message, remedy, Places(found, "decoder_input_ids"))
    elif start := subject.spec.decoder_start:
        # Some models start the decoder from the answer's own last token, which names its language.
        lasts = labels[np.arange(len(labels)), labels.shape[1] - 1 - trained[:, ::-1].argmax(1)]
        is_wrapped = (given[:, 0] == lasts) & ~among(lasts, subject.batch.roles.ends)
        found[:, 0] = trained[:, 0] & (given[:, 0] != start.id) & ~is_wrapped
        if found.any():
            message = f"The decoder is not started from {start.token}, as generate() will start it."
            is_text = not among(given[found[:, 0], 0], subject.batch.roles.special).all()
            message += " It is given the answer's first token, which is then never trained." if is_text else ""
            yield Problem(message, remedy, Places(found, "decoder_input_ids"), None if is_text else "warning")


@rule("labels-overwritten", Stage.BATCH, "warning")
def answers_overwritten(subject: Subject) -> Iterator[Problem]:
    """Each of an encoder-decoder's answers is its input, so the model learns to copy.

    `DataCollatorForLanguageModeling` makes such labels, and discards the row's own.
    """
    batch = subject.batch
    if (labels := subject.labels("seq2seq")) is None or labels.shape != batch.ids.shape or len(labels) < 2:
        return
    if (labels == batch.ids)[~batch.pads].all():
        yield Problem(
            "Each answer is its own input, so the model learns to copy.",
            "Tokenize the answers as text_target, and batch with DataCollatorForSeq2Seq or padwise.Collator.",
            Places(~batch.pads, "labels"),
        )


@rule("wrong-mlm-target", Stage.BATCH, "warning", "error", needs=Needs.TRAINED_BATCH)
def wrong_mlm_target(subject: Subject) -> Iterator[Problem]:
    """In masked language modelling, a mask token has no label, a special token is a target, or nothing is masked.

    Labels must be copied before the ids are masked, and special tokens must not be chosen for masking.
    """
    batch, mask = subject.batch, subject.spec.mask
    if (labels := subject.labels("mlm")) is None or mask is None:
        return
    trained, is_masked = (labels != IGNORE_INDEX) & ~batch.pads, batch.ids == mask.id
    remedy = "Mask with padwise.Collator(model, task='mlm')."
    if (found := trained & (labels == mask.id)).any():
        message = f"The label is {mask.token} itself, so the model learns to copy it."
        yield Problem(message, "Copy the labels before the ids are masked.", Places(found, "labels"), "error")
    elif not is_masked.any() and 2 * trained.sum() > (~batch.pads).sum() and (labels == batch.ids)[trained].all():
        message = "No token is masked, and the labels are the ids, so the model learns to copy what it sees."
        yield Problem(message, remedy, Places(trained, "labels"), "error")
    elif (found := trained & among(labels, batch.roles.special)).any():
        message = "A special token is a target, which is so easy to predict that it lowers the loss."
        yield Problem(message, remedy, Places(found, "labels"))
    if (found := is_masked & (labels == IGNORE_INDEX)).any():
        message = f"A {mask.token} has the label -100, so its token is hidden and nothing is learned from it."
        yield Problem(message, remedy, Places(found, "labels"))
