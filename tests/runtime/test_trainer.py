"""Real Trainer, SFTTrainer and torchrun runs."""

import json
import random
from itertools import chain
from pathlib import Path

import commands
import datasets
import pytest
import torch
import trl
from tiny import EOS, chat, edit, loss_alone, random_model, training_arguments, write_chat_model, write_rows
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

import padwise
from padwise.audit.measure.sources import NO_SOURCES

ROWS = [{"messages": chat("the user asks " * (n % 4), "the assistant answers " * (1 + n % 3))} for n in range(24)]


def tiny_model():
    return random_model("llama", AutoModelForCausalLM, pad_token_id=None, bos_token_id=None, eos_token_id=EOS)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """A tokenizer's folder, and the rows as `padwise pack` writes them."""
    home = tmp_path_factory.mktemp("packed")
    folder, rows = write_chat_model(home / "model"), write_rows(home / "rows.jsonl", ROWS)
    assert commands.start(["pack", folder, rows, "--max-length", 128, "-o", "out.parquet"], home, home).wait() == 0
    return folder, datasets.Dataset.from_parquet(str(home / "out.parquet"), cache_dir=str(home))


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_packed_parquet_gives_the_loss_of_one_at_a_time(kind, packed, tmp_path):
    folder, dataset = packed
    model, tokenizer, guard = tiny_model(), AutoTokenizer.from_pretrained(folder), padwise.CheckCallback()
    expected = loss_alone(model, list(map(padwise.SafeTokenizer(folder).encode_record, ROWS)))
    assert 3 < len(dataset) < len(ROWS) / 2
    padwise.unpad(model)
    one_step = {"max_steps": 1, "per_device_train_batch_size": 3, "gradient_accumulation_steps": -(-len(dataset) // 3)}
    given = {"train_dataset": dataset, "processing_class": tokenizer, "callbacks": [guard]}
    if kind == "Trainer":
        arguments = training_arguments(TrainingArguments, tmp_path, **one_step)
        trainer = Trainer(model, arguments, padwise.Collator(model, tokenizer=folder), **given)
    else:
        arguments = training_arguments(
            trl.SFTConfig, tmp_path, packing=False, max_length=None, padding_free=True, **one_step
        )
        trainer = trl.SFTTrainer(model, arguments, **given)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-4)
    assert len(guard.reports) == one_step["gradient_accumulation_steps"]
    assert {each.reason for report in guard.reports for each in report.skipped} == {NO_SOURCES}


@pytest.mark.thorough
def test_the_callback_stops_a_collator_that_drops_the_boundaries_of_packed_rows(packed, tmp_path):
    folder, dataset = packed
    tokenizer = AutoTokenizer.from_pretrained(folder)
    arguments = training_arguments(TrainingArguments, tmp_path, max_steps=1, remove_unused_columns=False)

    def pad(rows):  # as SFTTrainer's collator did before it looked for seq_lengths by itself
        return DataCollatorForSeq2Seq(tokenizer)([{key: row[key] for key in ("input_ids", "labels")} for row in rows])

    def train(guard):
        model = padwise.unpad(tiny_model())
        return Trainer(model, arguments, pad, dataset, processing_class=tokenizer, callbacks=[guard]).train()

    with pytest.raises(padwise.BatchError, match="dropped their boundaries"):
        train(padwise.CheckCallback())
    assert train(padwise.CheckCallback(ignore=["packing-leaks"])).global_step == 1


@pytest.mark.slow
def test_two_processes_see_each_example_once(tmp_path):
    commands.torchrun(Path(__file__).with_name("two_ranks.py"), tmp_path)
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1))
    steps = len(first["trainer"]) // 2
    passes = [("loop", slice(None)), ("trainer", slice(steps)), ("trainer", slice(steps, None))]
    for key, part in passes:
        assert len(first[key][part]) == len(second[key][part])
        assert sorted(chain(*first[key][part], *second[key][part])) == list(range(101))
    assert first["trainer"][:steps] != first["trainer"][steps:]
    assert first["weights"] == second["weights"]


@pytest.mark.thorough
def test_trainer_resumes_on_the_same_batches(tmp_path):
    dataset = datasets.Dataset.from_list([{"input_ids": [n] * (2 + n % 5), "text": "unused"} for n in range(30)])
    lengths = [len(ids) for ids in dataset["input_ids"]]
    steps = len(padwise.TokenBudgetSampler(lengths, 32))

    def batches(checkpoint=None):
        model, seen = tiny_model(), []
        model.register_forward_pre_hook(lambda _, __, kw: seen.append(kw["input_ids"][:, 0].tolist()), with_kwargs=True)
        arguments = training_arguments(TrainingArguments, tmp_path, save_strategy="steps", save_steps=1)
        trainer = Trainer(model, arguments, padwise.Collator(model), train_dataset=dataset)
        padwise.use_sampler(trainer, padwise.TokenBudgetSampler(lengths, 32))
        trainer.train(checkpoint and str(tmp_path / f"checkpoint-{checkpoint}"))
        with pytest.raises(padwise.PadwiseError, match="another number of rows"):
            padwise.use_sampler(trainer, padwise.TokenBudgetSampler(lengths[1:], 32))
        return seen

    unbroken = batches()
    assert len(unbroken) == 3 * steps
    assert all(batches(step) == unbroken[step:] for step in (steps, steps + 2))


@pytest.fixture
def pad_is_eos(folder):
    edit(folder / "tokenizer_config.json", pad_token="</s>")
    return AutoTokenizer.from_pretrained(folder)


COUNTING = [{"input_ids": [*range(start, 20), EOS]} for start in range(10, 18)]


@pytest.mark.thorough
def test_with_pad_equal_to_eos_only_our_collator_teaches_stopping(pad_is_eos):
    def stops(collate):
        model = tiny_model().train()
        optimizer, draw = torch.optim.AdamW(model.parameters(), 1e-2), random.Random(0)
        for _ in range(60):
            optimizer.zero_grad()
            model(**collate(draw.sample(COUNTING, 4))).loss.backward()
            optimizer.step()
        reply = model.eval().generate(torch.tensor([[15, 16]]), max_new_tokens=20, do_sample=False)[0].tolist()
        assert reply[:5] == [15, 16, 17, 18, 19]
        return EOS in reply

    theirs = DataCollatorForLanguageModeling(pad_is_eos, mlm=False)
    ours = padwise.Collator(tiny_model(), tokenizer=pad_is_eos)
    trls = trl.trainer.sft_trainer.DataCollatorForLanguageModeling(EOS)
    assert (stops(ours), stops(theirs)) == (True, False)
    reports = [padwise.check_batch(each(COUNTING), tiny_model(), tokenizer=pad_is_eos) for each in (theirs, ours, trls)]
    assert [[finding.rule for finding in report.findings] for report in reports] == [["eos-not-trained"], [], []]


@pytest.mark.parametrize("kind", [Trainer, trl.SFTTrainer])
def test_the_callback_stops_a_faulty_run_before_its_first_step(kind, pad_is_eos, tmp_path):
    def trainer(guard):
        arguments = training_arguments(TrainingArguments if kind is Trainer else trl.SFTConfig, tmp_path, max_steps=3)
        collate, dataset = DataCollatorForLanguageModeling(pad_is_eos, mlm=False), datasets.Dataset.from_list(COUNTING)
        if kind is trl.SFTTrainer:
            arguments.dataset_kwargs = {"skip_prepare_dataset": True}
        return kind(
            tiny_model(), arguments, collate, train_dataset=dataset, processing_class=pad_is_eos, callbacks=[guard]
        )

    faulty = trainer(padwise.CheckCallback())
    with pytest.raises(padwise.BatchError, match=r"(?s)eos-not-trained: .*labels\[\d+\].*Fix: Mask labels by length"):
        faulty.train()
    assert (faulty.state.global_step, faulty.model._forward_pre_hooks) == (0, {})
    guard = padwise.CheckCallback(2, ignore=["eos-not-trained"])
    assert (trainer(guard).train().global_step, len(guard.reports)) == (3, 2)
