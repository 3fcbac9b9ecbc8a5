from contextlib import nullcontext

import pytest
import torch
from hub_models import BERT, GPT2, MODERNBERT, ROBERTA, SMOL, SST2, T5
from tiny import random_model
from transformers import AutoModel, AutoModelForCausalLM

from padwise import ModelError, check, unpad

# The layouts in which each model's results differ from running alone.
DIFFERS = {
    GPT2: {"left", "packed"},
    SMOL: {"packed"},
    BERT: {"left", "no-mask"},
    ROBERTA: {"left+positions", "no-mask"},
    T5: {"no-mask", "packed", "packed+no-cache"},
    MODERNBERT: {"no-mask", "packed", "packed+no-cache"},
    SST2: {"left", "no-mask", "packed", "packed+no-cache"},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DIFFERS)
def test_the_padding_table(name):
    report = check(name, run=True)
    probe = report.to_dict()["probe"]
    assert {layout for layout, outcome in probe.items() if not outcome["ok"]} == DIFFERS[name]
    assert all(probe[layout]["max_diff"] > 0.1 for layout in DIFFERS[name])
    rules = {finding.rule for finding in report.findings}
    assert ("positions-count-pads" in rules) == ("left" in DIFFERS[name])
    assert ("packing-needs-care" in rules) == ("packed" in DIFFERS[name])
    assert report.recipe["pack"].startswith("Do not") == (name == T5)
    assert report.ok


@pytest.mark.parametrize("model_type", ["fnet", "convbert"])
def test_a_model_that_ignores_the_mask_is_an_error(model_type):
    report = check(random_model(model_type, AutoModel, embedding_size=32), run=True)
    assert [f.rule for f in report.findings if f.severity == "error"] == ["padding-changes-output"]
    assert "No padding is safe" in str(report)


def test_a_loaded_model_is_probed_in_float32_and_left_as_it_was(folder):
    for dtype in (torch.bfloat16, torch.float32):
        model = random_model("gpt2", AutoModelForCausalLM).to(dtype).train()
        assert check(model, run=True, tokenizer=folder).probe["collator-left"].ok
        assert model.dtype == dtype
        assert all(module.training for module in model.modules())


def test_without_weights_it_cannot_do_the_job(folder):
    with pytest.raises(ModelError, match="cannot load its weights"):
        check(folder, run=True)
    (folder / "model.safetensors").write_bytes(b"cut short")
    report = check(folder, run=True)
    assert (report.probe, report.findings[0].rule) == (None, "unreadable-file")


def test_the_probe_turns_off_reduced_precision_and_puts_it_back(folder):
    model, seen = random_model("llama", AutoModelForCausalLM), set()
    model.register_forward_hook(lambda *_: seen.add(torch.backends.cuda.matmul.fp32_precision))
    torch.set_float32_matmul_precision("high")
    try:
        check(model, run=True, tokenizer=folder)
        assert (seen, torch.get_float32_matmul_precision()) == ({"ieee"}, "high")
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_unpad_is_advised_only_where_it_works(model_type, folder):
    model = random_model(model_type, AutoModelForCausalLM)
    is_advised = "unpad" in str(check(model, [{"text": "a"}, {"text": "a " * 50}], run=True, tokenizer=folder))
    with nullcontext() if is_advised else pytest.raises(ModelError):
        unpad(model)


def test_an_overflowed_weight_is_not_blamed_on_padding(folder):
    model = random_model("llama", AutoModelForCausalLM)
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    report = check(model, run=True, tokenizer=folder)
    assert [each.rule for each in report.findings if each.severity == "error" and "stop" not in each.rule] == [
        "output-not-a-number"
    ]
    assert "padding-changes-output" in [each.rule for each in report.skipped]
