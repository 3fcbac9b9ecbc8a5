"""`check --server` against a real llama-server, on GGUF files that are written here."""

import os
import re
import shlex
import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest
from gguf_files import convertible_model, write_gguf
from hub_models import SMOL
from huggingface_hub import hf_hub_download
from tiny import CHATML, START, byte_level, edit
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from padwise import PadwiseError, check

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("llama-server"), reason="no llama-server on PATH")]


@contextmanager
def llama_server(file, *options):
    """On a port that it chooses, with no web UI and no downloads."""
    quiet = ["--host", "127.0.0.1", "--port", "0", "--no-webui", "--offline", "--no-warmup", "--cache-ram", "0"]
    small = ["--threads", "1", "--threads-http", "2", "--ctx-size", "1024", "--parallel", "1", "--fit", "off"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    with (log := file.with_suffix(".log")).open("wb") as output:
        command = ["llama-server", "--model", file, *quiet, *small, *options]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    try:
        deadline = time.monotonic() + 120
        while not (found := re.search(r"listening on (http://[\d.:]+)\s", log.read_text(errors="replace"))):
            assert process.poll() is None, log.read_text(errors="replace")
            assert time.monotonic() < deadline
            time.sleep(0.02)
        yield found[1]
    finally:
        process.kill()
        process.wait()


def faults(model, file, *options):
    """The errors and warnings about the server. A random model's rambling is a note."""
    with llama_server(file, *options) as url:
        findings = check(model, server=url).findings
    return [each for each in findings if each.rule.startswith("server-") and each.severity != "note"]


def options_in(remedy, template_file):
    options = re.findall(r"[Ss]tart the server with (--.*?)\.(?: |$)", remedy)
    return [str(template_file) if word == "FILE" else word for each in options for word in shlex.split(each)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return convertible_model(tmp_path_factory.mktemp("tiny") / "model")


def test_a_faithful_file_passes_with_its_tools(tiny, tmp_path, monkeypatch):
    folder, convert = tiny
    file = convert(tmp_path / "m.gguf")
    with llama_server(file, "--api-key", "a-key") as url:
        monkeypatch.setenv("PADWISE_API_KEY", "another-key")
        with pytest.raises(PadwiseError, match="status 401"):
            check(folder, server=url)
        monkeypatch.setenv("PADWISE_API_KEY", "a-key")
        for model in (folder, file):
            section = check(model, server=url).to_dict()["server"]
            assert {(each["compared"], each["reason"], *each["differences"]) for each in section["samples"]} == {
                ("ids", None)
            }
            assert section["stopping"]["stops_at"] == ["<|over|>"]


PERIOD = byte_level([]).token_to_id(".")
FAULTS = {
    "doubled BOS": ({"around": "<s>{}"}, {"server-changes-bos": "BOS is doubled"}),
    "missing BOS": ({"add_bos_token": False}, {"server-changes-bos": "BOS is missing"}),
    "added EOS": ({"add_eos_token": True}, {"server-changes-eos": "EOS is added"}),
    "template": ({"around": "{} "}, {"server-template-differs": "another chat template"}),
    "marker": ({"plain": [START]}, {"server-splits-marker": "<|im_start|> is one token"}),
    "pre-tokenizer": ({"tokenizer_pre": "llama-bpe"}, {"server-tokenizer-differs": "same text"}),
    "wrong EOS": (
        {"eos_token_id": PERIOD},
        {"server-does-not-stop": "after <|over|>", "server-wrong-eos": "takes '.' for EOS"},
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named_and_its_remedy_works(fault, tiny, tmp_path):
    (folder, convert), (changes, expected) = tiny, FAULTS[fault]
    found = faults(folder, file := convert(tmp_path / "m.gguf", **changes))
    assert [each.rule for each in found] == list(expected)
    assert all(expected[each.rule] in each.message for each in found)
    if found[0].remedy.startswith(f"Convert {folder} again"):
        convert(file)
    options = [word for each in found for word in options_in(each.remedy, folder.parent / "template.jinja")]
    assert faults(folder, file, *options) == []


def test_a_turn_end_that_is_printed_is_a_warning(tiny, tmp_path):
    folder, convert = tiny
    (finding,) = faults(folder, file := convert(tmp_path / "m.gguf"), "--special")
    assert (finding.rule, finding.severity) == ("server-does-not-stop", "warning")
    assert "without --special" in finding.remedy
    assert faults(folder, file) == []


def test_a_server_that_ignores_eos_is_a_warning(tiny, tmp_path):
    folder, convert = tiny
    (finding,) = faults(folder, convert(tmp_path / "m.gguf"), "--ignore-eos")
    assert (finding.rule, "without --ignore-eos" in finding.remedy) == ("server-does-not-stop", True)


def test_smollm2_passes_and_faults_in_its_file_do_not(tmp_path):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(SMOL), AutoTokenizer.from_pretrained(SMOL)
    saved = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    keys = {"tokenizer_pre": "smollm", "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": False}
    file = write_gguf(tmp_path / "m.gguf", model, saved, chat_template=tokenizer.chat_template, **keys)

    mended = tmp_path / "mended"
    mended.mkdir()
    for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(SMOL, name), mended / name)
    edit(mended / "tokenizer_config.json", tokenizer_class="TokenizersBackend")
    with llama_server(file) as url:
        published, report = check(SMOL, server=url), check(mended, server=url)
    # transformers drops the Digits step of this tokenizer.json, and llama.cpp has it.
    assert published.ok
    for finding in (each for each in published.findings if each.rule == "server-tokenizer-differs"):
        assert 'tokenizer_class to "TokenizersBackend"' in finding.remedy
    assert not any(each["differences"] for each in report.to_dict()["server"]["samples"])
    assert "stops at <|im_end|>; its reply ended" in str(report)

    keys |= {"add_bos_token": True, "eos_token_id": saved.token_to_id(".")}
    write_gguf(file, model, saved, chat_template="{{ bos_token }}" + CHATML, **keys)
    found = {each.rule: each.message for each in faults(mended, file) if each.severity == "error"}
    assert list(found) == ["server-changes-bos", "server-template-differs", "server-wrong-eos"]
    assert "BOS is doubled" in found["server-changes-bos"]
