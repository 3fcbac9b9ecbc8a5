"""Batches that `unpad` cannot run as a flat row: each row still gets its result alone, or the call raises."""

import copy
import inspect

import pytest
import torch
from alone import difference, logits_alone, padded, with_unpadded_copy
from tiny import slow
from transformers import AutoModelForImageTextToText, AutoModelForSequenceClassification
from zoo import tiny_model

from padwise import PadwiseError, unpad

ROWS = [list(range(10, 29)), [50, 51], list(range(60, 75))]


def with_gaps(rows):
    """Pads after each row's first token."""
    batch = padded([row[1:] for row in rows], "left")
    firsts = {"input_ids": [[row[0]] for row in rows], "attention_mask": [[1]] * len(rows)}
    return {name: torch.cat([torch.tensor(firsts[name]), each], 1) for name, each in batch.items()}


def eager(model):
    model.set_attn_implementation("eager")
    return model


@pytest.mark.parametrize("option", ["use_cache", "output_attentions"])
@pytest.mark.parametrize("model_type", ["gpt2", slow("llama"), slow("roberta"), slow("opt")])
@torch.no_grad()
def test_rows_that_keep_their_pads_get_their_own_positions(model_type, option):
    plain, model = with_unpadded_copy(eager(tiny_model(model_type)))
    for batch in (padded(ROWS, "left", pad_id=3), with_gaps(ROWS), padded(ROWS)):
        output = model(**batch, **{option: True})
        assert difference(output.logits[batch["attention_mask"] == 1], logits_alone(plain, ROWS)) < 1e-4
        assert option == "use_cache" or output.attentions[0].shape[-1] == 19


@torch.no_grad()
def test_a_cache_goes_on_from_each_rows_own_position():
    (plain, model), batch = with_unpadded_copy(tiny_model("gpt2")), padded(ROWS, "left")
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache, mask = (
        model(**batch, use_cache=True)[name],
        torch.nn.functional.pad(batch["attention_mask"], (0, 2), value=1),
    )
    found = model(input_ids=torch.tensor([[7, 8]] * 3), attention_mask=mask, **{name: cache}).logits[:, -1]
    assert difference(found, torch.stack([logits_alone(plain, [[*row, 7, 8]])[-1] for row in ROWS])) < 1e-4


def test_a_classifier_reads_no_pad_when_its_attention_is_changed_to_show_its_maps():
    plain, model = with_unpadded_copy(tiny_model("bert", AutoModelForSequenceClassification))
    expected = torch.cat([plain(torch.tensor([row])).logits for row in ROWS])
    assert torch.allclose(eager(model)(**padded(ROWS, "left"), output_attentions=True).logits, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "batch"), [("mistral", with_gaps(ROWS)), slow("llama4_text", padded(ROWS, "left"))]
)
@torch.no_grad()
def test_pads_that_positions_cannot_mend_are_dropped_or_refused(model_type, batch):
    plain, model = with_unpadded_copy(eager(tiny_model(model_type)))
    output = model(**batch, use_cache=True)
    assert difference(output.logits[batch["attention_mask"] == 1], logits_alone(plain, ROWS)) < 1e-4
    for use in (lambda: copy.copy(output[1]), lambda: model(**batch, output_attentions=True)):
        with pytest.raises(PadwiseError, match="rows of equal length"):
            use()


def test_a_mask_for_each_pair_does_not_pass_for_a_hybrids_boundaries():
    mask = torch.block_diag(*[torch.ones(3, 3).tril()] * 2).bool()[None, None]
    with pytest.raises(PadwiseError, match="4D attention_mask"):
        unpad(tiny_model("lfm2"))(torch.arange(10, 16)[None], mask, torch.tensor([[0, 1, 2] * 2]))


def gemma3_with_image():
    plain = tiny_model("gemma3", AutoModelForImageTextToText)
    config, side = plain.config, plain.config.vision_config.image_size
    plain.model.multi_modal_projector.avg_pool = torch.nn.AdaptiveAvgPool2d(2)  # for four tokens to an image
    return plain, [10, *[config.image_token_id] * 4, 11, 12], torch.rand(1, 3, side, side)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "boundaries",
    [
        {"position_ids": torch.tensor([[0, 1, 2, *range(7)]])},
        {"attention_mask": torch.tensor([[1] * 3 + [2] * 7])},
        slow({"cu_seq_lens_q": torch.tensor([0, 3, 10])}),
    ],
)
@torch.no_grad()
def test_packed_rows_take_an_image_and_refuse_features_that_were_merged_before(boundaries):
    model, row, pixels = gemma3_with_image()
    ids = torch.tensor([[20, 21, 22, *row]])
    types = (ids == model.config.image_token_id).long()
    expected = model(input_ids=ids[:, 3:], token_type_ids=types[:, 3:], pixel_values=pixels).logits[0]
    found = unpad(model)(input_ids=ids, token_type_ids=types, pixel_values=pixels, **boundaries).logits[0, 3:]
    assert difference(found, expected) < 1e-4
    with pytest.raises(PadwiseError, match="token_type_ids"):
        model(inputs_embeds=model.get_input_embeddings()(ids), token_type_ids=types, **boundaries)
    text = torch.arange(10, 20)[None]
    logits = model(input_ids=text, token_type_ids=types * 0, pixel_values=None, labels=text, **boundaries).logits
    assert difference(logits[0, 3:], model(input_ids=text[:, 3:]).logits[0]) < 1e-4


@pytest.mark.slow
@torch.no_grad()
def test_a_left_padded_row_with_an_image_and_a_cache_gets_its_result_alone():
    plain, row, pixels = gemma3_with_image()

    def logits(model, batch):
        types = (batch["input_ids"] == model.config.image_token_id).long()
        return model(**batch, token_type_ids=types, pixel_values=pixels, use_cache=True).logits[0, -len(row) :]

    expected = logits(plain, padded([row]))
    assert difference(logits(unpad(plain), padded([row, ROWS[0][:10]], "left")), expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "name"), [("qwen3_vl", "pixel_values_videos"), ("llama4", "pixel_values")])
@torch.no_grad()
def test_packed_rows_refuse_video_and_images_that_a_head_takes(model_type, name):
    model, ids = unpad(tiny_model(model_type, AutoModelForImageTextToText)), torch.arange(10, 16)[None]
    with pytest.raises(PadwiseError, match=name):
        model(input_ids=ids, position_ids=torch.tensor([[0, 1, 2] * 2]), **{name: torch.rand(1, 3, 28, 28)})


@pytest.mark.slow
@torch.no_grad()
def test_multimodal_positions_that_start_again_are_boundaries():
    plain, model = with_unpadded_copy(tiny_model("qwen3_vl", AutoModelForImageTextToText))
    positions = torch.tensor([0, 1, 2] * 2).expand(3, 1, -1)
    found = model(input_ids=torch.arange(10, 16)[None], position_ids=positions).logits[0]
    assert difference(found, logits_alone(plain, [[10, 11, 12], [13, 14, 15]])) < 1e-4
