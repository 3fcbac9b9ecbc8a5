"""`check --server` against a real Ollama, on GGUF files that are written here."""

import os
import re
import shutil
import signal
import subprocess
import time

import pytest
from gguf_files import convertible_model, write_gguf
from hub_models import SMOL
from huggingface_hub import hf_hub_download
from tiny import EOS, START, byte_level
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from padwise import check

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("ollama"), reason="no ollama on PATH")]

TURNS = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
TEMPLATE = TURNS.replace("<|im_end|>", "<|over|>")


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Gives a function that creates the model "m", and returns the server's URL. The cloud features are off."""
    home = tmp_path_factory.mktemp("ollama")
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": "127.0.0.1:0", "OLLAMA_NO_CLOUD": "1"}
    environment |= {"OLLAMA_MAX_LOADED_MODELS": "1"}
    with (log := home / "log").open("wb") as output:
        options = {"stdout": output, "stderr": output, "env": environment, "start_new_session": True}
        process = subprocess.Popen(["ollama", "serve"], **options)

    def create(file, template, *lines):
        small = ["PARAMETER num_thread 1", "PARAMETER num_ctx 512"]
        (home / "Modelfile").write_text("\n".join([f"FROM {file}", f'TEMPLATE """{template}"""', *small, *lines]))
        client = environment | {"OLLAMA_HOST": found[1]}
        subprocess.run(["ollama", "create", "m"], cwd=home, env=client, check=True, capture_output=True)
        return f"http://{found[1]}"

    try:
        deadline = time.monotonic() + 60
        while not (found := re.search(r"Listening on (127\.0\.0\.1:\d+) ", log.read_text(errors="replace"))):
            assert process.poll() is None, log.read_text(errors="replace")
            assert time.monotonic() < deadline
            time.sleep(0.02)
        yield create
    finally:
        os.killpg(process.pid, signal.SIGKILL)  # with the process that runs its model
        process.wait()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return convertible_model(tmp_path_factory.mktemp("tiny") / "model")


def faults(report):
    return {each.rule: each for each in report.findings if each.rule.startswith("server-") and each.severity != "note"}


def test_a_faithful_model_has_the_same_ids(ollama, tiny, tmp_path):
    folder, convert = tiny
    report = check(folder, server=ollama(convert(tmp_path / "m.gguf"), TEMPLATE), served_model="m")
    section = report.to_dict()["server"]
    assert (faults(report), section["kind"], section["stopping"]["stops_at"]) == ({}, "Ollama", ["<|over|>"])
    plain = [each for each in section["samples"] if each["group"] != "chats with tools"]
    assert {(each["compared"], each["reason"], *each["differences"]) for each in plain} == {("ids", None)}
    assert "Left unchecked: 2 chats with tools at the server" in " ".join(str(report).split())


@pytest.mark.parametrize(
    ("template", "changes", "rule", "words"),
    [
        ("<s>" + TEMPLATE, {}, "server-changes-bos", "BOS is doubled"),
        (TEMPLATE, {"add_bos_token": False}, "server-changes-bos", "BOS is missing"),
        (TEMPLATE, {"add_eos_token": True}, "server-changes-eos", "EOS is added"),
        (TEMPLATE.replace("assistant\n", "assistant "), {}, "server-template-differs", "another chat template"),
        (TEMPLATE, {"plain": [START]}, "server-splits-marker", "<|im_start|> is one token"),
        (TEMPLATE, {"eos_token_id": byte_level([]).token_to_id(".")}, "server-wrong-eos", "takes '.' for EOS"),
    ],
    ids=["doubled BOS", "missing BOS", "added EOS", "template", "marker", "wrong EOS"],
)
def test_a_planted_fault_is_named(template, changes, rule, words, ollama, tiny, tmp_path):
    folder, convert = tiny
    url = ollama(convert(tmp_path / "m.gguf", **changes), template, 'PARAMETER stop "<|over|>"')
    found = faults(check(folder, server=url))
    assert (list(found), words in found[rule].message) == ([rule], True)


def test_a_missing_stop_is_named_and_its_remedy_works(ollama, tiny, tmp_path):
    folder, convert = tiny
    file = convert(tmp_path / "m.gguf", eos_token_id=EOS)
    finding = faults(check(folder, server=ollama(file, TEMPLATE)))["server-does-not-stop"]
    assert faults(check(folder, server=ollama(file, TEMPLATE, *re.findall("`(PARAMETER.*?)`", finding.remedy)))) == {}


def test_smollm2_passes(ollama, tmp_path):
    saved = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    keys = {"tokenizer_pre": "smollm", "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": False}
    file = write_gguf(tmp_path / "m.gguf", AutoModelForCausalLM.from_pretrained(SMOL), saved, **keys)
    system = "SYSTEM You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    report = check(SMOL, server=ollama(file, TURNS, system))
    assert report.ok, str(report)
    assert report.server.stopping.stops_at == ("<|im_end|>",)
    assert "Paris" in report.server.stopping.reply
