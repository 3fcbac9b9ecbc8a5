"""A stock Trainer gives a padwise collator the masks and boundaries of its rows."""

import pickle
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
from datasets import Dataset
from tiny import loss_alone, save_weights, slow, training_arguments
from transformers import (
    AutoModelForCausalLM,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

from padwise import Collator, PadwiseError, unpad

IDS = [11, 12, 13, 14, 15, 16]
ANSWER = [{"input_ids": IDS, "labels": [-100] * 4 + IDS[4:]}]
APART = [{"input_ids": ids, "labels": ids} for ids in (IDS[:2], IDS[2:])]
ROWS = {
    "completion_mask": ([0, 0, 0, 0, 1, 1], ANSWER),
    "assistant_masks": ([0, 0, 0, 0, 1, 1], ANSWER),
    "loss_mask": ([0, 0, 0, 0, 1, 1], ANSWER),
    "seq_lengths": ([2, 4], APART),
    "seq_idx": ([0, 0, 1, 1, 1, 1], APART),
}
KINDS = {
    "table": Dataset.from_list,
    "stream": lambda rows: Dataset.from_list(rows).to_iterable_dataset(),
    "list": list,
}


@pytest.fixture
def model(folder):
    save_weights(folder)
    return AutoModelForCausalLM.from_pretrained(folder)


def trainer_of(model, tmp_path, collate, rows, kind=Trainer, arguments=TrainingArguments):
    settings = training_arguments(arguments, tmp_path / "run", max_steps=1, learning_rate=0.0)
    return kind(model, settings, data_collator=collate, train_dataset=rows)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("column", "kind"),
    [
        (column, kind)
        if (column, kind) in (("completion_mask", "table"), ("seq_lengths", "list"))
        else slow(column, kind)
        for column in ROWS
        for kind in KINDS
    ],
)
def test_the_loss_is_that_of_the_sequences_alone(model, tmp_path, column, kind):
    values, alone = ROWS[column]
    expected = pytest.approx(loss_alone(model, alone), abs=1e-4)
    rows = KINDS[kind]([{"input_ids": IDS, column: values, "text": "a", "scores": [0.5]}])
    if alone is APART:
        with pytest.raises(PadwiseError, match="would see each other"):
            trainer_of(model, tmp_path, Collator(model), rows).train()
        unpad(model)
    trainer = trainer_of(model, tmp_path, Collator(model), rows)
    assert trainer.train().training_loss == expected
    assert trainer.evaluate(rows)["eval_loss"] == expected


def test_through_a_wrapper_and_for_no_other_collator(model, tmp_path):
    collate, rows = Collator(model), Dataset.from_list([{"input_ids": IDS, "completion_mask": [0, 0, 0, 0, 1, 1]}])

    class Wrapper:
        def __init__(self):
            self.inner = collate

        def __call__(self, examples):
            return self.inner(examples)

    trainer = trainer_of(model, tmp_path, collate, rows, Seq2SeqTrainer, Seq2SeqTrainingArguments)

    class Shared:
        inner = collate

        def __call__(self, examples):
            return self.inner(examples)

    @dataclass(slots=True)
    class Slotted:
        by_split: dict

        def __call__(self, examples):
            return self.by_split["train"](examples)

    class Closed:
        def __call__(self, examples):
            return collate(examples)

    settings = SimpleNamespace(collators=[collate])
    functions = (
        lambda examples: collate(examples[:1]),
        lambda examples: settings.collators[0](examples[:1]),
        lambda examples: Collator(model)(examples[:1]),
        lambda examples, *, inner=collate: inner(examples),
    )
    objects = (Wrapper(), Shared(), Slotted({"train": collate}), Closed())
    for wrapped in (collate, partial(collate), collate.__call__, *functions, *objects):
        trainer.data_collator = wrapped
        assert next(iter(trainer.get_train_dataloader()))["labels"].tolist() == [ANSWER[0]["labels"]]
    for other in (default_data_collator, lambda examples: default_data_collator(examples, trainer.args and "pt")):
        trainer.data_collator = other
        assert list(next(iter(trainer.get_train_dataloader()))) == ["input_ids"]


@pytest.mark.parametrize("kind", ["table", slow("stream"), slow("list")])
def test_a_loss_mask_under_another_name_is_refused_unless_the_labels_follow_it(model, tmp_path, kind):
    row = {"input_ids": IDS, "response_mask": [0, 0, 0, 0, 1, 1]}
    for unmasked in (row, row | {"labels": [-100, *IDS[1:]]}):
        trainer = trainer_of(model, tmp_path, Collator(model), KINDS[kind]([unmasked]))
        with pytest.raises(PadwiseError, match=r"'response_mask'.*rename it to 'completion_mask'"):
            next(iter(trainer.get_train_dataloader()))
    trainer = trainer_of(model, tmp_path, Collator(model), KINDS[kind]([row | ANSWER[0]]))
    assert next(iter(trainer.get_train_dataloader()))["labels"].tolist() == [ANSWER[0]["labels"]]


@pytest.mark.slow
def test_under_sft_trainer(model, tmp_path):
    from trl import SFTConfig, SFTTrainer

    row = {"input_ids": [*IDS, 0], "attention_mask": [1] * 6 + [0], "completion_mask": [0, 0, 0, 0, 1, 1, 1]}
    trainer = trainer_of(model, tmp_path, Collator(model), Dataset.from_list([row]), SFTTrainer, SFTConfig)
    assert next(iter(trainer.get_train_dataloader()))["labels"].tolist() == [ANSWER[0]["labels"]]


@pytest.mark.slow
def test_a_collator_that_is_unpickled_before_trainer_is_imported(model, folder, tmp_path):
    (tmp_path / "collator").write_bytes(pickle.dumps(Collator(model)))
    script = f"""
import pickle, sys, transformers
collate = pickle.load(open("collator", "rb"))
assert "transformers.trainer" not in sys.modules
model = transformers.AutoModelForCausalLM.from_pretrained({str(folder)!r})
rows = [{{"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}}]
trainer = transformers.Trainer(model, data_collator=collate, train_dataset=rows)
print(next(iter(trainer.get_train_dataloader()))["labels"].tolist())
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.stdout.strip() == "[[-100, -100, 7]]", result.stderr


def test_a_packed_row_that_a_trainer_has_cut_is_refused_with_the_cause(model):
    with pytest.raises(PadwiseError, match=r"4 tokens and 6 'position_ids'.*max_length=None"):
        Collator(model)([{"input_ids": IDS[:4], "position_ids": [0, 1, 0, 1, 2, 3], "seq_lengths": [2, 4]}])


def test_a_collator_that_is_made_for_each_batch_is_refused(model, tmp_path):
    rows = Dataset.from_list([{"input_ids": IDS, "completion_mask": [0, 0, 0, 0, 1, 1]}])
    with pytest.raises(PadwiseError, match="Make it once"):
        trainer_of(model, tmp_path, lambda examples: dict(Collator(model)(examples)), rows).train()
