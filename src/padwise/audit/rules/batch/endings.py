"""Rules on whether a batch teaches the model to stop."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from padwise.audit.finding import Severity
from padwise.audit.measure.batch.parsed_batch import ParsedBatch, among, shifted
from padwise.audit.measure.batch.places import Places
from padwise.audit.measure.reference.difference import Cause
from padwise.audit.rules.batch.differences import Wording, flags_of, problems
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Needs, Subject
from padwise.batch_keys import IGNORE_INDEX
from padwise.records.unpacking import Flags

_THROUGH_THE_STOP = "Let each sample's mask go on through its stop id. Make the mask from lengths, and not from ids."
_KEEP_THE_STOP = "Keep the ids that the sampler returned, up to and with the stop id, as rollout.add_reply(ids) does."
_OF_SAMPLES = {
    Cause.UNTRAINED_STOP: Wording(
        "error",
        "A sample is trained without the stop id that the model sampled, so no reward reaches its choice to stop.",
        _THROUGH_THE_STOP,
        "labels",
    ),
    Cause.LOST_STOP: Wording(
        "error",
        "The stop id that the model sampled is gone or masked as a pad, so no reward reaches its choice to stop.",
        _KEEP_THE_STOP,
    ),
    Cause.STOP_OUTSIDE_MASK: Wording(
        "warning",
        "In most samples, the loss ends just before the EOS or turn end, so no reward reaches the choice to stop.",
        _THROUGH_THE_STOP,
        "labels",
    ),
    Cause.NO_SAMPLE_ENDS: Wording(
        "warning",
        "No rollout ends with a stop id, though many are shorter than the longest. Unless stop strings ended them, "
        "their stop ids were dropped.",
        _KEEP_THE_STOP,
    ),
}


@rule("eos-not-trained", Stage.BATCH, "error", "warning", needs=Needs.TRAINED_BATCH)
def eos_not_trained(subject: Subject) -> Iterator[Problem]:
    """A trained reply or text has no EOS or turn end, or that token's label is -100.

    A collator that masks labels by id hides the ending whenever the pad is EOS, and most tokenizers add no EOS to begin
    with. The loss looks normal, and the model unlearns stopping. A row that was cut has no ending, and passes, unless
    every chat or answer was cut.

    A missing ending is only a warning if other rows have an ending. It is also a warning in a file with no labels,
    since a trainer may still add the ending.

    In a rollout, the rule applies to each sample that ended with a stop id. One that was cut at the limit passes.
    """
    batch = subject.batch
    if subject.task not in ("causal", "seq2seq"):
        return
    if batch.is_sampled:
        yield from problems(subject, _OF_SAMPLES)
        return
    if batch.labels is not None:
        hidden = _hidden_endings(batch, batch.labels)
        hidden |= flags_of(subject, Cause.UNTRAINED_ENDING, "labels" if batch.task == "seq2seq" else "input_ids")
        if hidden.any():
            yield Problem(
                "The label is -100 at a real EOS or turn end, so the model will not learn to stop.",
                "Mask labels by length and not by id, as padwise.Collator does."
                if batch.task == "seq2seq" or among(batch.ids[hidden], batch.roles.pads).any()
                else "Let the trained span go on through that token. It ends too early.",
                Places(hidden, "labels"),
            )
            if batch.task == "seq2seq":  # where the same answers lack their ending
                return
    severity: Severity = "warning" if subject.examined.has_endings or batch.labels is None else "error"
    yield from problems(
        subject,
        {
            Cause.NO_ENDING: Wording(
                severity,
                "An uncut reply or text is trained with no {0} after it, so the model will not learn to stop.",
                "End each with that token, as SafeTokenizer does. If the pad is EOS, mask labels by length and not "
                "by id, as padwise.Collator does.",
            ),
            Cause.TEMPLATE_HAS_NO_ENDING: Wording(
                "warning",
                "The chat template writes nothing after the last reply, and no EOS was added: the model will not "
                "learn to stop there.",
                "Encode with SafeTokenizer, which ends the reply with a token that the model stops on.",
            ),
            Cause.ALL_CUT: Wording(
                "warning",
                "Every chat or answer is cut off before its ending, so the model will not learn to stop.",
                "Raise the maximum length. `padwise check MODEL DATA` shows how long the rows are.",
            ),
            Cause.EMPTY_LAST_REPLY: Wording(
                "warning",
                "A trained chat ends with the opening of a reply, so the model learns to start a turn when it should "
                "stop.",
                "Render chats for training with add_generation_prompt=False.",
            ),
        },
    )
    subject.labels("causal", "seq2seq")  # without which the rest could not be checked


def _hidden_endings(batch: ParsedBatch, labels: NDArray[np.int64]) -> Flags:
    """Flag the endings whose label is -100. This reads only the ids, so it needs no tokenizer."""
    trained = labels != IGNORE_INDEX
    if batch.task == "seq2seq":  # only the longest answers can have been cut, so each of the others ended
        is_short = trained.sum(1, keepdims=True) < trained.sum(1).max()
        has_end = among(labels, batch.roles.ends).any(1, keepdims=True)
        return np.asarray(shifted(trained) & ~trained & is_short & ~has_end)
    is_end = among(batch.ids, batch.roles.ends) & ~batch.pads
    has_ended = shifted(is_end & trained) | shifted(is_end & trained, 2)  # as when EOS follows a turn end
    return np.asarray(is_end & ~trained & ~batch.firsts & shifted(trained & ~batch.pads) & ~has_ended)


@rule("eos-in-mid-sentence", Stage.BATCH, "warning")
def eos_in_mid_sentence(subject: Subject) -> Iterator[Problem]:
    """Rows that were cut at the length limit are given an ending all the same.

    That happens when each window of a long document is framed as a text of its own, or when the tokenizer adds EOS
    after it truncates. The model learns to stop in mid-sentence.
    """
    message = "Rows of the greatest length end with EOS in mid-sentence, so the model learns to stop there."
    remedy = "Add EOS to each whole document, and then cut it into windows. A cut row needs no ending."
    yield from problems(subject, {Cause.ENDING_AFTER_CUT: Wording("warning", message, remedy)})


@rule("turn-end-not-stop", Stage.BATCH, "error", is_mendable_later=True)
def turn_end_not_stop(subject: Subject) -> Iterator[Problem]:
    """The token that is trained to end a reply or a text is not a stop id.

    The model will write the token and go on. For a trainer, padwise uses the stop ids that the model will be saved
    with.
    """
    message = "The model is trained to end with {0}, which is not among its stop ids, so generate() will run on."
    remedy = "Add that token's id to generation_config.eos_token_id, or end the text with a token that is there."
    yield from problems(subject, {Cause.NOT_A_STOP: Wording("error", message, remedy)})
