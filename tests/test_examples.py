"""The examples run, here on small models with the real tokenizers, and train what they should."""

import inspect
import json
import math
import re
import runpy
import sys
from itertools import groupby
from pathlib import Path

import datasets
import pytest
import torch
from hub_models import BERT, SMOL, reference
from tiny import random_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from padwise import savings

EXAMPLES = Path(__file__).parents[1] / "examples"
CHATS = [json.loads(line)["messages"] for line in (EXAMPLES / "chats.jsonl").read_text("utf-8").splitlines()]


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Gives the ids and labels of each sequence that the example trained on."""
    batches, own_iter = [], DataLoader.__iter__

    def recording(loader):
        for batch in own_iter(loader):
            if not any(frame.function == "running_sources" for frame in inspect.stack(0)):  # CheckCallback's own look
                batches.append({key: batch[key].flatten() for key in ("input_ids", "labels", "position_ids")})
            yield batch

    def run(name, tokenizer, *kind):
        for part in (tokenizer, random_model(*kind, vocab_size=len(tokenizer), initializer_range=0.02)):
            part.save_pretrained(tmp_path / "model")
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, "model"])
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
        monkeypatch.setattr(DataLoader, "__iter__", recording)
        runpy.run_path(str(EXAMPLES / f"{name}.py"))
        loss = re.findall(r"^loss (.+)", capsys.readouterr().out, re.MULTILINE)[-1]
        assert float(loss) == pytest.approx(math.log(len(tokenizer)), abs=0.3)
        return [sequence for batch in batches for sequence in sequences_in(**batch)]

    return run


def sequences_in(input_ids, labels, position_ids):
    starts = torch.nonzero(position_ids == 0).flatten().tolist()[1:]
    return zip(input_ids.tensor_split(starts), labels.tensor_split(starts), strict=True)


def test_every_example_is_tested():
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {
        "loop",
        "trainer",
        "sft_packed",
        "masked_lm",
        "dpo",
        "grpo",
        "agent",
    }


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["loop", "trainer", "sft_packed"])
def test_each_reply_is_trained_once_with_its_end_and_nothing_else(name, run_example, padwise):
    if name == "sft_packed":
        assert padwise("pack", SMOL, EXAMPLES / "chats.jsonl", "--max-length", 512, "-o", "packed.parquet")[0] == 0
    tokenizer = reference(SMOL)
    found = []
    for ids, labels in run_example(name, tokenizer, "llama", AutoModelForCausalLM):
        assert torch.equal(labels[labels != -100], ids[labels != -100])
        runs = [list(run) for is_trained, run in groupby(labels.tolist(), lambda label: label != -100) if is_trained]
        found.append((tokenizer.decode(ids), [tokenizer.decode(run) for run in runs]))
    expected = [
        (
            tokenizer.apply_chat_template(messages, tokenize=False),
            [message["content"] + "<|im_end|>" for message in messages if message["role"] == "assistant"],
        )
        for messages in CHATS
    ]
    assert sorted(found) == sorted(expected)


@pytest.mark.thorough
def test_the_masked_lm_learns_the_tokens_that_it_hides(run_example):
    tokenizer = reference(BERT)
    sequences = [each for each in run_example("masked_lm", tokenizer, "bert", AutoModelForMaskedLM) if each[0].any()]
    restored = [torch.where(labels == -100, ids, labels).tolist() for ids, labels in sequences]
    expected = tokenizer([messages[1]["content"] for messages in CHATS], split_special_tokens=True)["input_ids"]
    assert sorted(restored) == sorted(expected)

    ids, labels = (torch.cat(column) for column in zip(*sequences, strict=True))
    is_target = labels != -100
    assert 0.08 < is_target.float().mean() < 0.22
    assert 0.6 < (ids[is_target] == tokenizer.mask_token_id).float().mean() < 0.95
    assert not set(labels[is_target].tolist()) & set(tokenizer.all_special_ids)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dpo", "grpo"])
def test_pads_and_repeated_prompts_are_not_computed(name, tmp_path, monkeypatch, capsys):
    tokenizer = reference(SMOL)
    for part in (tokenizer, random_model("llama", AutoModelForCausalLM, vocab_size=len(tokenizer))):
        part.save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, str(tmp_path)])
    saved = savings(runpy.run_path(str(EXAMPLES / f"{name}.py"))["model"])
    assert 0 < saved.computed_tokens < 0.7 * saved.real_tokens <= 0.7 * saved.slots
    assert str(saved) in capsys.readouterr().out


@pytest.mark.slow
def test_an_agent_is_trained_on_what_it_sampled(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["agent"])
    runpy.run_path(str(EXAMPLES / "agent.py"))
    steps = re.findall(r"(\d+) calls, sampler and trainer differ by (.+)", capsys.readouterr().out)
    assert len(steps) == 3
    assert sum(int(calls) for calls, _ in steps) > 0
    assert max(float(gap) for _, gap in steps) < 1e-3
