"""Unchanged trainers log the same losses and gradient norms with `unpad` as without it."""

import copy
import inspect
import json
from pathlib import Path

import commands
import datasets
import peft
import pytest
import torch
import trl
from alone import padded, tokens_through_first_mlp, with_unpadded_copy
from hub_models import FLAN_T5
from image_models import image_model, picture
from tiny import EOS, PAD, chat, ours, slow, training_arguments, write_chat_model
from torch.utils.flop_counter import FlopCounterMode
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    DataCollatorWithPadding,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.modeling_layers import GenericForSequenceClassification
from zoo import tiny_model

import padwise

PROMPTS = [chat("the user asks " * (1 + n % 3) + str(n)) for n in range(8)]
GOOD, BAD = (
    [[{"role": "assistant", "content": text * (1 + n % kinds)}] for n in range(8)]
    for text, kinds in (("the assistant answers ", 2), ("12 apples ", 4))
)
PAIRS = {"prompt": PROMPTS, "chosen": GOOD, "rejected": BAD}
DATA = {
    "SFT": {"prompt": PROMPTS, "completion": BAD},
    "DPO": PAIRS,
    "KTO": {"prompt": PROMPTS, "completion": GOOD[:4] + BAD[4:], "label": [True] * 4 + [False] * 4},
    "Reward": PAIRS,
    "GRPO": {"prompt": PROMPTS},
}
STEPS = {"max_steps": 2, "per_device_train_batch_size": 4, "logging_steps": 1, "learning_rate": 1e-3}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return AutoTokenizer.from_pretrained(write_chat_model(tmp_path_factory.mktemp("trainers") / "model"))


def trl_trainer(kind, model, tokenizer, folder, **given):
    settings = {}
    if kind in ("DPO", "KTO") and "peft_config" not in given:
        given["ref_model"] = copy.deepcopy(model)
    if kind == "GRPO":
        given["reward_funcs"] = lambda completion_ids, **_: [float(sum(ids) % 7) for ids in completion_ids]
        settings = {"num_generations": 2, "max_completion_length": 6}
    arguments = training_arguments(getattr(trl, f"{kind}Config"), folder, **STEPS, **settings)
    dataset = datasets.Dataset.from_dict(DATA[kind])
    return getattr(trl, f"{kind}Trainer")(
        model, args=arguments, train_dataset=dataset, processing_class=tokenizer, **given
    )


def train(trainer):
    trainer.train()
    return [log[name] for log in trainer.state.log_history[:2] for name in ("loss", "grad_norm")]


def for_chats(model_type, auto_class=AutoModelForCausalLM, **settings):
    return tiny_model(model_type, auto_class, pad_token_id=PAD, eos_token_id=EOS, **settings)


@pytest.mark.parametrize(
    ("kind", "model_type"),
    [
        (kind, name) if (kind, name) == ("DPO", "llama") else slow(kind, name)
        for kind in DATA
        for name in ("llama", "qwen3_5_text", "lfm2")
    ],
)
def test_trls_trainers(kind, model_type, tokenizer, tmp_path):
    plain = for_chats(model_type)
    if kind == "Reward":  # as transformers makes one for those families that have it
        family = next(each for each in type(plain).__mro__ if each.__name__.endswith("PreTrainedModel"))
        plain.config.num_labels = 1
        plain = type("ModelForSequenceClassification", (GenericForSequenceClassification, family), {})(plain.config)
    model = padwise.unpad(copy.deepcopy(plain))
    expected = train(trl_trainer(kind, plain, tokenizer, tmp_path))
    trainer = trl_trainer(kind, model, tokenizer, tmp_path)
    seen = tokens_through_first_mlp(model)
    assert train(trainer) == pytest.approx(expected, rel=1e-3, abs=1e-6)
    saved = padwise.savings(model)
    assert saved.computed_tokens < saved.real_tokens < saved.slots
    if kind != "GRPO":  # which also generates
        assert sum(seen) <= 2 * saved.computed_tokens  # once more, under gradient checkpointing


def test_trls_fused_head_scores_only_the_trained_tokens():
    batch = padded([[10, 11, 12, 13], [10, 11, 14], [15, 16]])
    batch["labels"] = batch["input_ids"].masked_fill((batch["input_ids"] < 12) | (batch["input_ids"] == 15), -100)
    outputs, products = [], []
    for model in with_unpadded_copy(tiny_model("llama")):
        trl.trainer.utils.add_fused_lm_head(model, outputs=("log_probs", "entropy"))
        with FlopCounterMode(display=False) as counter:
            outputs.append(model(**batch, fused_lm_head=True))
        products.append(
            counter.get_flop_counts()["LlamaForCausalLM"][torch.ops.aten.mm]
            - counter.get_flop_counts()["LlamaForCausalLM.model"][torch.ops.aten.mm]
        )
    torch.testing.assert_close(dict(outputs[1]), dict(outputs[0]))
    assert products[1] / products[0] == 4 / 9


@pytest.mark.slow
def test_unpad_may_come_after_the_trainer(tokenizer, tmp_path):
    plain, late = (trl_trainer("SFT", for_chats("llama"), tokenizer, tmp_path) for _ in range(2))
    padwise.unpad(late.model)
    assert train(late) == pytest.approx(train(plain), rel=1e-3)


def test_a_copy_made_under_mixed_precision_runs_its_own_weights(tokenizer, tmp_path, recwarn):
    model, batch = padwise.unpad(for_chats("gpt2")), padded([[10, 11, 12], [13]])
    trainer = Trainer(
        model,
        training_arguments(TrainingArguments, tmp_path, bf16=True, max_steps=1),
        train_dataset=[{"input_ids": [5, 6], "labels": [5, 6]}],
    )
    trainer.train()
    padwise.Collator(model, "generate", tokenizer=tokenizer)([{"input_ids": [5, 6]}, {"input_ids": [7]}])
    assert ours(recwarn) == []  # neither dropout nor autocast is taken for an effect of pads
    twin = copy.deepcopy(model).eval()
    expected = twin(**batch).logits
    model.transformer.ln_f.weight.data.zero_()
    assert torch.equal(twin(**batch).logits, expected)
    assert "labels" in inspect.signature(twin.forward).parameters
    assert trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)(**batch).logits.shape == expected.shape


@pytest.mark.slow
def test_dpo_with_lora(tokenizer, tmp_path):
    def losses(model):
        return train(
            trl_trainer("DPO", model, tokenizer, tmp_path, peft_config=peft.LoraConfig(target_modules="all-linear"))
        )

    assert losses(padwise.unpad(for_chats("lfm2"))) == pytest.approx(losses(for_chats("lfm2")), rel=1e-3)


@pytest.mark.thorough
def test_a_bert_classifier_in_trainer_and_the_savings_in_its_logs(tokenizer, tmp_path):
    rows = [{"input_ids": list(range(10, 14 + 3 * n)), "label": n % 2} for n in range(8)]
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    reported = []

    class Reporter(TrainerCallback):
        def on_log(self, *_, logs, **__):
            reported.append(dict(logs))

    def trainer(prepare):
        model = prepare(for_chats("bert", AutoModelForSequenceClassification, **no_dropout))
        arguments = training_arguments(TrainingArguments, tmp_path, **STEPS)
        return Trainer(model, arguments, DataCollatorWithPadding(tokenizer), rows, callbacks=[Reporter()])

    expected, unpadded = train(trainer(lambda model: model)), trainer(padwise.unpad)
    padwise.log_savings(unpadded)
    seen, tokens = tokens_through_first_mlp(unpadded.model), sum(len(row["input_ids"]) for row in rows)
    assert train(unpadded) == pytest.approx(expected, rel=1e-3)
    assert sum(seen) == tokens
    for log in (reported[-1], unpadded.state.log_history[1]):
        assert log["unpad/computed_tokens"] == log["unpad/real_tokens"] == tokens < log["unpad/slots"]


@pytest.mark.slow
def test_trainer_hands_a_recurrent_model_the_boundaries_of_packed_rows(tokenizer, tmp_path):
    def loss(rows):
        model = padwise.unpad(for_chats("mamba2"))
        arguments = training_arguments(TrainingArguments, tmp_path, max_steps=1)
        collate = padwise.Collator(model, flat=True, tokenizer=tokenizer)
        return Trainer(model, arguments, collate, datasets.Dataset.from_list(rows)).train().training_loss

    packed = [{"input_ids": [5, 6, 7, 8, 9], "position_ids": [0, 1, 2, 0, 1]}]
    assert loss(packed) == pytest.approx(loss([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}]))


@pytest.mark.slow
def test_ddp_and_fsdp2(tmp_path):
    commands.torchrun(Path(__file__).with_name("sharded.py"), tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert "already sharded" in results.pop("refusal")
    assert len(results) == 4
    for name, (found, expected) in results.items():
        assert found == pytest.approx(expected, rel=1e-3 if "ddp" in name else 0.03), name


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trls_trainers_on_images(kind, tmp_path):
    plain, processor = image_model("idefics3")
    rows = datasets.Dataset.from_dict(DATA[kind] | {"images": [[picture(n % 3)] for n in range(8)]})

    def logs(model):
        arguments = training_arguments(
            getattr(trl, f"{kind}Config"), tmp_path, **STEPS | {"per_device_train_batch_size": 2}
        )
        given = {"ref_model": copy.deepcopy(model)} if kind == "DPO" else {}
        return train(
            getattr(trl, f"{kind}Trainer")(
                model, args=arguments, train_dataset=rows, processing_class=processor, **given
            )
        )

    model = padwise.unpad(copy.deepcopy(plain))
    assert logs(model) == pytest.approx(logs(plain), rel=2e-3)
    saved = padwise.savings(model)
    assert saved.computed_tokens < (saved.real_tokens if kind == "DPO" else saved.slots)


@pytest.mark.slow
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_seq2seq_trainer(smoothing, tmp_path):
    tokenizer, plain = (
        AutoTokenizer.from_pretrained(FLAN_T5),
        AutoModelForSeq2SeqLM.from_pretrained(FLAN_T5, dropout_rate=0.0),
    )
    rows = [
        tokenizer(ask[0]["content"], text_target=reply[0]["content"]) for ask, reply in zip(PROMPTS, BAD, strict=True)
    ]

    def logs(model):
        arguments = training_arguments(Seq2SeqTrainingArguments, tmp_path, label_smoothing_factor=smoothing, **STEPS)
        return train(Seq2SeqTrainer(model, arguments, DataCollatorForSeq2Seq(tokenizer, model), rows))

    model = padwise.unpad(copy.deepcopy(plain))
    assert logs(model) == pytest.approx(logs(plain), rel=1e-3)
    tokens = sum(len(row["input_ids"]) + len(row["labels"]) for row in rows)
    assert tokens <= padwise.savings(model).computed_tokens < tokens + len(rows)  # A shorter row holds its EOS too.
