"""After `unpad`, the loss is that of each sequence alone, whatever is put around the model and whoever counts."""

import copy
from functools import cache, partial
from types import MethodType

import datasets
import peft
import pytest
import torch
import trl
from accelerate.utils import convert_outputs_to_fp32
from alone import difference, logits_alone, padded, with_unpadded_copy
from tiny import EOS, loss_alone, slow, training_arguments, write_chat_model
from transformers import AutoModelForMaskedLM, AutoTokenizer, Trainer, TrainingArguments
from zoo import tiny_model

from padwise import Collator, Generator, PadwiseError, savings, unpad

ROWS = [list(range(10, 21)), [50, 51], list(range(60, 67)), [70, 71, 72]]
EXAMPLES = [{"input_ids": row, "labels": row} for row in ROWS]


@cache
def pair():
    return with_unpadded_copy(tiny_model("llama"))


def left_padded(rows=ROWS):
    batch = padded(rows, "left")
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def packed(rows=ROWS):
    ids = torch.tensor([[each for row in rows for each in row]])
    return {"input_ids": ids, "labels": ids, "position_ids": torch.cat([torch.arange(len(row)) for row in rows])[None]}


def with_own_loss(model):
    """Replaces `forward` as Liger does, with one that calls the backbone and reads the output layer's weights."""

    def forward(self, input_ids=None, attention_mask=None, labels=None, position_ids=None, **_):
        states = self.model(input_ids, attention_mask, position_ids).last_hidden_state
        logits = states[:, :-1] @ self.lm_head.weight.T
        return {"loss": torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())}

    model.forward = MethodType(forward, model)
    return model


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))


def replaced_under_lora(model):
    with_own_loss(model.get_base_model())
    return model


@pytest.mark.parametrize(
    "prepare",
    [
        lambda: pair()[1],
        lambda: with_own_loss(copy.deepcopy(pair()[1])),
        lambda: with_lora(with_own_loss(copy.deepcopy(pair()[1]))),
        slow(lambda: replaced_under_lora(unpad(with_lora(tiny_model("llama"))))),
    ],
)
def test_no_label_is_predicted_from_a_pad_or_a_neighbour(prepare):
    model, expected = prepare(), loss_alone(pair()[0], EXAMPLES)
    for make in (left_padded, packed):
        batch = make()
        assert model(**batch)["loss"].item() == pytest.approx(expected, rel=1e-5)
        assert torch.equal(batch["labels"], make()["labels"])
    with pytest.raises(PadwiseError, match="labels on its pads"):
        model(**padded(ROWS), labels=padded(ROWS)["input_ids"])


@pytest.mark.slow
def test_a_decoder_that_does_not_shift_its_labels_keeps_each_first_one():
    plain, model = with_unpadded_copy(tiny_model("whisper"))
    alone = sum(len(row) * plain(input_ids=torch.tensor([row]), labels=torch.tensor([row])).loss for row in ROWS)
    for batch in (left_padded(), packed()):
        assert model(**batch).loss.item() == pytest.approx(alone.item() / sum(map(len, ROWS)), abs=1e-4)


def test_an_encoders_labels_on_pads_are_refused():
    with pytest.raises(PadwiseError, match="labels on its pads"):
        unpad(tiny_model("bert", AutoModelForMaskedLM))(**padded(ROWS), labels=padded(ROWS)["input_ids"])


def test_a_count_of_labels_is_mended_or_refused():
    (plain, model), batch = pair(), left_padded()
    count = (batch["labels"][:, 1:] != -100).sum()
    assert model(**batch, num_items_in_batch=count).loss.item() == pytest.approx(loss_alone(plain, EXAMPLES))
    with pytest.raises(PadwiseError, match="before counting"):
        model(**batch, num_items_in_batch=2 * count)


def test_a_replaced_forward_below_the_head_leaks_nothing():
    plain, model = with_unpadded_copy(tiny_model("lfm2"))
    for module in (model.model, model.model.layers[0].conv):
        module.forward = MethodType(type(module).forward, module)
    with pytest.raises(PadwiseError, match=r"was replaced.*unpad\(model\) again"):
        model(**packed())
    assert difference(unpad(model)(**packed()).logits[0], logits_alone(plain, ROWS)) < 1e-4


def doubled(forward, /, *args, **kwargs):
    output = forward(*args, **kwargs)
    output[next(iter(output))] = 2 * output[0]
    return output


@pytest.mark.slow
@pytest.mark.parametrize("part", ["", "model"])
@pytest.mark.parametrize("wraps_ours", [False, True])
@pytest.mark.filterwarnings("ignore:.*runs on padded")
def test_a_replaced_forward_outlasts_a_second_unpad_and_reaches_the_engines(part, wraps_ours):
    plain, model = with_unpadded_copy(tiny_model("llama"))
    module, expected = model.get_submodule(part), 2 * logits_alone(plain, ROWS)
    module.forward = partial(doubled, module.forward if wraps_ours else MethodType(type(module).forward, module))
    (done,) = Generator(unpad(model), tuned=False).generate(ROWS[:1], 1, logprobs=0)
    assert done.logprobs == pytest.approx([expected[len(ROWS[0]) - 1].log_softmax(0).max().item()], abs=1e-4)
    model.set_attn_implementation("eager")
    assert difference(unpad(model)(**packed() | {"labels": None}).logits[0], expected) < 1e-4


@pytest.mark.slow
def test_a_second_unpad_under_accelerates_mixed_precision():
    plain, model = with_unpadded_copy(tiny_model("llama"))
    model.forward = MethodType(convert_outputs_to_fp32(model.forward.__func__), model)
    model.set_attn_implementation("eager")
    assert difference(unpad(model)(**packed()).logits[0], logits_alone(plain, ROWS)) < 1e-4


def test_data_parallel_is_refused():
    with pytest.raises(PadwiseError, match="torchrun"):
        pair()[1]._replicate_for_data_parallel()(**packed())


@pytest.mark.parametrize(
    "kind", [peft.PromptTuningConfig, slow(peft.PrefixTuningConfig), slow(peft.PromptEncoderConfig)]
)
@pytest.mark.filterwarnings("ignore:Position ids")
def test_a_prompt_that_is_added_afterwards_takes_padded_batches_only(kind):
    def tuned(model):
        torch.manual_seed(0)
        return peft.get_peft_model(copy.deepcopy(model), kind(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()

    plain, model = map(tuned, pair())
    for call in (model, model.forward, copy.deepcopy(model)):
        with pytest.raises(PadwiseError, match="Prompt tuning"):
            call(**packed())
    losses = [plain(input_ids=torch.tensor([row]), labels=torch.tensor([row])).loss.item() for row in ROWS]
    counts = [len(row) - (kind is peft.PrefixTuningConfig) for row in ROWS]  # A prompt predicts the first token.
    expected = sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
    assert model(**left_padded()).loss.item() == pytest.approx(expected, rel=1e-4)
    assert bool(savings(model).slots) == (kind is not peft.PrefixTuningConfig)  # A prefix is a cache, so pads are kept.


@pytest.mark.parametrize("layout", [left_padded, packed])
@pytest.mark.parametrize("kind", ["Trainer", slow("SFTTrainer"), slow("SFTTrainer with LoRA")])
def test_trainers_count_the_labels_of_a_whole_step(kind, layout, tmp_path):
    def collate(rows):
        return layout([row["input_ids"] for row in rows])

    model, step = copy.deepcopy(pair()[1]), {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    if kind == "Trainer":
        trainer = Trainer(
            model, training_arguments(TrainingArguments, tmp_path, max_steps=1, **step), collate, EXAMPLES
        )
    else:
        step["dataset_kwargs"] = {"skip_prepare_dataset": True}
        trainer = trl.SFTTrainer(
            model,
            training_arguments(trl.SFTConfig, tmp_path, max_steps=1, **step),
            collate,
            datasets.Dataset.from_list(EXAMPLES),
            processing_class=AutoTokenizer.from_pretrained(write_chat_model(tmp_path / "model")),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if "LoRA" in kind else None,
        )
    assert trainer.train().training_loss == pytest.approx(loss_alone(pair()[0], EXAMPLES), rel=1e-4)


@pytest.mark.parametrize("width", [None, 32])
def test_trainer_counts_a_flat_batchs_tokens_when_the_pad_is_the_eos(width, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(write_chat_model(tmp_path / "model"), pad_token="</s>")
    model, rows = copy.deepcopy(pair()[1]), [{"input_ids": [*row, EOS]} for row in ROWS]
    arguments = training_arguments(
        TrainingArguments, tmp_path, max_steps=1, include_num_input_tokens_seen="non_padding"
    )
    collate = Collator(model, flat=True, pad_to=width, tokenizer=tokenizer)
    trainer = Trainer(model, arguments, collate, rows, processing_class=tokenizer)
    loss = trainer.train().training_loss
    assert trainer.state.num_input_tokens_seen == sum(len(row["input_ids"]) for row in rows)
    assert loss == pytest.approx(loss_alone(pair()[0], [row | {"labels": row["input_ids"]} for row in rows]), rel=1e-4)


def test_trainer_counts_the_tokens_under_a_mask_that_numbers_its_sequences(tmp_path):
    def collate(_):
        mask = torch.tensor([[number for number, row in enumerate(ROWS, 1) for _ in row]])
        return {"input_ids": packed()["input_ids"], "labels": packed()["labels"], "attention_mask": mask}

    settings = {"max_steps": 1, "include_num_input_tokens_seen": "non_padding"}
    trainer = Trainer(
        copy.deepcopy(pair()[1]), training_arguments(TrainingArguments, tmp_path, **settings), collate, EXAMPLES
    )
    assert trainer.train().training_loss == pytest.approx(loss_alone(pair()[0], EXAMPLES), rel=1e-4)
    assert trainer.state.num_input_tokens_seen == sum(map(len, ROWS))


@pytest.mark.slow
def test_pads_that_fill_a_flat_row_do_not_count_in_the_experts_balance():
    model = unpad(tiny_model("mixtral"))
    batches = (Collator(model, flat=True, pad_to=width)(EXAMPLES) for width in (None, 48))
    expected, found = (model(**batch, output_router_logits=True).aux_loss.item() for batch in batches)
    assert found == pytest.approx(expected, rel=1e-5)
    logits = model(**packed([ROWS[0], [7]]), output_router_logits=True).logits[0, -1:]  # which is no pad
    assert difference(logits, logits_alone(model, [[7]])) < 1e-4
