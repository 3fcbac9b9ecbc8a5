import json
import subprocess
import sys
import time

import numpy as np
import pytest
from hub_models import BERT, MINILM, SST2, reference
from tiny import END, chat, random_model, save_encoder, write_rows
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from padwise import Embedder, Generator, PadwiseError, PadwiseWarning
from padwise.jobs.journal import open_journal


@pytest.fixture
def model(folder):
    random_model("llama", AutoModelForCausalLM, eos_token_id=END).save_pretrained(folder)
    return folder


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_generate_keeps_order_and_a_failed_rows_place(padwise, model, tmp_path):
    rows = [
        {"messages": chat("Hi", "Left out")},
        {"text": ""},
        {"prompt": "Hi", "max_new_tokens": 2.0},
        {"text": "a", "top_p": 7},
        {"x": 1},
    ]
    write_rows(tmp_path / "in.jsonl", rows)
    status, out, _ = padwise(
        "generate", model, "in.jsonl", "-o", "out.jsonl", "--max-new-tokens", 6, "--logprobs", 0, "--row-settings"
    )
    lines, (expected,) = lines_of(tmp_path / "out.jsonl"), Generator(model).generate([chat("Hi")], 6)
    assert status == 1
    assert [line["index"] for line in lines] == list(range(5))
    assert [line["finish_reason"] for line in lines] == ["length", "error", "length", "error", "error"]
    assert (lines[0]["text"], lines[0]["token_ids"], len(lines[0]["logprobs"])) == (
        expected.text,
        expected.token_ids,
        6,
    )
    assert lines[2]["token_ids"] == expected.token_ids[:2]
    assert lines[3]["error"].startswith("in.jsonl, row 4: top_p is 7")
    assert all(
        part in out
        for part in (f"{2 * len(expected.prompt_ids)} in, 8 out", "a second", "UNK", "had 4 pads", "3 rows.")
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "model", "out.jsonl"]
    assert padwise("generate", model, "in.jsonl", "-o", "other", "--temperature", -1)[0] == 2


@pytest.mark.slow
def test_after_a_kill_the_same_command_resumes_and_no_other(padwise, model, tmp_path):
    prompts = [f"the user asks {number}" for number in range(400)]
    data, journal = (
        write_rows(tmp_path / "in.jsonl", [{"text": text} for text in prompts]),
        tmp_path / ".out.jsonl.unfinished",
    )
    command = [
        "generate",
        "model",
        "in.jsonl",
        "-o",
        "out.jsonl",
        "--max-new-tokens",
        "12",
        "--temperature",
        "1",
        "--seed",
        "3",
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "padwise", *command, "--max-batch-size", "1"], cwd=tmp_path
    ) as process:
        while process.poll() is None and (not journal.exists() or journal.read_text().count("\n") < 4):
            time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "out.jsonl").exists()
    with journal.open("a") as file:
        file.write('{"result": {"te')

    assert "differs in its --seed" in padwise(*command[:-1], 4)[2]
    original = data.read_text()
    data.write_text(original.replace("asks 399", "asks 999"))
    assert "differs in its input" in padwise(*command)[2]
    data.write_text(original)
    (model / "added_tokens.json").write_text("{}")
    assert "differs in its model" in padwise(*command)[2]
    (model / "added_tokens.json").unlink()
    status, out, _ = padwise(*command, "--cache-gb", 1)
    expected = Generator(model).generate(prompts, 12, 1, seed=3)
    assert (status, "from an earlier run" in out, journal.exists()) == (0, True, False)
    assert [(line["index"], line["token_ids"]) for line in lines_of(tmp_path / "out.jsonl")] == list(
        enumerate(each.token_ids for each in expected)
    )


def test_one_run_at_a_time_and_restart(tmp_path):
    def interrupted():
        with open_journal(tmp_path / "out", {"seed": 1}, restart=False) as journal:
            journal.append({})
            with open_journal(tmp_path / "out", {"seed": 1}, restart=False):
                pass

    with pytest.raises(PadwiseError, match="another padwise"):
        interrupted()
    with open_journal(tmp_path / "out", {"seed": 2}, restart=True) as journal:
        assert journal.rows == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_embed(padwise, tmp_path):
    rows = "".join(json.dumps(row) + "\n" for row in [{"text": "A text ሰ"}, {"text": None}, {"text": "word " * 300}])
    status, out, _ = padwise("embed", MINILM, "-", "-o", "out.npy", stdin=rows.encode())
    vectors = np.load(tmp_path / "out.npy")
    assert (status, vectors.shape, np.isnan(vectors).all(1).tolist()) == (1, (3, 384), [False, True, False])
    assert np.allclose(vectors[0], Embedder(MINILM).embed(["A text ሰ"])[0], atol=1e-5)
    assert all(
        part in " ".join(out.split()) for part in ("UNK 1 in", "1 row passed the maximum length", "<stdin>, row 2")
    )


@pytest.mark.slow
def test_classify(padwise, tmp_path):
    (tmp_path / "in.txt").write_text("A dull, tiresome film.\n\nWonderful!\n")
    status, _, messages = padwise("classify", SST2, "in.txt", "-o", "out.jsonl")
    assert (status, "1 row had no text, at index 1" in messages) == (0, True)
    lines = lines_of(tmp_path / "out.jsonl")
    assert [(line["index"], line["label"], round(line["scores"][1])) for line in lines[::2]] == [
        (0, "NEGATIVE", 0),
        (2, "POSITIVE", 1),
    ]


def test_embed_and_classify_give_what_transformers_gives(padwise, tmp_path):
    model = save_encoder(tmp_path / "model", AutoModelForSequenceClassification, id2label={0: "no", 1: "yes"})
    texts = ["A dull, tiresome film.", "Wonderful!"]
    write_rows(tmp_path / "in.jsonl", [{"text": texts[0]}, {"text": None}, {"text": texts[1]}])
    alone = [model(**reference(BERT)(text, return_tensors="pt"), output_hidden_states=True) for text in texts]

    assert padwise("embed", "model", "in.jsonl", "-o", "out.npy")[0] == 1
    vectors = np.load(tmp_path / "out.npy")
    assert np.isnan(vectors).all(1).tolist() == [False, True, False]
    assert np.allclose(vectors[::2], [each.hidden_states[-1][0, 0].tolist() for each in alone], atol=1e-4)

    assert padwise("classify", "model", "in.jsonl", "-o", "out.jsonl")[0] == 1
    first, failed, last = lines_of(tmp_path / "out.jsonl")
    assert "row 2" in failed["error"]
    assert np.allclose([first["logits"], last["logits"]], [each.logits[0].tolist() for each in alone], atol=1e-4)
    assert [first["label"], last["label"]] == [model.config.id2label[each.logits.argmax().item()] for each in alone]


@pytest.mark.thorough
def test_results_line_up_with_their_lines(padwise, tmp_path):
    save_encoder(tmp_path / "model", AutoModelForSequenceClassification)
    texts = ["one", "", "two\rstill two", "word " * 99, "three"]
    status, out, messages = padwise("embed", "model", "-", "-o", "out.npy", stdin="\n".join(texts).encode())
    with pytest.warns(PadwiseWarning, match="were cut"):
        assert np.allclose(np.load(tmp_path / "out.npy"), Embedder(tmp_path / "model").embed(texts), atol=1e-5)
    assert (status, "1 row had no text, at index 1" in messages) == (0, True)
    assert "1 row passed the maximum length, at index 3" in out
    assert "<stdin>: read as text, a row a line" in out
