"""What `check` does with a model that it can read only in part."""

import shutil

import pytest
from faults import NO_STOP, OWN_TOKENIZER, POINTER, remove, template, tokenizer_config, write
from tiny import CHATML, contents, edit, save_weights

from padwise import ModelError, PadwiseError, SafeTokenizer, check, fix


def rules(report):
    return [finding.rule for finding in report.findings]


@pytest.fixture
def orphan(tmp_path):
    (adapter := tmp_path / "lora").mkdir()
    edit(adapter / "adapter_config.json", peft_type="LORA", base_model_name_or_path="/no/such/base")
    return adapter


def test_an_adapter_without_its_base_gets_the_rules_on_its_own_tokenizer(orphan, folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(folder / name, orphan)
    tokenizer_config(pad_token="</s>")(orphan)
    report = check(orphan, [{"text": "a <|im_end|>"}], run=True)
    assert rules(report) == ["incomplete-check", "control-text-in-data", "pad-is-eos"]
    assert "turn-end-not-stop" in [each.rule for each in report.skipped if "base" in each.reason]
    assert (report.to_dict()["complete"], "No errors" in str(report)) == (False, False)
    assert rules(check(orphan, base=folder, weights=False)) == ["ids-disagree", "pad-is-eos"]


def test_an_adapter_with_nothing_else_is_no_clean_pass(orphan, folder):
    assert rules(check(orphan, [{"text": "a"}])) == ["incomplete-check"]
    assert str(check(orphan, ignore="incomplete-check")).endswith("The check is incomplete.\n")
    assert check(orphan, base=folder, weights=False).complete
    with pytest.raises(ModelError, match="names a base model that cannot be read"):
        SafeTokenizer(orphan)
    with pytest.raises(ModelError, match="is no adapter"):
        check(folder, base=folder)


def test_a_stand_in_for_the_tokenizers_code_is_checked_and_never_used(folder):
    OWN_TOKENIZER(folder)
    assert "TokenizersBackend stands in" in check(folder).findings[0].message
    with pytest.raises(ModelError, match=r"TokenizersBackend stands in.*--trust-remote-code"):
        SafeTokenizer(folder)
    tokenizer_config(auto_map=...)(folder)
    assert SafeTokenizer(folder).spec.eos.token == "</s>"


def test_a_tokenizer_that_only_its_own_code_reads_leaves_the_rules_on_the_configs(folder):
    for change in (OWN_TOKENIZER, remove("tokenizer.json"), write("words.dat", b"a 0")):
        change(folder)
    edit(folder / "config.json", pad_token_id=-1)
    assert rules(check(folder)) == ["incomplete-check", "id-out-of-range"]
    with pytest.raises(ModelError, match="--trust-remote-code"):
        SafeTokenizer(folder)


def test_an_absent_vocabulary_is_the_only_finding(folder):
    for change in (remove("tokenizer.json"), template(CHATML), write("extra_vocab.json", b"{}")):
        change(folder)
    report = check(folder)
    assert (rules(report), report.complete) == (["missing-vocabulary"], False)


def test_a_trainers_folder_names_its_checkpoints_the_latest_first(tmp_path):
    for step in (500, 1000):
        (tmp_path / f"checkpoint-{step}").mkdir()
    with pytest.raises(ModelError, match=r"checkpoint-1000 and checkpoint-500\. .*/checkpoint-1000"):
        check(tmp_path)


def test_a_checkout_without_lfs(folder, tmp_path):
    write("model.safetensors", POINTER)(folder)
    assert "--no-weights" in check(folder).findings[0].remedy
    report = check(folder, weights=False)
    assert report.findings == []
    assert "Skipped (the weights were left out): untrained-token" in str(report)
    NO_STOP(folder)
    assert fix(folder, tmp_path / "fixed", weights=False).report.findings == []
    assert contents(tmp_path / "fixed")["model.safetensors"] == POINTER
    with pytest.raises(PadwiseError, match="needs the weights"):
        check(folder, run=True, weights=False)


def test_weights_without_a_config_are_no_clean_pass(folder):
    save_weights(folder)
    remove("config.json")(folder)
    report = check(folder)
    assert (rules(report), report.complete) == (["incomplete-check"], False)
