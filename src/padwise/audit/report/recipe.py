"""The way of batching that is safe for one model, from what the probe measured or else from its architecture."""

from collections.abc import Mapping

from padwise.audit.measure.run.layouts import LayoutResult
from padwise.checkpoint.spec import TokenSpec
from padwise.wording import listed


def safe_recipe(spec: TokenSpec, probe: Mapping[str, LayoutResult] | None) -> dict[str, str]:
    """Write a sentence on safe batching for each use of the model."""
    architecture = spec.architecture
    if probe and not probe["collator-right"].ok:
        return {"batch": "No padding is safe. Batch only sequences of equal length."}

    recipe = {"encode": "SafeTokenizer(model): control tokens come only from the template, and BOS only once."}
    if architecture.is_causal_lm:
        recipe["train"] = "Collator(model): right padding, with the mask and the labels taken from lengths."
    elif architecture.generates:
        recipe["train"] = 'Collator(model, task="seq2seq"): right padding, the mask, and -100 on the labels\' pads.'
    else:
        side = "left" if architecture.pools_last_column else "right"
        recipe["batch"] = f'Collator(model, task="classify"): {side} padding, always with the mask.'

    if architecture.generates:
        stop = f" Stop on {listed(spec.effective_stop_ids)}." if spec.effective_stop_ids else ""
        if architecture.kind != "decoder":
            recipe["generate"] = f'Collator(model, task="generate"): padding, with the mask.{stop}'
        elif architecture.can_pad_left and (not probe or probe["collator-left"].ok):
            recipe["generate"] = f'Collator(model, task="generate"): left padding, the mask and positions.{stop}'
        else:
            recipe["generate"] = f"One prompt at a time: left padding is not safe.{stop}"

    if not architecture.may_pack:
        recipe["pack"] = "Do not: packed sequences would see each other. TokenBudgetSampler keeps the pads few."
    else:
        recipe["pack"] = "padwise.unpad(model), which tests the model, then Collator(model, flat=True) or packed rows."
    return recipe
