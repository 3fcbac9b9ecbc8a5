"""The examples run, here on small models with the real tokenizers."""

import math
import re
import runpy
import sys
from pathlib import Path

import datasets
import pytest
from hub_models import BERT, SMOL, reference
from tiny import random_model
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_example(path, tmp_path, monkeypatch, capsys, padwise):
    is_bert = path.stem == "masked_lm"
    tokenizer = reference(BERT if is_bert else SMOL)
    kind = ("bert", AutoModelForMaskedLM) if is_bert else ("llama", AutoModelForCausalLM)
    for part in (tokenizer, random_model(*kind, vocab_size=len(tokenizer), initializer_range=0.02)):
        part.save_pretrained(tmp_path / "model")
    if "packed.parquet" in path.read_text():
        assert padwise("pack", "model", EXAMPLES / "chats.jsonl", "--max-length", 512, "-o", "packed.parquet")[0] == 0
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [path.name, "model"])
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    runpy.run_path(str(path))
    loss = re.findall(r"^loss (.+)", capsys.readouterr().out, re.MULTILINE)[-1]
    assert float(loss) == pytest.approx(math.log(len(tokenizer)), abs=0.3)
