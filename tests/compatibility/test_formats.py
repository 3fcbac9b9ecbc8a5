"""What users stored with a release opens whole. Each file in 0.1.0/ is as that release wrote it."""

import base64
import hashlib
import json
import os
import shutil

import numpy as np
import pyarrow.parquet
import pytest
from compatibility.interface import CHATS, MODEL, STORED, key_paths
from tiny import loss_alone, write_rows
from transformers import AutoModelForCausalLM

from padwise import Collator, Embedder, Generator, SafeTokenizer, TokenBudgetSampler, check, unpad

MODIFIED_NS = 10**18  # a journal holds the times of its model's files, which git does not keep


def lines_of(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def test_json_report(monkeypatch):
    stored = json.loads((STORED / "report.json").read_text("utf-8"))
    monkeypatch.chdir(STORED)
    report = check("model", "chats.jsonl", run=True, against="model/tokenizer.json").to_dict()
    assert set(key_paths(stored)) <= set(key_paths(report))
    for key in ("schema", "model", "stop_ids", "roles", "markers", "padding_side", "embedding_rows", "context_length"):
        assert report[key] == stored[key]
    assert {key: report["data"][key] for key in stored["data"]} == stored["data"]
    renamed, found = {"packing-leaks": "packing-needs-care"}, {each["rule"] for each in report["findings"]}
    assert {renamed.get(each["rule"], each["rule"]) for each in stored["findings"]} <= found


def test_packed_parquet():
    examples = list(map(SafeTokenizer(MODEL).encode_record, lines_of(CHATS)))
    assert check(MODEL, STORED / "packed.parquet").data.lengths == check(MODEL, CHATS).data.lengths
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    expected = loss_alone(model, examples)
    batch = Collator(unpad(model))(pyarrow.parquet.read_table(STORED / "packed.parquet").to_pylist())
    assert model(**batch).loss.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("stored", lines_of(STORED / "samplers.jsonl"), ids=["padded", "flat"])
def test_sampler_state(stored):
    sampler = TokenBudgetSampler(**stored["arguments"])
    sampler.load_state_dict(stored["state"])
    assert list(sampler) == stored["remaining_batches"]


@pytest.fixture
def resume(padwise, tmp_path):
    """Runs a command beside its stored journal, and gives the results that the journal held."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    for path in (tmp_path / "model").iterdir():
        os.utime(path, ns=(MODIFIED_NS, MODIFIED_NS))

    def run(*command, output):
        journal = (tmp_path / f"{output}.unfinished").rename(tmp_path / f".{output}.unfinished")
        _, *entries = lines_of(journal)
        status, out, _ = padwise(*command, "-o", output)
        assert status == 0
        assert "of which 3 from an earlier run" in out
        return [entry["result"] for entry in entries]

    return run


def test_journal_of_generate(resume, tmp_path):
    kept = resume("generate", "model", "chats.jsonl", "--max-new-tokens", 4, output="replies.jsonl")
    lines = lines_of(tmp_path / "replies.jsonl")
    assert lines[:3] == [{"index": index, **result} for index, result in enumerate(kept)]
    expected = Generator(MODEL).generate(lines_of(CHATS), 4)
    assert [line["token_ids"] for line in lines] == [each.token_ids for each in expected]


@pytest.mark.thorough
def test_journal_of_embed(resume, tmp_path):
    kept = resume("embed", "model", "texts.txt", "--pooling", "mean", output="vectors.npy")
    vectors = np.load(tmp_path / "vectors.npy")
    assert vectors[:3].tobytes() == b"".join(map(base64.b64decode, kept))
    texts = (STORED / "texts.txt").read_text("utf-8").splitlines()
    assert np.allclose(vectors, Embedder(MODEL, "mean").embed(texts), atol=1e-5)


@pytest.mark.thorough
def test_journal_in_which_a_blank_line_has_no_entry(padwise, tmp_path):
    """The release would have written the same entries for the file with a blank line after its first."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    for path in (tmp_path / "model").iterdir():
        os.utime(path, ns=(MODIFIED_NS, MODIFIED_NS))
    data = (STORED / "texts.txt").read_bytes().replace(b"\n", b"\n\n", 1)
    (tmp_path / "texts.txt").write_bytes(data)
    header, *entries = lines_of(STORED / "vectors.npy.unfinished")
    write_rows(tmp_path / ".vectors.npy.unfinished", [header | {"input": [hashlib.sha256(data).hexdigest()]}, *entries])

    _, out, _ = padwise("embed", "model", "texts.txt", "--pooling", "mean", "-o", "vectors.npy")
    assert "of which 1 from an earlier run" in out
    expected = Embedder(MODEL, "mean").embed((STORED / "texts.txt").read_text("utf-8").splitlines())
    assert np.allclose(np.delete(np.load(tmp_path / "vectors.npy"), 1, axis=0), expected, atol=1e-5)
