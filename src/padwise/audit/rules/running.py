"""Rules on what padding does to the model's results."""

from collections.abc import Iterator

from padwise.audit.probe import LAYOUTS, LayoutResult
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Subject


def _effect(result: LayoutResult) -> str:
    if result.max_diff is None:
        return f"the model fails ({result.error})"
    return f"results differ by up to {result.max_diff:.3g} from running alone"


@rule("padding-changes-output", Stage.RUN, "error")
def padding_changes_output(subject: Subject) -> Iterator[Problem]:
    """Even with the right mask and positions, a padded sequence gets another result than it gets alone.

    Some layer ignores the mask: a convolution, a Fourier transform, a recurrence, or attention that reads pads by
    design. Results then depend on what else is in the batch.
    """
    probe = subject.probe
    for layout in ("collator-right", "collator-left"):
        # Only a decoder ever needs left padding, to generate.
        is_needed = layout == "collator-right" or subject.spec.architecture.kind == "decoder"
        if is_needed and layout in probe and not probe[layout].ok:
            side = layout.removeprefix("collator-")
            yield Problem(
                f"With padding on the {side}, a mask and correct positions, {_effect(probe[layout])}.",
                "Batch only sequences of equal length, or run them one at a time.",
            )
            return


@rule("left-pad-needs-positions", Stage.RUN, "note")
def left_pad_needs_positions(subject: Subject) -> Iterator[Problem]:
    """Left padding with only a mask changes the model's results.

    The model has absolute positions and counts them from the first column, pads included. `generate` corrects for this;
    a plain forward pass, as in training or scoring, does not.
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


@rule("packing-leaks", Stage.RUN, "note")
def packing_leaks(subject: Subject) -> Iterator[Problem]:
    """Sequences that are packed into one row see each other.

    transformers separates them by their restarting positions only in some models, and only when there is no attention
    mask and no cache. A decoder makes a cache unless it is told not to, and a mask of all ones makes every model leak.
    """
    probe = subject.probe
    if not probe["packed"].ok:
        yield Problem(
            f"Packed into one row, sequences see each other: {_effect(probe['packed'])}.",
            "Call padwise.unpad(model). Or pack with restarting position_ids, use_cache=False and no attention_mask."
            if probe["packed+no-cache"].ok
            else "use_cache=False does not help. Pack only if padwise.unpad accepts the model.",
        )
