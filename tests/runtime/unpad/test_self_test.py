"""The self-test reaches the same verdict however a model was loaded."""

import copy

import pytest
import torch
from alone import difference, logits_alone, padded
from tiny import random_model, slow
from transformers import AutoModel, AutoModelForMaskedLM
from zoo import tiny_model

from padwise import ModelError, savings, unpad

ROWS = [list(range(10, 29)), [*range(10, 20), 50, 51], [60, 61]]


def assert_right(model, plain):
    batch = padded(ROWS)
    assert difference(model(**batch).logits[batch["attention_mask"] == 1], logits_alone(plain, ROWS)) < 1e-4


def blank(model, value):
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data.fill_(value)
    return model


@pytest.mark.parametrize("value", [0.0, slow(float("nan")), slow(3e30)])
@pytest.mark.parametrize("model_type", ["bert", "llama", slow("lfm2")])
def test_weights_that_come_later(model_type, value):
    plain = tiny_model(model_type, AutoModelForMaskedLM) if model_type == "bert" else tiny_model(model_type)
    model = blank(plain, value)
    weights = list(model.parameters())
    assert all(own is each for own, each in zip(weights, unpad(model).parameters(), strict=True))
    model.load_state_dict(plain.state_dict())
    assert_right(model, plain)
    assert (savings(model).computed_tokens < savings(model).real_tokens) == (model_type != "bert")


@pytest.mark.slow
def test_blank_weights_hide_no_leak():
    with pytest.raises(ModelError, match="mixes neighbouring"):
        unpad(blank(random_model("mobilebert", AutoModel, embedding_size=16), 0.0))


@pytest.mark.slow
def test_a_rank_that_fsdp_leaves_on_the_meta_device(monkeypatch, tmp_path):
    plain = tiny_model("llama")
    for name in ("ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING"):
        monkeypatch.setenv(name, "true")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = unpad(copy.deepcopy(plain).to("meta"))
    finally:
        torch.distributed.destroy_process_group()
    assert all(weight.is_meta for weight in model.parameters())
    model.to_empty(device="cpu").load_state_dict(plain.state_dict())
    model.model.rotary_emb = plain.model.rotary_emb
    assert_right(model, plain)


@pytest.mark.thorough
@pytest.mark.parametrize("attention", ["flash_attention_2", slow("flex_attention")])
@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss", slow("llama")])
def test_a_model_that_was_loaded_for_a_gpus_attention(model_type, attention):
    plain = tiny_model(model_type, **({"attn_logit_softcapping": 0.05} if model_type == "gemma2" else {}))
    plain.set_attn_implementation("eager")
    model = copy.deepcopy(plain)
    model.config._attn_implementation = attention  # as loading leaves it, where the kernel is installed
    assert_right(unpad(model), plain)
    assert model.config._attn_implementation.endswith("eager") == (model_type != "llama")


def test_a_refused_model_keeps_its_flash_attention():
    model = tiny_model("esm", AutoModelForMaskedLM, token_dropout=True, vocab_size=320, mask_token_id=3)
    model.config._attn_implementation = "flash_attention_2"
    with pytest.raises(ModelError, match="results differ"):
        unpad(model)
    assert model.config._attn_implementation == "flash_attention_2"
