"""How a model takes positions and labels: measured if it is loaded, read from its source, declared, or unknown."""

import pytest
import torch
from alone import difference, logits_alone
from hub_models import ROBERTA, reference
from tiny import PAD, slow
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    PreTrainedConfig,
    PreTrainedModel,
    RobertaConfig,
    RobertaForCausalLM,
)
from transformers.modeling_outputs import CausalLMOutput
from zoo import tiny_model

from padwise import Collator, Conventions, PadwiseError, TokenSpec, check_batch

ROWS = [[5, 6, 7, 8, 9, 10], [11, 12]]


class SubclassedConfig(RobertaConfig):
    pass


class OwnConfig(PreTrainedConfig):
    model_type = "own"


class OwnModel(PreTrainedModel):
    """Counts positions from 4, and takes labels that are shifted already."""

    config_class = OwnConfig

    def __init__(self):
        super().__init__(OwnConfig(vocab_size=320, is_decoder=True))
        self.embed_tokens, self.places, self.head = nn.Embedding(320, 8), nn.Embedding(64, 8), nn.Linear(8, 320)

    def forward(self, input_ids, attention_mask=None, position_ids=None, labels=None):
        position_ids = torch.arange(input_ids.shape[1]) + 4 if position_ids is None else position_ids
        logits = self.head(self.embed_tokens(input_ids) + self.places(position_ids))
        loss = None if labels is None else nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return CausalLMOutput(loss, logits)


def error_in(model, collator):
    batch = {name: value for name, value in collator([{"input_ids": row} for row in ROWS]).items() if name != "labels"}
    return difference(model(**batch).logits[batch["attention_mask"] == 1], logits_alone(model, ROWS))


def rules_of(report):
    return {each.rule for each in report.findings}


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_subclassed_config_keeps_its_positions(side):
    config = SubclassedConfig(**tiny_model("roberta").config.to_dict())
    model = RobertaForCausalLM(config).eval()
    assert error_in(model, Collator(model, "causal", side)) < 1e-4


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_class_of_one_s_own_is_measured(side):
    model = OwnModel()
    assert error_in(model, Collator(model, "causal", side)) < 1e-6
    assert TokenSpec.load(model).sources["position_offset"] == ("the loaded model",)


@pytest.mark.parametrize(
    ("model_type", "auto_class", "offset", "is_absolute"),
    [
        ("roberta", AutoModelForMaskedLM, 2, True),
        ("nystromformer", AutoModelForMaskedLM, 2, True),
        ("roformer", AutoModelForMaskedLM, 0, False),
        *(slow(name, AutoModelForCausalLM, 0, True) for name in ("gpt2", "opt", "xglm", "biogpt")),
    ],
)
def test_the_source_agrees_with_the_measurement(model_type, auto_class, offset, is_absolute, tmp_path):
    (model := tiny_model(model_type, auto_class)).save_pretrained(tmp_path)
    for spec in map(TokenSpec.load, (model, tmp_path)):
        assert (spec.position_offset, spec.architecture.has_absolute_positions) == (offset, is_absolute)


def test_measuring_needs_no_weights_and_leaves_no_trace():
    model, calls = OwnModel().train(), []
    model.places.register_forward_pre_hook(lambda *_: calls.append(1))
    state = torch.get_rng_state()
    assert TokenSpec.load(model.to("meta")).position_offset == 4
    assert (calls, model.training, torch.equal(state, torch.get_rng_state())) == ([], True, True)


def test_the_label_shift_is_measured(folder):
    model, ids = OwnModel(), [5, 6, 7, 8, 9, 10]
    for labels, is_wrong in (([*ids[1:], -100], False), (ids, True)):
        report = check_batch({"input_ids": [ids], "labels": [labels]}, model, tokenizer=folder)
        assert ("labels-misaligned" in rules_of(report)) == is_wrong


@pytest.mark.thorough
def test_with_only_a_tokenizer_the_model_counts_for_itself():
    model = tiny_model("roberta", AutoModelForMaskedLM)
    assert error_in(model, Collator(reference(ROBERTA), "classify")) < 1e-4
    declared = Conventions(position_offset=2)
    assert error_in(model, Collator(reference(ROBERTA), "causal", "left", conventions=declared)) < 1e-4


def test_a_report_lists_the_rules_that_unknown_conventions_skip(folder):
    ids = [5, 6, 7, 8, 9, 10]
    batch = {"input_ids": [[PAD, *ids]], "attention_mask": [[0] + [1] * 6], "labels": [[-100, -100, *ids[1:]]]}
    rules, tokenizer = {"left-pad-needs-positions", "labels-misaligned"}, folder / "tokenizer.json"
    assert {each.rule for each in check_batch(batch, tokenizer).skipped if "unknown" in each.reason} >= rules
    declared = Conventions(has_absolute_positions=True, shifts_labels=False)
    assert rules_of(check_batch(batch, tokenizer, conventions=declared)) >= rules


@pytest.mark.parametrize("model_type", ["llama", "bart", slow("marian"), slow("trocr"), slow("xlm")])
def test_collator_s_labels_teach_the_next_token_whether_or_not_the_model_shifts(model_type):
    model = tiny_model(model_type, **{"causal": True} if model_type == "xlm" else {})
    logits = torch.cat([logits_alone(model, [row])[:-1] for row in ROWS])
    expected = nn.functional.cross_entropy(logits, torch.tensor([each for row in ROWS for each in row[1:]]))
    batch = Collator(model)([{"input_ids": row} for row in ROWS])
    assert model(**batch).loss.item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("values", [{"position_offset": -1}, {"position_offset": True}, {"shifts_labels": "no"}])
def test_a_convention_of_the_wrong_kind_is_refused(values):
    with pytest.raises(PadwiseError, match=next(iter(values))):
        Conventions(**values)
