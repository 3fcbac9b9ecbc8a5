import json
from pathlib import Path

import pytest
from tiny import BOS, EOS, edit, write_rows

from padwise import PadwiseError, check
from padwise.audit.measure.evidence import MAX_LOCATIONS


def of_rule(report, rule):
    return [finding for finding in report.findings if finding.rule == rule]


def test_a_fault_behind_many_ignored_rows_is_found_and_counted(run, folder):
    Path("data/old").mkdir(parents=True)
    Path("data/old/a.jsonl").write_text('{"text": "a"}\n' + "{\n" * (MAX_LOCATIONS + 1))
    Path("data/z.jsonl").write_text('{"text": "a"}\n{\n')
    Path("pyproject.toml").write_text('[tool.padwise.per-file-ignores]\n"data/old/" = ["bad-record"]')
    status, out, _ = run("check", "model", "data", "--format", "json")
    report = json.loads(out)
    (alone,) = of_rule(check("model", "data/z.jsonl"), "bad-record")
    assert (status, report["findings"][0]["rows"], report["findings"][0]["message"]) == (1, 1, alone.message)
    assert report["data"]["rows"] == MAX_LOCATIONS + 4
    status, out, _ = run("check", "model", "data", "--ignore", "over-length,bad-record:z.*", "--format", "json")
    assert status == 0
    assert {"rule": "bad-record", "reason": "ignored in some files"} in json.loads(out)["skipped"]


def test_every_data_rule_works_with_no_file_left(folder, tmp_path):
    from padwise.audit.rules.registry import RULES

    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "<s>" + "a b " * 9, "summary": "b"}])
    assert check(folder, rows, max_length=4).findings
    assert not check(folder, rows, max_length=4, ignore=[f"{rule.name}:rows.jsonl" for rule in RULES]).findings


def test_tokenized_rows(folder, tmp_path):
    row = {"input_ids": [BOS, 9, 10, EOS], "labels": [BOS, 9, 10, -100]}
    files = [write_rows(tmp_path / name, [row] * 2) for name in ("a.jsonl", "b.jsonl")]
    (finding,) = of_rule(check(folder, files, ignore=[f"eos-not-trained:{files[0]}"]), "eos-not-trained")
    assert (finding.rows, {place.file for place in finding.locations}) == (2, {str(files[1])})


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("files", "is_ignored"),
    [("model/tokenizer_config.json", True), ("model/", True), ("tok*.json", True), ("other/*", False), ("mod", False)],
)
def test_a_models_file_in_check_and_fix(files, is_ignored, run, folder):
    edit(folder / "tokenizer_config.json", pad_token=None)
    assert run("check", "model", "--strict", "--ignore", f"missing-pad:{files}")[0] == (0 if is_ignored else 1)
    assert ("missing-pad" in run("fix", "model", "--diff", "--ignore", f"missing-pad:{files}")[1]) != is_ignored


@pytest.mark.parametrize("entry", ["bad-record:", "bad-record:a**/b"])
def test_a_wrong_pattern(entry):
    with pytest.raises(PadwiseError, match="Write"):
        check("model", ignore=[entry])
