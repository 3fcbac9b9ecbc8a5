"""Rules that keep a report from passing on batches that could not be judged."""

from collections.abc import Iterator

import numpy as np

from padwise.audit.measure.batch.places import Places
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Subject
from padwise.checkpoint.heads import Head

_OR_IGNORE = "Ignore this rule to pass on what was checked."


@rule("unchecked-batch", Stage.BATCH, "error")
def unchecked_batch(subject: Subject) -> Iterator[Problem]:
    """A batch's sequences could not be compared with correct sequences, or its mask could not be read.

    The cause is one of these:
    - padwise cannot inspect this kind of tokenizer.
    - The chat template fails, or its turns cannot be found in the ids.
    - The rows hold only pads.
    - A pairwise attention mask is not an array, or its sequences branch from a shared start.
      `check_batch(..., run=True)` checks such a mask by its effect.
    """
    batch, examined = subject.batch, subject.examined
    rows = np.broadcast_to(np.arange(batch.ids.shape[1]) == 0, batch.ids.shape)
    if isinstance(examined.differences, str):
        yield Problem(
            f"No sequence was compared with a right one: {examined.differences}.",
            f"Mend that, or name another tokenizer with --tokenizer (tokenizer= in Python). {_OR_IGNORE}",
            Places(rows, "input_ids"),
            unchecked="the sequences' special tokens",
        )
    if batch.has_unread_mask and not examined.alone:
        yield Problem(
            "The mask for each pair of tokens is of a kind that cannot be read, so a leak would go unseen.",
            f"Give one such batch to padwise.check_batch with run=True. {_OR_IGNORE}",
            Places(rows, "attention_mask"),
            unchecked="the attention mask",
        )


@rule("unchecked-labels", Stage.TRAINING, "error")
def unchecked_labels(subject: Subject) -> Iterator[Problem]:
    """padwise could not see which tokens a language model is trained on.

    The labels reach neither the model nor its trainer under a known name, and the loss is not a cross-entropy whose
    gradient would show them. A dry run sees the most, since it follows the gradient of whatever loss the script has.
    """
    if subject.spec.architecture.head not in (Head.LANGUAGE_MODEL, Head.MASKED_LANGUAGE_MODEL):
        return
    if any(
        batch.task in ("causal", "mlm", "seq2seq")
        and batch.predicts_tokens
        and batch.labels is None
        and not batch.is_sampled
        for batch in subject.training.batches
    ):
        yield Problem(
            "The batches have no labels, and the loss did not show which tokens it trains.",
            f"Have the collator return them as `labels`. {_OR_IGNORE}",
            unchecked="the labels",
        )
