"""Rules on what the model does when it is run: under padding, and at the end of a reply."""

from collections.abc import Iterator

from padwise.audit.measure.run.layouts import LAYOUTS, LayoutResult
from padwise.audit.measure.run.run import NOT_A_NUMBER, NOT_APPLICABLE
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Skip, Subject
from padwise.checkpoint.lora_setting import lora_setting
from padwise.checkpoint.settings import image_id
from padwise.checkpoint.stops import unstopped_endings

_NO_CHANCE = -7.0  # SmolLM2-135M-Instruct gives -0.7 to -2.3, and its base -24
_GOOD_CHANCE = -1.0
_BETTER_THAN_CHANCE = 1.0
_SINGLED_OUT = -2.5  # standard deviations under the mean logit, which random weights do not reach


def _effect(result: LayoutResult) -> str:
    if result.max_diff is None:
        return f"the model fails ({result.error})"
    return f"results differ by up to {result.max_diff:.3g} from running alone"


@rule("output-not-a-number", Stage.RUN, "error")
def output_not_a_number(subject: Subject) -> Iterator[Problem]:
    """The model's output is NaN for an ordinary sentence, run alone in float32.

    A weight overflowed in training, or when it was stored in float16. Nothing else can then be measured.
    """
    if subject.run.probe == NOT_A_NUMBER:
        yield Problem(
            "Its output is not a number, even for one sentence with no padding.",
            "Go back to a checkpoint from before the overflow, or save in bfloat16.",
        )
    elif isinstance(subject.run.probe, str):
        raise Skip(subject.run.probe)


@rule("padding-changes-output", Stage.RUN, "error")
def padding_changes_output(subject: Subject) -> Iterator[Problem]:
    """Even with the right mask and positions, padding changes a sequence's result.

    Some layer ignores the mask: a convolution, a Fourier transform, a recurrence, or attention that reads pads by
    design. Results then depend on what else is in the batch. A model that takes images is also run on chats with them.
    """
    probe = subject.probe
    for layout in ("collator-right", "collator-left", "images-right", "images-left"):
        kind, _, side = layout.partition("-")
        # Only a decoder ever needs left padding, to generate.
        is_needed = side == "right" or subject.spec.architecture.kind == "decoder"
        if is_needed and layout in probe and not probe[layout].ok:
            images = "images, " if kind == "images" else ""
            yield Problem(
                f"With {images}padding on the {side}, a mask and correct positions, {_effect(probe[layout])}.",
                "Batch only sequences of equal length, or run them one at a time.",
            )
            return
    if subject.run.images_problem:
        raise Skip(subject.run.images_problem)


@rule("placeholder-mismatch", Stage.RUN, "error")
def fails_on_an_image(subject: Subject) -> Iterator[Problem]:
    """The model fails on what its own processor makes of one chat with an image.

    The processor writes more placeholders than the model has features, or fewer. Its config has another patch size,
    image size or number of tokens than the model's.
    """
    if image_id(subject.checkpoint) is not None and (result := subject.probe.get("images-alone")):
        yield Problem(
            f"On one chat with an image, {_effect(result)}.", "Use the processor that was saved with this model."
        )


@rule("positions-count-pads", Stage.RUN, "note")
def positions_count_pads(subject: Subject) -> Iterator[Problem]:
    """Left padding with only a mask changes the model's results.

    The model has absolute positions and counts them from the first column, pads included. `generate` corrects for this;
    a plain forward pass, as in training or scoring, does not. A batch that is padded this way is the error
    `left-pad-needs-positions`.
    """
    probe = subject.probe
    if not probe["left"].ok and probe["right"].ok:
        is_cured = "collator-left" in probe and probe["collator-left"].ok
        yield Problem(
            f"With {LAYOUTS['left']}, {_effect(probe['left'])}.",
            f"Pass position_ids that give each first real token {subject.spec.position_offset}, as Collator does."
            if is_cured
            else "Pad on the right.",
        )


@rule("packing-needs-care", Stage.RUN, "note")
def packing_needs_care(subject: Subject) -> Iterator[Problem]:
    """Sequences that are packed into one row would see each other.

    In some models, transformers separates the sequences where their positions restart, but only when there is no
    attention mask and no cache. A decoder makes a cache unless it is told not to, and a mask of all ones makes every
    model leak. A batch that does leak is the error `packing-leaks`.
    """
    probe = subject.probe
    if probe["packed"].ok:
        return
    if probe["packed+no-cache"].ok:
        remedy = "Pack with restarting position_ids, use_cache=False and no attention_mask."
        remedy += " Or call padwise.unpad(model)." if subject.spec.architecture.may_pack else ""
    elif subject.spec.architecture.may_pack:
        remedy = "use_cache=False does not help. Pack only after padwise.unpad(model), which tests the model."
    else:
        remedy = "Do not pack for this model. Batch by length with padwise.TokenBudgetSampler."
    yield Problem(f"Packed into one row, sequences see each other: {_effect(probe['packed'])}.", remedy)


@rule("does-not-stop", Stage.RUN, "error", "note")
def does_not_stop(subject: Subject) -> Iterator[Problem]:
    """After a whole reply, the model gives the turn end almost no probability.

    The model runs on even if its files are right. Its turn end was hidden from the loss, its row was frozen under LoRA,
    or it is a base model.

    padwise measures the turn end's log-probability after up to 24 replies of DATA, or after 8 built-in replies. It
    reports a median below -7, which is a chance of one in 1,100.
    - It is an error for an adapter, and for a model whose stop ids include its own template's turn end.
    - It is a note for a base model, and for a model that is likely to write another stop id instead.
    - A model that predicts no text at all is not judged.
    """
    if subject.run.stopping == NOT_APPLICABLE:
        return
    checkpoint, stopping = subject.checkpoint, subject.stopping
    if stopping.logprob > _NO_CHANCE:
        return
    if stopping.reply_gain < _BETTER_THAN_CHANCE and stopping.standing > _SINGLED_OUT:
        raise Skip("the model predicts text no better than chance")
    of_base = "" if stopping.base_logprob is None else f", and {stopping.base_logprob:.1f} in its base"
    figure = f"{stopping.extent[0].upper()}{stopping.extent[1:]} is {stopping.logprob:.1f}{of_base}."
    has_own_template = checkpoint.template is not None and checkpoint.given_template is None
    is_tuned = checkpoint.adapter or (has_own_template and not unstopped_endings(checkpoint, subject.spec.stop_ids))
    remedy = (
        f"Train it on replies that end in {stopping.token}; under LoRA, with LoraConfig(..., "
        f"{lora_setting(checkpoint, subject.spec.effective_stop_ids)}). If you did, train for longer, and see with "
        "`padwise dry-run` that the ending is in the loss."
    )
    if stopping.any_stop_logprob > _GOOD_CHANCE:
        yield Problem(f"{figure} The model ends with another of its stop ids instead.", remedy, severity="note")
    elif is_tuned:
        yield Problem(f"{figure} The model has not learned to stop, and will run on.", remedy)
    else:
        yield Problem(f"{figure} As a base model, it will run on until it is tuned.", remedy, severity="note")
