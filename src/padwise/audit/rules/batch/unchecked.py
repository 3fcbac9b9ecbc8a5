"""Rules that keep a report from passing on batches that could not be judged."""

from collections.abc import Iterable, Iterator

import numpy as np

from padwise.audit.measure.batch.places import Places
from padwise.audit.measure.batch.rollout import Rollout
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
    - The model is of a class of its own, and could not be run again to see what its results depend on.
    - Such a model looks up a second array of tokens, or decodes with a cache of its own.
    - The script takes the hidden states of a padded batch out of torch, where its pooling cannot be followed.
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
    if not examined.execution.has_known_class and (reruns := batch.observed.reruns) and reruns.problem:
        yield Problem(
            f"padwise could not measure what the model's results depend on, since {reruns.problem}.",
            _OR_IGNORE,
            Places(rows, "input_ids"),
            unchecked="leaks in the model",
        )
    if batch.observed.has_other_ids:
        yield Problem(
            "The model looks up a second array of tokens, as an encoder-decoder does. Only one was checked.",
            f"Compare a padded row's result with the one that it gets alone. {_OR_IGNORE}",
            Places(rows, "input_ids"),
            unchecked="the model's other ids",
        )
    if batch.observed.has_own_cache:
        yield Problem(
            "The model decodes with a cache of its own. Only the first step was checked.",
            f"Compare a step's logits with those of the whole sequence, run without the cache. {_OR_IGNORE}",
            Places(rows, "input_ids"),
            unchecked="the later steps of decoding",
        )
    if batch.observed.leaves_torch and batch.pads.any():
        yield Problem(
            "The script takes the hidden states of pads out of torch, so it was not seen whether it pools them.",
            f"Pool in torch, or cut each row to its length first. {_OR_IGNORE}",
            Places(batch.pads, "input_ids"),
            unchecked="the pooling",
        )


@rule("unchecked-samples", Stage.BATCH, "note", "warning", "error")
def unchecked_samples(subject: Subject) -> Iterator[Problem]:
    """padwise could not compare a rollout with the ids that the model sampled, or could not see its loss mask.

    A dry run sees the samples of `generate` and `padwise.Generator`. It does not see those of vLLM, SGLang, a server or
    a script's own loop, and a file holds only what was kept. The prompts and the text between the samples are still
    checked, but samples that were tokenized again would go unnoticed.

    It is an error if a trainer's samples were seen, and it trains a row in which none of them can be found. In a
    loop of your own, that is a warning if the loss makes some tokens less likely, as advantages do.
    """
    batch = subject.batch
    if batch.has_unmatched_samples:
        yield Problem(
            "The model was seen to draw samples, and this batch trains none of them. If its loss follows their "
            "rewards, those go to tokens that the model never chose.",
            f"Train on the ids that the sampler returned. {_OR_IGNORE}",
            Places(batch.starts, "input_ids"),
            "warning" if batch.observed.lowers_tokens else "note",
            unchecked="the sampled ids",
        )
    if batch.whole is None or not (batch.observed.is_recorded or batch.is_from_file):
        return

    def places(rollouts: Iterable[Rollout]) -> Places:
        flags = np.zeros((batch.whole or batch).ids.shape, bool)
        for each in rollouts:
            flags[each.row, each.columns[min(each.prompt_length or 0, len(each.columns) - 1)]] = True
        return Places(flags, "input_ids")

    unseen = places(
        each for each in batch.rollouts if not each.is_seen and (each.trained is None or each.trained.any())
    )
    if batch.observed.is_sampled and batch.has_seen_sampler:
        message = "A row trains tokens that are like none of the samples that the model was seen to draw."
        remedy = f"See that the ids which the sampler returns reach the batch. {_OR_IGNORE}"
        yield Problem(message, remedy, unseen, "error", unchecked="the sampled ids")
    else:
        yield Problem(
            "padwise did not see these samples being drawn, so it cannot tell whether their ids are the sampler's.",
            "Sample with generate() or padwise.Generator in one `padwise dry-run`, which compares the ids.",
            unseen,
            unchecked="the sampled ids",
        )
    yield Problem(
        "The loss did not show which of a rollout's tokens it trains.",
        "Give the batch and its loss mask to padwise.check_batch.",
        places(each for each in batch.rollouts if each.is_seen and each.trained is None),
        unchecked="the samples' loss mask",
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
        and batch.is_trained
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


@rule("unchecked-training", Stage.TRAINING, "error", "note")
def unchecked_training(subject: Subject) -> Iterator[Problem]:
    """A dry run saw only the calls beside a script's training, such as an evaluation's.

    Either the time limit came first, or the optimizer took steps on batches that padwise did not see, or the run was
    ended before its data set could be sampled. It is a note if the unseen steps train another model, such as a head on
    stored features.
    """
    if (unseen := subject.training.unseen_training) == "after the time limit":
        message = "The time limit came before any backward pass, and the script seems to train later."
        yield Problem(message, f"Raise --timeout. {_OR_IGNORE}", unchecked="the training")
    elif unseen:
        yield Problem(
            f"The script trains {unseen} on batches in which padwise found no ids.",
            f"Give one of them to padwise.check_batch. {_OR_IGNORE}",
            severity="error" if unseen == "this model" else "note",
            unchecked="the training",
        )
    elif subject.training.has_lost_sources and subject.training.trained:
        yield Problem(
            "The run was ended within its first batches, so its data set and its frozen rows were not checked.",
            f"Raise --timeout, or lower --batches. {_OR_IGNORE}",
            unchecked="the data set and the frozen rows",
        )
