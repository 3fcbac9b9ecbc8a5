"""Each rule on a model's files, with planted faults that raise it and near misses that do not."""

import shutil

import pytest
from faults import CASES, IDLE_MASK, NO_STOP, OWN_TOKENIZER, pooled, remove, tokenizer_config, write
from hub_models import HEALTHY, MINILM, MISTRAL, SMOL, SMOL_BASE, reference
from huggingface_hub import hf_hub_download
from tiny import CHATML, edit
from trl_templates import TEMPLATES, text_of, write_model

from padwise import check, fix
from padwise.audit.rules.registry import RULES
from padwise.audit.rules.rule import Stage
from padwise.audit.rules.runner import apply_rules
from padwise.audit.rules.subject import Needs, Subject
from padwise.checkpoint.reading import read_checkpoint
from padwise.checkpoint.spec import build_spec


def severities(report, rule):
    return {finding.severity for finding in report.findings if finding.rule == rule}


@pytest.mark.parametrize(
    ("rule", "case"),
    [pytest.param(rule, case, id=f"{rule}-{n}") for rule in CASES for n, case in enumerate(CASES[rule])],
)
def test_rule(rule, case, folder):
    severity, *changes = case
    for change in changes:
        change(folder)
    report = check(folder)
    assert severities(report, rule) == ({severity} if severity else set())
    assert severity or rule not in [skipped.rule for skipped in report.skipped if skipped.reason != "no data was given"]
    assert str(report)


def test_every_rule_has_a_fault_and_a_near_miss():
    names = {rule.name for rule in RULES if rule.stage is Stage.FILES}
    names -= {"placeholder-mismatch", "templates-disagree"}  # in test_images.py
    assert set(CASES) == {name for name in names if not name.startswith("gguf-")}  # those are in test_gguf_rules.py
    assert all({case[0] is None for case in cases} == {True, False} for cases in CASES.values())


def test_the_healthy_model_has_no_findings(folder):
    assert check(folder).findings == []


@pytest.mark.thorough
@pytest.mark.parametrize("name", HEALTHY)
def test_published_models_have_no_errors_and_only_their_known_warnings(name, model_named):
    report = check(model_named(name))
    known = {"missing-pad"} if reference(model_named(name)).pad_token is None else set()
    known |= {"loaders-disagree"} if name in (SMOL, SMOL_BASE) else set()
    known |= {"saved-padding"} if name.startswith("sentence-transformers/") else set()
    assert {finding.rule for finding in report.findings if finding.severity != "note"} == known
    assert report.ok


def test_a_garbled_call_stops_no_training_run_by_itself(folder):
    CASES["template-garbles-call"][0][1](folder)
    checkpoint = read_checkpoint(folder)
    in_training = Subject(checkpoint, build_spec(checkpoint), lacks=Needs.MODEL_AT_REST)
    found, _ = apply_rules(in_training, (), [Stage.FILES])
    assert [(each.rule, each.severity) for each in found] == [("template-garbles-call", "warning")]


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_published_template_reads_back(name, tmp_path):
    write_model(tmp_path, text_of(name), None)
    faults = [each.rule for each in check(tmp_path).findings if each.severity != "note"]
    found = [rule for rule in faults if rule.startswith(("template-garbles", "template-ends"))]
    # This one ends in the assistant's header, with no condition around it.
    assert found == (["template-ends-wrongly"] if name.startswith("llama3_1_v2") else [])


@pytest.mark.thorough
def test_own_code_that_finds_no_vocabulary_is_not_blamed_on_the_config(folder):
    code = b"from transformers import PreTrainedTokenizer\nclass OwnTokenizer(PreTrainedTokenizer):\n"
    code += b"    def __init__(self, vocab_file=None, **settings): open(vocab_file)\n"
    for change in (OWN_TOKENIZER, remove("tokenizer.json"), write("tokenization_own.py", code), write("a.csv", b"")):
        change(folder)
    (finding,) = check(folder, trust_remote_code=True).findings
    assert (finding.rule, "vocabulary may be missing" in finding.message) == ("incomplete-check", True)


@pytest.mark.thorough
def test_real_faults_are_named():
    assert "Digits" in next(f.message for f in check(SMOL).findings if f.rule == "loaders-disagree")
    assert "pads to 128" in check(MINILM).findings[0].message


@pytest.mark.parametrize("name", ["qwen3-no-vocabulary", "gpt-oss-no-vocabulary"])
def test_without_a_vocabulary_the_other_rules_still_run(name, model_named):
    report = check(model_named(name))
    assert [finding.rule for finding in report.findings] == ["missing-vocabulary"]
    skipped = {each.rule: each.reason for each in report.skipped}
    assert "turn-end-not-stop" not in skipped
    assert skipped["marker-splits"] == "there is no vocabulary file"


def test_one_broken_file_does_not_stop_the_other_rules(folder):
    for change in (write("config.json", b"{"), NO_STOP, tokenizer_config(pad_token="</s>")):
        change(folder)
    assert [finding.rule for finding in check(folder).findings] == [
        "unreadable-file",
        "turn-end-not-stop",
        "pad-is-eos",
    ]


@pytest.mark.slow
def test_a_base_model_with_a_chat_template_is_a_warning():
    hf_hub_download(SMOL_BASE, "model.safetensors")
    report = check(SMOL_BASE, chat_template=CHATML)
    assert severities(report, "turn-end-not-stop") == {"warning"}


@pytest.mark.parametrize(
    ("model_type", "files", "blamed"),
    [
        ("bert", {"vocab.txt": "version https://git-lfs.github.com/spec/v1\n"}, "vocab.txt"),
        (
            "bert",
            {"vocab.txt": "[UNK]\na\n", "tokenizer_config.json": '{"model_max_length": "9"}'},
            "tokenizer_config.json",
        ),
        ("gpt2", {"vocab.json": '{"a": 0}', "tokenizer_config.json": "{}"}, "merges.txt"),
    ],
)
def test_a_tokenizer_that_cannot_encode_is_blamed_on_the_right_file(tmp_path, model_type, files, blamed):
    edit(tmp_path / "config.json", model_type=model_type)
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    report = check(tmp_path, [{"text": "a"}])
    assert [(f.rule, f.locations[0].file) for f in report.findings if f.severity == "error" and f.locations] == [
        ("unreadable-file", blamed)
    ]
    assert "Safe recipe" not in str(report)


def test_one_fault_in_two_files_is_one_finding(folder):
    for name in ("config.json", "generation_config.json"):
        edit(folder / name, bos_token_id=-1)
    (finding,) = check(folder).findings
    assert [location.file for location in finding.locations] == ["config.json", "generation_config.json"]
    assert fix(folder).report.findings == []


def test_a_mask_without_a_row_is_an_error_once_the_data_spells_it(folder):
    for change in IDLE_MASK:
        change(folder)
    assert severities(check(folder, [{"text": "a"}]), "id-out-of-range") == {"warning"}
    assert severities(check(folder, [{"text": "a <mask>"}]), "id-out-of-range") == {"error"}


def test_the_length_to_check_against_is_sentence_transformers_own(folder):
    pooled("mean", max_seq_length=8)(folder)
    assert "will not fit in 8 tokens" in str(check(folder, [{"input_ids": [5] * 9}]))


def test_a_llama_2_tokenizer_differs_after_a_special_token(model_named, tmp_path):
    shutil.copytree(model_named(MISTRAL), tmp_path / "llama")
    edit(tmp_path / "llama/config.json", model_type="llama", architectures=["LlamaForCausalLM"])
    edit(tmp_path / "llama/tokenizer_config.json", chat_template=..., legacy=False)
    (finding,) = [each for each in check(tmp_path / "llama").findings if each.rule == "loaders-disagree"]
    assert "In 'Yes</s>No', transformers gives ['No'] where tokenizer.json gives ['▁No']" in finding.message
