"""The command as users run it: in a process of its own."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest
from hub_models import BERT, GPT2, SMOL, T5
from tiny import CHATML, END, EOS, chat, edit, save_weights, slow, write_rows

from padwise.audit.rules.registry import RULES

EXAMPLE = Path(__file__).parents[2] / "examples/chats.jsonl"


@pytest.mark.parametrize("weights", ["random", slow("real")])
def test_the_whole_report(weights, padwise, folder):
    save_weights(folder)
    status, out, err = padwise("check", SMOL if weights == "real" else folder, EXAMPLE, "--run")
    assert (status, err) == (0, "")
    headings = [line.split("  ")[0] for line in out.splitlines() if line[:1].strip()]
    if weights == "random":
        headings.remove("Skipped (the model predicts text no better than chance): does-not-stop")
    assert headings[1:-1] == ["Tokens", "Data", "Fill", "Padding", "Stopping", "Findings", "Safe recipe"]
    assert out.index("  warning") < out.index("  note")
    assert len(out.splitlines()) < 90


def test_json_from_compressed_standard_input(padwise, folder):
    rows = b'{"input_ids": [5, 6, 7]}\nnot json\n{"input_ids": [5]}\n'
    status, out, _ = padwise("check", folder, "-", "--format", "json", "--max-length", 4, stdin=gzip.compress(rows))
    report = json.loads(out)
    assert (status, report["schema"], report["stop_ids"], report["probe"]) == (1, 1, [EOS, END], None)
    assert report["roles"]["eos"] == {"token": "</s>", "id": EOS, "sources": ["tokenizer_config.json"]}
    assert report["roles"]["cls"] is None
    first = report["findings"][0]
    assert (first["rule"], first["severity"]) == ("bad-record", "error")
    assert {key: first["locations"][0][key] for key in ("file", "key", "row")} == {
        "file": "<stdin>",
        "key": None,
        "row": 2,
    }
    assert {"rule": "packing-needs-care", "reason": "the model was not run"} in report["skipped"]
    data = report["data"]
    assert (data["rows"], data["tokens"], data["unk_tokens"], data["lost_chars"]) == (3, 4, 0, 0)
    assert data["fill"] == {"fixed": 0.5, "dynamic": 4 / 6, "bucketed": 4 / 6, "packed": 1.0}


@pytest.mark.thorough
def test_strict_and_silencing(padwise, folder, tmp_path):
    edit(folder / "tokenizer_config.json", pad_token=None)
    assert padwise("check", folder)[0] == 0
    assert padwise("check", folder, "--strict")[0] == 1
    assert padwise("check", folder, "--strict", "--ignore", "missing-pad")[0] == 0
    (tmp_path / "pyproject.toml").write_text('[tool.padwise]\nignore = ["missing-pad"]')
    assert padwise("check", folder, "--strict")[0] == 0


@pytest.mark.thorough
def test_an_output_replaces_nothing_unasked(padwise, folder, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "a"}])
    assert padwise("check", folder, "-o", "report.txt")[:2] == (0, "")
    assert "--overwrite" in padwise("check", folder, "-o", "report.txt", "--format", "json")[2]
    assert "Safe recipe" in (tmp_path / "report.txt").read_text("utf-8")
    assert padwise("check", folder, "-o", "report.txt", "--format", "json", "--overwrite")[0] == 0
    assert json.loads((tmp_path / "report.txt").read_text())["ok"]
    assert "one of the inputs" in padwise("check", folder, rows, "-o", rows, "--overwrite")[2]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["check", "./absent"], "no such file or folder"),
        (["check", "owner/never-cached"], "offline"),
        (["check", "model", "absent.jsonl"], "absent.jsonl: no such file"),
        (["check", "model", "-"], "<stdin>: is empty"),
        (["check", "model", "--ignore", "pad-is-eso"], "Did you mean pad-is-eos?"),
        (["check", "model", "--chat-template", "absent.jinja"], "cannot read this chat template"),
        (["show", "model", "--data", EXAMPLE, "--row", 99], "the last is row 12"),
        (["rules", "nothing"], "There is no rule"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(arguments, cause, padwise, folder):
    status, out, err = padwise(*arguments, **({"HF_HUB_OFFLINE": "1"} if cause == "offline" else {}))
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err


@pytest.mark.slow
def test_a_cached_model_needs_no_hub(padwise):
    assert padwise("check", GPT2)[:2] == padwise("check", GPT2, HF_HUB_OFFLINE="1")[:2]


@pytest.mark.slow
def test_a_template_that_never_ends(padwise, folder):
    edit(
        folder / "tokenizer_config.json", chat_template="{% for a in range(99999) %}" * 3 + "{% endfor %}" * 3 + CHATML
    )
    status, out, _ = padwise("check", folder, EXAMPLE)
    assert status == 1
    assert "template-fails" in out


@pytest.mark.thorough
def test_users_text_stays_text_in_a_terminal(padwise, folder, tmp_path):
    rows = write_rows(tmp_path / "[red].jsonl", [{"text": "\x1b[2J[/bold] :cat: é </s>"}])
    for environment in ({}, {"PYTHONIOENCODING": "ascii"}):
        status, out, _ = padwise("check", folder, rows.name, **environment)
        assert (status, "\x1b" in out) == (0, False)
        assert "[red].jsonl" in out
        assert r"\x1b[2J[/bold] :cat:" in out


def lines_named(out, name):
    return [cell for line in out.splitlines() if line.startswith(f"{name} ") for cell in line.split()[1:]]


def test_show_draws_what_is_trained(padwise, folder, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "x"}, {"messages": chat("q", "z")}])
    out = padwise("show", folder, "--data", rows, "--row", 2)[1]
    drawn = zip(lines_named(out, "token"), lines_named(out, "trained"), strict=True)
    assert [token for token, trained in drawn if trained == "yes"] == ["z", "<|im_end|>"]


@pytest.mark.thorough
def test_uris_with_odd_names_are_read_and_never_overwritten(padwise, folder, tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("a #1.txt", "b%20c.txt"):
        (tmp_path / "data" / name).write_text("text\n")
    arguments = ["check", folder, (tmp_path / "data").as_uri(), "--format", "json", "--overwrite", "-o"]
    assert "one of the inputs" in padwise(*arguments, (tmp_path / "data/a #1.txt").as_uri())[2]
    assert padwise(*arguments, (tmp_path / "my report").as_uri())[0] == 0
    assert json.loads((tmp_path / "my report").read_text())["data"]["rows"] == 2


def test_show_draws_the_padding(padwise):
    out = padwise("show", GPT2, "a b c", "a", "--task", "generate")[1]
    assert ("".join(lines_named(out, "mask")), "".join(lines_named(out, "position"))) == ("111001", "012000")
    assert lines_named(padwise("show", BERT, "a b", "a")[1], "token")[4:] == ["[CLS]", "a", "[SEP]", "[PAD]"]
    assert lines_named(
        padwise("show", T5, "--data", "-", stdin=b'{"prompt": "the", "completion": "is"}')[1], "answer"
    ) == ["▁is", "</s>"]


def test_rules(padwise):
    out = padwise("rules")[1]
    assert all(rule.name in out for rule in RULES)
    assert "DataCollatorForLanguageModeling" in padwise("rules", "pad-is-eos")[1]


@pytest.mark.thorough
def test_the_libraries_are_set_up_before_they_are_imported():
    """The hub's client reads its settings once, and else draws progress bars into a log."""
    code = "import sys, padwise.cli; print({'huggingface_hub', 'transformers'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
