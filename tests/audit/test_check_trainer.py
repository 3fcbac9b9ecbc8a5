"""`check_trainer` and `CheckCallback`, on real trainers."""

import random

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers as hf
from hub_models import BERT, reference
from tiny import CHATML, END, EOS, chat, edit, save_weights, slow, thorough
from trainers import CHATS, GOOD, KINDS, PAIRS, make_trainer, replies
from trl_templates import write_llama

from padwise import BatchError, CheckCallback, PadwiseError, PadwiseWarning, check, check_trainer


@pytest.fixture
def trainer_of(folder, tmp_path):
    save_weights(folder, attention_dropout=0.1)

    def make(kind="SFT", data=None, given=None, change=None, **settings):
        auto_class = hf.AutoModelForSequenceClassification if kind == "Reward" else hf.AutoModelForCausalLM
        torch.manual_seed(0)
        model, tokenizer = auto_class.from_pretrained(folder, num_labels=1), hf.AutoTokenizer.from_pretrained(folder)
        if change:
            change(model, tokenizer)
        return make_trainer(kind, model, tokenizer, tmp_path / "out", data, given, **settings)

    return make


def serious(report):
    return [finding.rule for finding in report.findings if finding.severity != "note"]


def random_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("kind", [KINDS[0], *map(thorough, KINDS[1:])])
def test_a_healthy_trainer_passes_and_then_trains_as_it_would_have(kind, trainer_of):
    (unchecked := trainer_of(kind)).train()
    trainer = trainer_of(kind, given={"callbacks": [guard := CheckCallback()]})
    before = random_states()
    report = check_trainer(trainer)
    assert (serious(report), random_states()) == ([], before)
    assert report.compared.references["the chat template"] == report.compared.sequences >= 4
    trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), unchecked.model.state_dict(), rtol=0, atol=0)
    assert guard.reports
    assert not any(map(serious, guard.reports))


def test_a_stream_is_not_used_up(trainer_of):
    class Stream(torch.utils.data.IterableDataset):
        def __init__(self):
            self.left = [[7, 8, 9, EOS], [7, EOS]] * 2

        def __iter__(self):
            while self.left:
                yield {"input_ids": (ids := self.left.pop()), "labels": ids}

    trainer = trainer_of("Trainer", stream := Stream())
    assert check_trainer(trainer).compared.rows == len(stream.left) == 4


def pad_is_turn_end(_, tokenizer):
    tokenizer.pad_token = "<|im_end|>"


def test_one_report_holds_the_batches_and_the_model(trainer_of):
    trainer = trainer_of("Trainer", change=pad_is_turn_end)
    trainer.train_dataset = trainer.train_dataset.remove_columns("labels")
    trainer.data_collator = hf.DataCollatorForLanguageModeling(trainer.processing_class, mlm=False)
    trainer.processing_class.chat_template = trainer.processing_class.chat_template.replace("assistant\n", "user\n")
    assert {"eos-not-trained", "generation-prompt-differs"} <= set(serious(check_trainer(trainer)))


@pytest.mark.parametrize("kind", ["SFT", "DPO", slow("KTO"), "Reward"])
def test_the_length_limit_says_what_it_loses(kind, trainer_of):
    report = check_trainer(trainer_of(kind, max_length=48))
    assert "over-length" in serious(report)
    assert "48 tokens" in next(each for each in report.findings if each.rule == "over-length").message


def test_packing_that_splits_long_texts_loses_nothing(trainer_of):
    trainer = trainer_of(
        "SFT", {"text": ["the user asks " * 9] * 2}, packing=True, packing_strategy="bfd_split", max_length=16
    )
    assert "over-length" not in serious(check_trainer(trainer))


def test_a_collator_that_replaces_the_rows_labels(trainer_of):
    trainer = trainer_of("Trainer", {"input_ids": [[7, 8, 9, 10, EOS]] * 2, "labels": [[-100] * 3 + [10, EOS]] * 2})
    assert serious(check_trainer(trainer)) == []
    trainer.data_collator = hf.DataCollatorForLanguageModeling(trainer.processing_class, mlm=False)
    assert serious(check_trainer(trainer)) == ["labels-overwritten"]


@pytest.mark.thorough
def test_another_models_tokenizer(trainer_of):
    trainer = trainer_of("Trainer", {"input_ids": [[7, 8, 9, 10, EOS]], "labels": [[7, 8, 9, 10, EOS]]})
    assert "wrong-tokenizer" in serious(check_trainer(trainer, tokenizer=reference(BERT)))


@pytest.mark.thorough
def test_a_broken_file_beside_the_weights_hides_no_wrong_tokenizer(trainer_of, folder):
    trainer = trainer_of("Trainer", {"input_ids": [[7, 8, 9, 10, EOS]], "labels": [[7, 8, 9, 10, EOS]]})
    (folder / "generation_config.json").write_text("{")
    assert "wrong-tokenizer" in serious(check_trainer(trainer, tokenizer=reference(BERT)))


@pytest.mark.thorough
def test_batches_are_compared_with_a_given_template(trainer_of, folder):
    template, tokenizer = CHATML.replace("<|im_start|>", "<s><|im_start|>"), hf.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "the user asks"}, {"role": "assistant", "content": "12 apples"}]
    ids = tokenizer.apply_chat_template(chat, chat_template=template)["input_ids"]
    trainer = trainer_of("Trainer", {"input_ids": [ids], "labels": [ids]})
    assert "special-tokens-differ" in serious(check_trainer(trainer))
    assert serious(check_trainer(trainer, chat_template=template)) == []
    trainer.add_callback(guard := CheckCallback(chat_template=template))
    trainer.train()
    assert serious(guard.reports[0]) == []


def test_a_pair_with_the_same_sides(trainer_of):
    [finding] = check_trainer(trainer_of("DPO", PAIRS | {"rejected": replies([*"abc", GOOD[3]])})).findings
    assert (finding.rule, finding.locations[0].excerpt) == ("chosen-equals-rejected", "train_dataset[3]")


def add_tool_token(model, tokenizer):
    tokenizer.add_tokens(["<tool>"])
    model.resize_token_embeddings(len(tokenizer))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("trained", "found"),
    [
        ([], "the embeddings and the output head"),
        (["embed_tokens"], "in the output head"),
        (["embed_tokens", "lm_head"], None),
    ],
)
def test_a_new_token_that_a_lora_leaves_frozen(trainer_of, trained, found):
    lora = {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=trained or None)}
    trainer = trainer_of("SFT", {"messages": [*CHATS, chat("Go", "<tool>")]}, lora, add_tool_token, loss_type="nll")
    report = check_trainer(trainer)
    assert serious(report) == ["adapter-freezes-token"] * bool(found)
    assert not found or found in report.findings[0].message


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("eos", "is_adapter", "found"),
    [("</s>", False, ["turn-end-not-stop"]), ("<|im_end|>", False, []), ("<|im_end|>", True, ["turn-end-not-stop"])],
)
def test_the_model_as_it_will_be_saved_stops_on_what_is_trained(trainer_of, folder, tmp_path, eos, is_adapter, found):
    edit(folder / "generation_config.json", eos_token_id=EOS)
    lora = {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")}
    trainer = trainer_of("Trainer", change=lambda _, tokenizer: setattr(tokenizer, "eos_token", eos), max_steps=1)
    if is_adapter:
        trainer = trainer_of("SFT", given=lora, eos_token=eos, max_steps=1)
    assert sorted(set(serious(check_trainer(trainer)))) == found
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    stops = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "saved").generation_config.eos_token_id
    assert (END not in np.atleast_1d(stops)) == bool(found)


@pytest.mark.parametrize("shift", [0, 1])
def test_a_trainers_own_loss_is_what_is_checked(trainer_of, shift):
    def loss(outputs, labels, **_):
        logits = outputs.logits[:, : labels.shape[1] - shift].transpose(1, 2)
        return torch.nn.functional.cross_entropy(logits, labels[:, shift:], label_smoothing=0.1)

    trainer = trainer_of("Trainer", given={"compute_loss_func": loss})
    assert serious(check_trainer(trainer)) == ["labels-misaligned"] * (not shift)
    assert "forward" not in vars(trainer.model)


def test_prompt_tuning(trainer_of):
    prompt = {"peft_config": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)}
    assert serious(check_trainer(trainer_of("SFT", given=prompt, loss_type="nll"))) == []


def test_the_callback_checks_the_settings_too(trainer_of):
    with pytest.warns(PadwiseWarning, match="over-length: The cut at 48 tokens"):
        trainer_of("SFT", given={"callbacks": [CheckCallback()]}, max_length=48).train()


def test_the_callback_stops_at_a_difference(trainer_of):
    ids = [[7, 8, 9, 10, EOS], [7, 9, 11, EOS]]
    data = {"input_ids": ids, "labels": [[*each[1:], -100] for each in ids]}
    with pytest.raises(BatchError, match="labels-misaligned"):
        trainer_of("Trainer", data, {"callbacks": [CheckCallback()]}).train()


def test_the_callback_stops_at_missing_endings_that_its_first_batch_could_not_show(trainer_of):
    ids = [[7, 8, 9, 10, 11], [7, 9, 11]]
    settings = {"per_device_train_batch_size": 1, "max_steps": 4, "seed": 1}
    with pytest.raises(BatchError, match="eos-not-trained"):
        trainer_of("Trainer", {"input_ids": ids, "labels": ids}, {"callbacks": [CheckCallback()]}, **settings).train()


def test_the_callback_only_warns_of_what_can_be_mended_afterwards(trainer_of, folder):
    edit(folder / "generation_config.json", eos_token_id=EOS)
    with pytest.warns(PadwiseWarning, match="turn-end-not-stop"):
        assert trainer_of("Trainer", given={"callbacks": [CheckCallback()]}).train().global_step == 2


def test_what_cannot_be_checked(trainer_of):
    with pytest.raises(PadwiseError, match="takes a Trainer, not str"):
        check_trainer("model")
    with pytest.raises(PadwiseError, match="fails on its first batches"):
        check_trainer(trainer_of("Trainer", datasets.Dataset.from_dict({"input_ids": ["text"]})))


SETUPS = {
    **{kind: (kind, None, {}) for kind in KINDS},
    "completions": ("SFT", {"prompt": PAIRS["prompt"], "completion": PAIRS["chosen"]}, {}),
    "replies": ("SFT", None, {"assistant_only_loss": True}),
}


def alarms(template, setup, folder):
    """None if the trainer does not accept the template."""
    kind, data, settings = SETUPS[setup]
    auto_class = hf.AutoModelForSequenceClassification if kind == "Reward" else hf.AutoModelForCausalLM
    model, tokenizer = write_llama(folder, template, auto_class=auto_class, num_labels=1)
    length = {} if kind in ("Trainer", "GRPO") else {"max_length": 4096}
    try:
        trainer = make_trainer(kind, model, tokenizer, folder / "out", data, **settings | length)
    except Exception:
        return None
    on_the_files = {finding.rule for finding in check(folder).findings}
    return [
        each for each in check_trainer(trainer).findings if each.severity != "note" and each.rule not in on_the_files
    ]


@pytest.mark.slow
@pytest.mark.parametrize("template", ["llama3", "qwen3", "gemma4_v10_training", "gptoss", "deepseekv3", "phi3"])
def test_healthy_runs_raise_no_alarm(template, tmp_path_factory):
    found = {setup: alarms(template, setup, tmp_path_factory.mktemp("model")) for setup in SETUPS}
    assert sum(each == [] for each in found.values()) >= len(KINDS)
    assert {setup: each for setup, each in found.items() if each} == {}
