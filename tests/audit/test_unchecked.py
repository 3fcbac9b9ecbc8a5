"""A check of batches passes only on what it looked at."""

from contextlib import nullcontext

import pytest
import torch
import transformers as hf
from tiny import BOS, EOS, PAD, edit, save_weights, write_rows
from trainers import make_trainer

from padwise import BatchError, CheckCallback, check, check_batch, check_trainer

IDS = [[BOS, 7, 8, 9, EOS]]


def last_line(report):
    return str(report).splitlines()[-1]


def errors(report):
    return [finding.rule for finding in report.findings if finding.severity == "error"]


def break_template(folder):
    (folder / "chat_template.jinja").write_text("{{ raise_exception('no') }}")
    edit(folder / "tokenizer_config.json", chat_template=None)


@pytest.fixture
def trainer_of(folder, tmp_path):
    def make(data=None, given=None, **settings):
        save_weights(folder)
        model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)
        return make_trainer("Trainer", model, tokenizer, tmp_path / "out", data, given, **settings)

    return make


def test_a_batch_with_no_reference_is_no_pass(folder):
    break_template(folder)
    report = check_batch(batch := {"input_ids": IDS, "labels": IDS}, folder)
    assert errors(report) == ["unchecked-batch"]
    assert last_line(report).endswith("Left unchecked: the sequences' special tokens.")
    assert check_batch(batch, folder, ignore="unchecked-batch").ok


def test_a_batch_of_pads_is_no_pass(folder):
    report = check_batch({"input_ids": [[PAD] * 3], "attention_mask": [[0] * 3]}, folder)
    assert (report.compared.sequences, errors(report)) == (0, ["unchecked-batch"])


def test_tokenized_rows_with_no_reference_are_no_pass(folder, tmp_path):
    break_template(folder)
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": IDS[0]}])
    assert "unchecked-batch" in errors(check(folder, rows, ignore=["template-fails"]))


def test_a_mask_that_cannot_be_read_passes_only_if_it_is_run(folder):
    model, sees = save_weights(folder), torch.ones(5, 5, dtype=torch.bool).tril()
    sees[3:, 2] = False
    batch = {"input_ids": torch.tensor(IDS), "attention_mask": sees[None, None]}
    assert last_line(check_batch(batch, model, tokenizer=folder)).endswith("Left unchecked: the attention mask.")
    assert errors(check_batch(batch, model, tokenizer=folder, run=True)) == ["differs-from-alone"]


def test_a_trainer_with_no_reference_is_no_pass(trainer_of, folder):
    break_template(folder)
    trainer = trainer_of({"input_ids": IDS, "labels": IDS}, {"callbacks": [CheckCallback()]})
    assert errors(check_trainer(trainer, ignore="template-fails")) == ["unchecked-batch"]
    with pytest.raises(BatchError, match="unchecked-batch"):
        trainer.train()


def test_a_tokenizer_that_once_split_special_tokens_is_still_compared_with(trainer_of):
    trainer = trainer_of()
    trainer.processing_class("<|im_end|>", split_special_tokens=True)
    report = check_trainer(trainer)
    assert (report.ok, report.compared.references) == (True, {"the chat template": 4})


@pytest.mark.thorough
@pytest.mark.parametrize(("shift", "found"), [(1, None), (0, "labels-misaligned")])
def test_the_callback_reads_labels_that_the_model_is_not_given(trainer_of, shift, found):
    def loss(outputs, labels, **_):
        logits = outputs.logits[:, : labels.shape[1] - shift].transpose(1, 2)
        return torch.nn.functional.cross_entropy(logits, labels[:, shift:], label_smoothing=0.1)

    trainer = trainer_of(given={"compute_loss_func": loss, "callbacks": [guard := CheckCallback()]})
    if found:
        with pytest.raises(BatchError, match=found):
            trainer.train()
        assert trainer.state.global_step == 0
    else:
        trainer.train()
        assert [report.compared.losses.total() for report in guard.reports] == [2, 2]


def test_labels_that_nothing_shows_are_no_pass(trainer_of):
    def loss(model, inputs, **_):
        return model(inputs["input_ids"], output_hidden_states=True).hidden_states[1].sum()

    trainer = trainer_of({"input_ids": IDS}, {"callbacks": [CheckCallback()]})
    trainer.compute_loss = loss
    assert last_line(check_trainer(trainer)).endswith("Left unchecked: the labels.")
    with pytest.raises(BatchError, match="unchecked-labels"):
        trainer.train()


def test_a_callback_that_sees_no_batch_stops_the_run(trainer_of):
    def loss(model, inputs, **_):
        return model(inputs_embeds=model.get_input_embeddings()(inputs["input_ids"]), labels=inputs["labels"]).loss

    trainer = trainer_of(given={"callbacks": [CheckCallback()]})
    trainer.compute_loss = loss
    with pytest.raises(BatchError, match="could check nothing"):
        trainer.train()
    assert trainer.state.global_step == 0


def cross_entropy(logits, labels, shift):
    return torch.nn.functional.cross_entropy(logits[:, : labels.shape[1] - shift].transpose(1, 2), labels[:, shift:])


def assert_both_find(rules, trainer):
    assert errors(check_trainer(trainer)) == rules
    trainer.add_callback(guard := CheckCallback())
    with pytest.raises(BatchError) if rules else nullcontext():
        trainer.train()
    assert errors(guard.reports[0]) == rules


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("loss", "rules"),
    [
        (lambda outputs, labels: cross_entropy(outputs.logits, labels, 1), []),
        (lambda outputs, labels: cross_entropy(outputs.logits, labels, 0), ["labels-misaligned"]),
        (lambda outputs, labels: outputs.loss + outputs.logits.logsumexp(2).square().mean(), []),
    ],
)
def test_a_loss_that_replaces_the_model_s_is_the_one_checked(loss, rules, trainer_of):
    trainer = trainer_of()
    trainer.compute_loss = lambda model, inputs, **_: loss(model(**inputs), inputs["labels"])
    assert_both_find(rules, trainer)


@pytest.mark.thorough
@pytest.mark.parametrize(("shift", "rules"), [(1, []), (0, ["labels-misaligned"])])
def test_a_model_inside_a_module_of_the_user_s_is_checked(shift, rules, folder, tmp_path):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = hf.AutoModelForCausalLM.from_pretrained(folder)

        def forward(self, input_ids, attention_mask, labels):
            return {"loss": cross_entropy(self.inner(input_ids, attention_mask).logits, labels, shift)}

    save_weights(folder)
    assert_both_find(rules, make_trainer("Trainer", Wrapper(), hf.AutoTokenizer.from_pretrained(folder), tmp_path))


@pytest.mark.slow
def test_the_callback_checks_a_compiled_model(trainer_of):
    assert_both_find([], trainer_of(torch_compile=True, torch_compile_backend="eager"))
