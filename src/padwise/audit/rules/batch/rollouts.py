"""Rules on whether a model is trained on what it sampled, as reinforcement learning takes for granted."""

from collections.abc import Iterator

from padwise.audit.finding import Severity
from padwise.audit.measure.reference.difference import Cause
from padwise.audit.rules.batch.differences import Wording, problems
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Needs, Subject

_KEEP_IDS = (
    "Keep the ids that the sampler returned, and append to them. With rollout = tok.rollout(messages, tools), sample "
    "from rollout.input_ids, call rollout.add_reply(ids), and train on rollout.example()."
)
_KEEP_PROMPT = "Train on the very ids that the sampler was given, followed by those that it returned."
_MASK = (
    "Build the mask along with the ids: 1 for each id that the sampler returned, and 0 for all else. The logits of one "
    "column predict the next column's id. rollout.example() has such labels."
)


@rule("sample-changed", Stage.BATCH, "error", "note", needs=Needs.TRAINED_BATCH)
def sample_changed(subject: Subject) -> Iterator[Problem]:
    """A sample is trained with other ids than the model sampled, or after another prompt.

    A model often samples ids that its tokenizer would not choose for their text. Decoding drops special tokens and
    broken characters, and a template trims a reply, rewrites its tool calls or drops its reasoning. The reward then
    goes to tokens that the model never chose, and the trainer's log-probabilities are not the sampler's.

    A dry run finds this, for samples from `generate` or `padwise.Generator`. Earlier turns may be rendered again if
    they are not trained in that row, as with one example for each turn. It is a note in supervised or preference
    training on a model's own text, where only the text matters.
    """
    if not subject.batch.rollouts:
        return
    severity: Severity = "note" if subject.batch.is_imitated else "error"
    wordings = {
        Cause.SAMPLE_RETOKENIZED: Wording(
            severity,
            "A sample is trained with other ids than the model sampled. Its text was decoded and retokenized.",
            _KEEP_IDS,
        ),
        Cause.SAMPLE_REWRITTEN: Wording(
            severity,
            "A sample is trained with another text than the model sampled, as when a template renders it again, and "
            "drops its reasoning or rewrites its tool calls.",
            _KEEP_IDS,
        ),
        Cause.PROMPT_RETOKENIZED: Wording(
            severity,
            "A sample is trained after other ids than it was sampled from. Their text is the same, but it was "
            "retokenized, or has other white space or special tokens, such as BOS.",
            _KEEP_PROMPT,
        ),
        Cause.PROMPT_REWRITTEN: Wording(
            severity,
            "A sample is trained after another text than it was sampled from, as when a prompt is cut or paired with "
            "another's sample, or a template drops earlier reasoning.",
            f"{_KEEP_PROMPT} If the context changes between turns, make one example for each turn.",
        ),
    }
    yield from problems(subject, wordings)


@rule("sample-mask-wrong", Stage.BATCH, "error", "warning", needs=Needs.TRAINED_BATCH)
def sample_mask_wrong(subject: Subject) -> Iterator[Problem]:
    """A rollout's loss is on tokens that the model did not sample, or leaves out some that it did.

    A loss on a tool's result teaches the model to make results up. A mask that is off by a column trains a piece of the
    template, and drops the first or the last token of each sample.

    You may leave whole samples out, or choose tokens throughout them, as by their entropy. Where the samples were not
    seen, as in a file, padwise finds a loss that goes on after a stop id, since no sampler writes on from there.
    """
    if not subject.batch.is_sampled:
        return
    severity: Severity = "warning" if subject.batch.is_imitated else "error"
    faults: dict[Cause, tuple[Severity, str]] = {
        Cause.NOT_SAMPLED: (
            severity,
            "The loss is on tokens that the model never sampled, such as a tool's result or the template's text.",
        ),
        Cause.TRAINED_PAST_STOP: (
            severity,
            "The loss goes on after the stop id {0}, onto tokens that the model cannot have sampled, such as a tool's "
            "result, the template's text or pads.",
        ),
        Cause.PROMPT_REINFORCED: ("warning", "The loss is on the prompt too, which the model never sampled."),
        Cause.PAD_AFTER_SAMPLE: (severity, "The loss is on the pads after a sample's stop id, which were not sampled."),
        Cause.SECOND_ENDING: (severity, "A second EOS or turn end is trained after the one that the model sampled."),
        Cause.ADDED_ENDING: (
            "warning",
            "An EOS or turn end is trained that the model never sampled. The sample was cut off before it.",
        ),
        Cause.SAMPLE_PARTLY_UNTRAINED: (
            "warning",
            "Part of a trained sample is left out of the loss, as when its mask is off by some columns.",
        ),
        Cause.ALL_SAMPLES_MASKED: ("error", "Every sample is masked, so nothing would be learned."),
    }
    wordings = {cause: Wording(*each, _MASK, "labels") for cause, each in faults.items()}
    wordings[Cause.HIDDEN_BETWEEN_SAMPLES] = Wording(
        "error",
        "The attention mask hides tokens within a rollout, such as a tool's result, which the model saw as it sampled.",
        "Keep two masks. The attention mask is 0 only on pads, and the loss mask is 0 on all that was not sampled.",
    )
    yield from problems(subject, wordings)
