"""Batches with images, against each row alone in a model that padwise has not touched."""

import copy
import functools

import pytest
import torch
from alone import assert_same_gradients, difference, gradients, with_unpadded_copy
from image_models import EVERY_TYPE, chat, image_model, labels_for, picture, processed, types
from torch.nn.functional import cross_entropy

from padwise import PadwiseError, PadwiseWarning, savings, unpad

CAT, DOG, TALL = picture(0), picture(1), picture(2, 96, 160)
CHATS = [
    chat("Look: ", CAT, "What is it?"),
    chat("Look: ", CAT, "What is it?", reply="Some small animal, asleep."),
    chat("Look: ", DOG, "What is it?"),
    chat(TALL, "Describe this picture at some length.", reply="No."),
]
MIXED = [CHATS[0], chat("No picture here, only a few words."), chat(DOG, " or ", CAT, "?", reply="Both.")]
PER_TOKEN = ("input_ids", "token_type_ids", "mm_token_type_ids", "labels")


def labelled(processor, chats, **options):
    batch = processed(processor, chats, **options)
    return batch | {"labels": labels_for(batch, processor)}


def summed_loss(logits, labels):
    return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")


def alone(model, processor, chats):
    """The rows' logits end to end, their mean loss, and its gradients."""
    rows = [labelled(processor, [each]) for each in chats]
    logits = [model(**{**row, "labels": None}, use_cache=False).logits for row in rows]
    loss = sum(summed_loss(each, row["labels"]) for each, row in zip(logits, rows, strict=True))
    loss = loss / sum(int((row["labels"] != -100).sum()) for row in rows)
    return torch.cat(logits, 1)[0].detach(), loss.item(), gradients(model, loss)


def flattened(batch):
    """The batch in one row, as a collator that knows nothing of the model's positions would give it."""
    real = batch["attention_mask"] == 1
    flat = {name: value[real][None] if name in PER_TOKEN else value for name, value in batch.items()}
    flat["position_ids"] = (real.cumsum(1) - 1)[real][None]
    del flat["attention_mask"]
    return flat


def assert_as_alone(model, batch, expected):
    logits, loss, expected_gradients = expected
    output = model(**batch)
    real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])) == 1
    assert difference(output.logits[real], logits) < 1e-3
    assert output.loss.item() == pytest.approx(loss, rel=1e-4)
    assert_same_gradients(gradients(model, output.loss), expected_gradients)


@pytest.mark.filterwarnings("error::padwise.PadwiseWarning")
@pytest.mark.parametrize("model_type", EVERY_TYPE)
def test_the_loss_and_gradients_are_those_of_each_row_alone(model_type):
    plain, processor = image_model(model_type)
    model, expected = unpad(copy.deepcopy(plain)), alone(plain, processor, CHATS)
    batch = labelled(processor, CHATS, padding_side="left")
    assert_as_alone(model, batch, expected)
    if model_type != "paligemma":  # in which an image attends to the text after it
        assert savings(model).computed_tokens < savings(model).real_tokens
    assert_as_alone(model, flattened(batch), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", types("gemma3", "idefics3", "qwen3_vl", "qwen3_5", "gemma4", "mistral3"))
@pytest.mark.parametrize("checkpointing", [False, True])
def test_rows_with_no_image_and_with_several(model_type, checkpointing):
    plain, processor = image_model(model_type)
    model, expected = unpad(copy.deepcopy(plain)).train(), alone(plain, processor, MIXED)
    if checkpointing:
        model.gradient_checkpointing_enable()
    batch = labelled(processor, MIXED)
    assert_as_alone(model, batch, expected)
    assert_as_alone(model, flattened(batch), expected)


def tower_of(model):
    return getattr(model.model.vision_tower, "vision_model", model.model.vision_tower)


def images_encoded(model):
    """A list that gets the number of images in each call of the vision tower."""
    seen = []
    tower_of(model).embeddings.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    return seen


def warmed_up(model_type="llava"):
    plain, processor = image_model(model_type)
    model = unpad(copy.deepcopy(plain))
    model(**processed(processor, CHATS[:1]))  # for the self-test
    return plain, model, processor


def computed_for(model, batch):
    before = savings(model).computed_tokens
    model(**batch)
    return savings(model).computed_tokens - before


def common_length(batch, first, second):
    return int((batch["input_ids"][first] == batch["input_ids"][second]).cumprod(0).sum())


def test_an_image_is_encoded_once_and_shared_only_with_its_copies():
    _, model, processor = warmed_up()
    seen, batch = images_encoded(model), processed(processor, CHATS[:3])
    before_image = batch["input_ids"][0].tolist().index(model.config.image_token_id)
    assert torch.equal(batch["input_ids"][0], batch["input_ids"][2])
    assert computed_for(model, batch) == batch["attention_mask"].sum() - common_length(batch, 0, 1) - before_image
    assert seen == [2]


@pytest.mark.thorough
def test_other_images_with_equal_features_share_nothing():
    plain, processor = image_model("llava")
    torch.nn.init.zeros_(plain.model.multi_modal_projector.linear_2.weight)  # as a new projector may start
    assert_as_alone(unpad(copy.deepcopy(plain)), labelled(processor, CHATS), alone(plain, processor, CHATS))


@pytest.mark.thorough
def test_copies_get_noise_and_gradients_of_their_own():
    _, model, processor = warmed_up()
    seen, batch = images_encoded(model), processed(processor, CHATS[:2])
    pixels = batch["pixel_values"].requires_grad_()
    model(**batch).logits[1].sum().backward()
    assert pixels.grad[1].any()
    assert not pixels.grad[0].any()
    tower_of(model.train()).encoder.layers[0].self_attn.dropout = 0.1
    model(**batch | {"pixel_values": pixels.detach()})
    assert seen == [2, 2]


@pytest.mark.parametrize("model_type", types("qwen2_5_vl"))
def test_positions_on_three_axes_may_come_with_the_batch(model_type):
    plain, processor = image_model(model_type)
    model, expected = unpad(copy.deepcopy(plain)), alone(plain, processor, MIXED)
    batch = labelled(processor, MIXED)
    axes = plain.model.get_rope_index(**batch)[0][:, batch["attention_mask"] == 1][:, None]
    flat = flattened(batch)
    assert_as_alone(model, flat | {"position_ids": axes}, expected)
    assert_as_alone(model, flat | {"position_ids": torch.cat([flat["position_ids"][None], axes])}, expected)
    single = flattened(labelled(processor, MIXED[:1]))  # whose positions mark no boundary, and are still a text's
    assert_as_alone(model, single, alone(plain, processor, MIXED[:1]))


def mixing_images(model):
    """Make each image's features depend on the other images of its batch."""
    model.model.multi_modal_projector.register_forward_hook(lambda _, __, features: features + features.mean(0))
    return model


@pytest.mark.thorough
def test_a_model_that_fails_the_self_test_keeps_its_pads_and_refuses_packed_rows():
    plain, processor = image_model("llava")
    plain, model = with_unpadded_copy(mixing_images(plain))
    batch = processed(processor, CHATS)
    with pytest.warns(PadwiseWarning, match="its results differ.*keep their pads"):
        assert torch.allclose(model(**batch).logits, plain(**batch).logits, atol=1e-5)
    with pytest.raises(PadwiseError, match=r"its results differ.*a row of its own"):
        model(**flattened(batch))


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::padwise.PadwiseWarning")
def test_a_faulty_first_batch_is_not_held_against_the_model():
    plain, processor = image_model("llava")
    model, batch = unpad(copy.deepcopy(plain)), labelled(processor, CHATS)
    cut = {name: value[:, :20] if name != "pixel_values" else value for name, value in batch.items()}
    with pytest.raises(ValueError, match="do not match"):
        model(**cut)
    assert_as_alone(model, flattened(batch), alone(plain, processor, CHATS))


@pytest.mark.thorough
def test_the_self_test_leaves_no_trace_under_autocast():
    plain, processor = image_model("gemma3")
    model, batch = unpad(copy.deepcopy(plain)).train(), labelled(processor, CHATS)
    random_state = torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**batch).loss
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(module.training for module in model.modules())
    assert savings(model).slots == batch["input_ids"].numel()
    assert_same_gradients(gradients(model, loss), alone(plain, processor, CHATS)[2], tolerance=0.1)


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", types("gemma3", "qwen3_vl"))
def test_generate_is_as_it_was(model_type):
    plain, model, processor = warmed_up(model_type)
    prompts = processed(processor, CHATS[1:], padding_side="left")
    generate = functools.partial(type(plain).generate, **prompts, max_new_tokens=4, do_sample=False)
    assert torch.equal(generate(model), generate(plain))


@pytest.mark.slow
def test_under_lora_and_torch_compile():
    from peft import LoraConfig, get_peft_model

    plain, processor = image_model("gemma3")
    plain = get_peft_model(plain, LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    model = torch.compile(unpad(copy.deepcopy(plain)), backend="eager")
    for chats in (CHATS, MIXED):
        assert_as_alone(model, labelled(processor, chats), alone(plain, processor, chats))


@pytest.mark.thorough
def test_a_row_that_is_masked_out_leaves_the_others_their_images():
    plain, model, processor = warmed_up("gemma3")
    batch = processed(processor, CHATS[2:])
    batch["attention_mask"][0] = 0
    real = batch["attention_mask"] == 1
    assert difference(model(**batch).logits[real], plain(**processed(processor, CHATS[3:])).logits[0]) < 1e-3
