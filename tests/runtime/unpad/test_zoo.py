"""Every type of language model in transformers is right or is refused."""

import copy

import model_types
import pytest
import torch
from alone import difference, logits_alone, padded
from tiny import slow
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMaskedLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES
from zoo import tiny_model

from padwise import Collator, ModelError, PadwiseError, savings, unpad

IDS = torch.randperm(280, generator=torch.Generator().manual_seed(0)).add(10).tolist()  # no two alike, so few ties
ROWS = [IDS[:17], IDS[20:23], IDS[30:61], IDS[30:45] + IDS[70:80], IDS[90:91]]
EXAMPLES = [{"input_ids": row, "labels": row} for row in ROWS]

ALL = [(AutoModelForCausalLM, name) for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
ALL += [(AutoModelForMaskedLM, name) for name in MODEL_FOR_MASKED_LM_MAPPING_NAMES]
PARTS = 4  # so that workers can share the sweep


@torch.no_grad()
def difference_after_unpad(model, expected):
    """The largest over a flat batch, and one padded on each side."""
    model = unpad(copy.deepcopy(model))
    if model.config.is_encoder_decoder:  # such as BART as a masked model, which takes only pads on the right
        batch = padded(ROWS, "right", model.config.pad_token_id)
        return difference(model(**batch).logits[batch["attention_mask"] == 1], expected)
    differences = [difference(model(**collate(model, flat=True)).logits[0], expected)]
    for batch in (padded(ROWS, "left"), padded(ROWS, "right")):
        differences.append(difference(model(**batch).logits[batch["attention_mask"] == 1], expected))
    assert savings(model).computed_tokens <= savings(model).real_tokens == 3 * len(expected)
    return max(differences)


def collate(model, **options):
    batch = Collator(model, **options)(EXAMPLES)
    return {name: value for name, value in batch.items() if name != "labels"}


@torch.no_grad()
def difference_under_pads(model, side, expected):
    batch = collate(model, padding_side=side)
    return difference(model(**batch).logits[batch["attention_mask"] == 1], expected)


@pytest.mark.parametrize(
    "model_type",
    [
        "qwen3_5_text",
        *map(slow, ["lfm2", "gemma4_text"]),
        *map(slow, ["qwen3_next", "granitemoehybrid", "nemotron_h", "falcon_h1", "mamba2", "llama4_text", "gpt_oss"]),
    ],
)
def test_popular_models_are_right(model_type):
    model = tiny_model(model_type)
    assert difference_after_unpad(model, logits_alone(model, ROWS)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen2_5_vl", "mistral3", "qwen3_5", "gemma3", "gemma4"])
def test_the_text_side_of_a_multimodal_model_is_right(model_type):
    model = tiny_model(model_type, AutoModelForImageTextToText)
    assert difference_after_unpad(model, logits_alone(model, ROWS)) < 1e-3


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("part", range(PARTS))
def test_no_type_is_silently_wrong_or_drops_out(part):
    unexpected = []
    for auto_class, model_type in ALL[part::PARTS]:
        name = model_type if auto_class is AutoModelForCausalLM else f"{model_type}:masked"
        unexpected += [(name, fault) for fault, allowed in faults_of(model_type, auto_class) if name not in allowed]
    assert unexpected == []


def faults_of(model_type, auto_class):
    """Each way in which it is untested, refused or wrong, with the types that this may happen to."""
    try:
        model = tiny_model(model_type, auto_class)
        with torch.no_grad():
            expected = logits_alone(model, ROWS)
            assert len(expected) == sum(map(len, ROWS))
            assert difference(logits_alone(model, ROWS), expected) < 1e-4
    except Exception as error:
        yield repr(error), model_types.NO_TINY_MODEL
        return
    for side, refused in (("left", model_types.COLLATOR_REFUSES_LEFT), ("right", model_types.COLLATOR_REFUSES_RIGHT)):
        try:
            if not difference_under_pads(model, side, expected) < 1e-3:
                yield f"wrong under pads on the {side}", ()
        except PadwiseError as error:
            yield str(error), refused
    try:
        if not difference_after_unpad(model, expected) < 1e-3:
            yield "wrong after unpad", ()
    except ModelError as error:
        yield str(error), model_types.UNPAD_REFUSES if "cannot keep packed sequences apart" in str(error) else ()
