"""Reports that are written to a file."""

import json
import re
import sys
from pathlib import Path
from typing import get_args

import pytest
from tiny import EOS, edit, save_weights, write_rows

from padwise import check, fix
from padwise.cli.reporting import Format


@pytest.mark.thorough
@pytest.mark.parametrize("form", get_args(Format))
def test_the_log_has_the_findings_and_a_report_beside_the_model_is_replaced(form, run, folder):
    edit(folder / "tokenizer_config.json", pad_token=None)
    arguments = ["check", "model", "--format", form, "-o", "model/report"]
    status, out, err = run(*arguments)
    assert (status, out) == (0, "")
    assert "missing-pad" in err
    assert "missing-pad" in Path("model/report").read_text("utf-8")
    assert run(*arguments, "--overwrite")[0] == 0


@pytest.mark.parametrize("data", ["model/data", "model/data/*"])
def test_a_report_is_not_read_as_data(data, run, folder):
    (folder / "data").mkdir()
    write_rows(folder / "data/rows.jsonl", [{"text": "a"}])
    for _ in range(2):
        assert run("check", "model", data, "--format", "json", "-o", "model/data/report.json", "--overwrite")[0] == 0
        assert json.loads((folder / "data/report.json").read_text())["data"]["rows"] == 1


def test_a_report_is_no_part_of_the_model(folder, tmp_path):
    before = check(folder).to_dict()
    (folder / "reports").mkdir()
    for name in ("vocab-report.json", "reports/last.json"):
        (folder / name).write_text(json.dumps(before, indent=2))
    assert check(folder).to_dict() == before
    fix(folder, tmp_path / "copy")
    assert {path.name for path in (tmp_path / "copy").rglob("*.json")} == {
        path.name for path in folder.glob("*.json") if "report" not in path.name
    }


@pytest.mark.parametrize("name", ["config.json", "README.md", "1_Pooling/config.json", "adapter_config.json"])
def test_a_report_never_takes_the_place_of_a_models_file(name, run, folder):
    (folder / "1_Pooling").mkdir()
    for other in ("README.md", "1_Pooling/config.json"):
        (folder / other).write_text("{}")
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    assert run("check", "model", "-o", f"model/{name}", "--overwrite")[0] == 2
    assert {path: path.read_bytes() for path in folder.rglob("*.*")} == before


SCRIPT = """
import transformers as hf
tokenizer, model = hf.AutoTokenizer.from_pretrained("model"), hf.AutoModelForCausalLM.from_pretrained("model")
chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes."}]
ids = tokenizer.apply_chat_template(chat, return_dict=True, return_tensors="pt").input_ids
model(ids, labels=ids.masked_fill(ids == tokenizer.convert_tokens_to_ids("<|im_end|>"), -100)).loss.backward()
"""


@pytest.mark.slow
def test_a_dry_run_annotates_the_script_and_ignores_by_the_models_files(run, folder):
    save_weights(folder)
    edit(folder / "generation_config.json", eos_token_id=EOS)
    Path("train.py").write_text(SCRIPT)
    options = ["--format", "github", "--ignore", "turn-end-not-stop,eos-not-trained:model/generation_config.json"]
    status, out, _ = run("dry-run", *options, "--", sys.executable, "train.py")
    assert status == 1
    assert re.findall("^::error (.*?)::", out, re.MULTILINE) == ["file=train.py,line=1,title=padwise eos-not-trained"]
    assert "(ignored in some files): turn-end-not-stop" in out
