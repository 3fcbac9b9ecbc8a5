"""A padded batch from `Collator` gives each row its result alone, or is refused."""

import copy
from contextlib import suppress

import pytest
import torch
from alone import difference, logits_alone
from tiny import slow
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSeq2SeqLM
from zoo import SPAN, tiny_model

from padwise import Collator, PadwiseError


def examples(*lengths):
    return [{"input_ids": [10 + (step * 7 + length) % 9 for step in range(length)]} for length in lengths]


@pytest.mark.parametrize("side", ["right", slow("left")])
@pytest.mark.parametrize("model_type", ["doge", slow("qwen4_moe_text")])
@torch.no_grad()
def test_top_k_attention_is_padded_only_within_its_budget(model_type, side):
    model = tiny_model(model_type)
    model.set_attn_implementation("eager")
    collate = Collator(model, padding_side=side)
    with pytest.raises(PadwiseError, match="will not get the result that it gets alone"):
        collate(examples(3 * SPAN, 2 * SPAN))
    for rows in (examples(SPAN - 1, 3), examples(2 * SPAN, 2 * SPAN)):
        batch = collate(rows)
        found = model(**batch).logits[batch["attention_mask"] == 1]
        assert difference(found, logits_alone(model, [row["input_ids"] for row in rows])) < 1e-3


@torch.no_grad()
def test_a_decoder_is_not_trusted_to_hide_pads_on_the_right():
    model, rows = tiny_model("doge"), examples(SPAN - 1, 3)  # In early versions, it is causal only under a mask.
    with suppress(PadwiseError):
        batch = Collator(model)(rows)
        found = model(**batch).logits[batch["attention_mask"] == 1]
        assert difference(found, logits_alone(model, [row["input_ids"] for row in rows])) < 1e-3


def test_a_folders_config_states_the_budget(folder):
    tiny_model("doge").config.save_pretrained(folder)
    with pytest.raises(PadwiseError, match=f"over {SPAN} tokens"):
        Collator(folder)(examples(3 * SPAN, 2 * SPAN))


@pytest.mark.parametrize("model_type", ["mixtral", slow("deepseek_v3")])
def test_a_routers_top_k_sets_no_limit(model_type):
    assert Collator(tiny_model(model_type))(examples(3 * SPAN, 2 * SPAN))["input_ids"].shape == (2, 3 * SPAN)


@pytest.mark.slow
def test_sparse_attention_is_padded_only_where_the_model_swaps_in_full_attention():
    model = tiny_model("big_bird", AutoModel, block_size=4, num_random_blocks=1)  # sparse past 7 blocks
    collate = Collator(model, "classify")
    assert collate(examples(28, 9))["input_ids"].shape == (2, 28)
    with pytest.raises(PadwiseError, match="over 28 tokens"):
        collate(examples(60, 41))
    assert model.attention_type == "block_sparse"


@pytest.mark.slow
def test_weights_that_are_still_zero_hide_no_effect_of_pads():
    loaded = tiny_model("convbert", AutoModelForMaskedLM)
    blank = copy.deepcopy(loaded)
    for weight in blank.parameters():
        weight.data.zero_()
    for model in (loaded, blank):
        with pytest.raises(PadwiseError, match="masked pads on the right"):
            Collator(model, "classify")(examples(9, 3))
    assert not any(weight.any() for weight in blank.parameters())


@pytest.mark.slow
def test_an_encoder_decoder_with_sparse_attention_has_the_same_limit():
    model = tiny_model("bigbird_pegasus", AutoModelForSeq2SeqLM, block_size=4, num_random_blocks=1)
    collate = Collator(model, "seq2seq")
    assert collate(examples(28, 9))["input_ids"].shape == (2, 28)
    with pytest.raises(PadwiseError, match="over 28 tokens"):
        collate(examples(60, 41))
    assert model.get_encoder().attention_type == "block_sparse"


@pytest.mark.slow
def test_a_model_that_rescales_its_weights_for_inference_keeps_them():
    model = tiny_model("rwkv", rescale_every=1)
    before = copy.deepcopy(model.state_dict())
    Collator(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
def test_the_rounding_of_a_model_in_8_bits_is_no_effect_of_pads():
    def to_8_bits(_, inputs):
        step = inputs[0].abs().max() / 127
        return (inputs[0] / step).round() * step

    model = tiny_model("llama")
    model.is_quantized = True  # as transformers marks it
    model.lm_head.register_forward_pre_hook(to_8_bits)
    assert Collator(model)(examples(9, 3))["input_ids"].shape == (2, 9)
