"""Each remedy of the rules on files and weights is followed to the letter, and its finding is then gone."""

import json
import shutil

import faults
import pytest
from faults import adds_bos, config, end_marker, generation_block, pipeline, pooled, remove, template, tokenizer_config
from remedies import follow, set_as_told
from tiny import BOS, CHATML, END, PAD, edit, save_weights, write_chat_model

from padwise import check, fix
from padwise.audit.rules.registry import RULES
from padwise.audit.rules.rule import Stage


def from_the_original(*names):
    return lambda folder: [shutil.copy(write_chat_model(folder.with_name(n + "s")) / n, folder) for n in names]


def not_special(folder):
    tokens = json.loads((folder / "tokenizer.json").read_text("utf-8"))["added_tokens"]
    edit(folder / "tokenizer.json", added_tokens=[t | {"special": "think" not in t["content"]} for t in tokens])


def without_limits(folder):
    edit(folder / "tokenizer.json", truncation=None)


def with_weights(*changes, **settings):
    return lambda folder: [save_weights(folder, **settings), *(change(folder) for change in changes)]


def planted(rule, number):
    return lambda folder: [change(folder) for change in faults.CASES[rule][number][1:]]


COMMAND, SETTING, FIX = "a command", "a key and its value", "`padwise fix`, which the report names"
# The rule, its fault, and what the remedy says. A remedy in words is quoted, and followed by hand.
REMEDIES = [
    ("unreadable-file", planted("unreadable-file", 0), "download it again", from_the_original("config.json")),
    ("missing-vocabulary", remove("tokenizer.json"), "Copy the tokenizer's files", from_the_original("tokenizer.json")),
    ("stale-token-map", planted("stale-token-map", 0), "same token in both", faults.token_map(eos_token="</s>")),
    ("token-not-in-vocabulary", tokenizer_config(pad_token="<p>"), "Name a token", tokenizer_config(pad_token="<pad>")),
    *(("id-out-of-range", planted("id-out-of-range", number), SETTING, None) for number in range(5)),
    ("id-out-of-range", with_weights(vocab_size=END), FIX, None),
    ("ids-disagree", planted("ids-disagree", 0), "one pad id in every file", config(pad_token_id=PAD)),
    ("ids-disagree", planted("ids-disagree", 2), SETTING, None),
    ("missing-pad", tokenizer_config(pad_token=None), "an unused special token", tokenizer_config(pad_token="<pad>")),
    ("template-fails", planted("template-fails", 0), "Mend the template", template(CHATML)),
    ("template-garbles-text", planted("template-garbles-text", 0), "content as it is", template(CHATML)),
    ("template-garbles-call", planted("template-garbles-call", 0), "`| safe`", faults.calls(faults.json_call())),
    ("template-ends-wrongly", planted("template-ends-wrongly", 0), "only under {% if add_gen", template(CHATML)),
    ("turn-end-not-stop", faults.NO_STOP, SETTING, None),
    ("turn-end-not-stop", with_weights(template(CHATML.replace("im_end", "eot"))), COMMAND, None),
    ("stops-in-one-runtime", planted("stops-in-one-runtime", 0), "eos_token", tokenizer_config(eos_token="<|done|>")),
    ("stop-suppressed", planted("stop-suppressed", 0), SETTING, None),
    ("eos-not-stop", planted("eos-not-stop", 0), SETTING, None),
    ("generation-prompt-differs", planted("generation-prompt-differs", 2), "Write that header", template(CHATML)),
    (
        "generation-block-wrong",
        planted("generation-block-wrong", 0),
        "end it after the turn end",
        generation_block("{% generation %}" + faults.TURN + "{% endgeneration %}"),
    ),
    ("decoding-hides-marker", planted("decoding-hides-marker", 0), '"special" to false', not_special),
    ("flag-ignored", planted("flag-ignored", 0), "Correct the flag", tokenizer_config(add_eos_token=False)),
    ("stale-post-processor", adds_bos(1), "Write the vocabulary's ids", adds_bos(BOS)),
    ("marker-splits", end_marker(single_word=True), '"single_word": false', end_marker(single_word=False)),
    (
        "marker-splits",
        tokenizer_config(split_special_tokens=True),
        "Set split_special_tokens to false",
        tokenizer_config(split_special_tokens=False),
    ),
    ("marker-splits", with_weights(planted("marker-splits", 2)), COMMAND, None),
    (
        "loaders-disagree",
        planted("loaders-disagree", 0),
        'tokenizer_class "TokenizersBackend"',
        tokenizer_config(tokenizer_class="TokenizersBackend"),
    ),
    ("loaders-disagree", planted("loaders-disagree", 1), SETTING, None),
    ("saved-padding", pipeline(lambda tokenizer: tokenizer.enable_truncation(8)), "truncation to null", without_limits),
    ("module-missing", planted("module-missing", 0), "Copy the modules' folders", pooled("mean")),
    ("pooling-lacks-token", pooled("lasttoken"), COMMAND, None),
    ("tie-mismatch", with_weights(config(tie_word_embeddings=True), tie_word_embeddings=False), SETTING, None),
    ("weights-do-not-fit", with_weights(config(vocab_size=305)), SETTING, None),
]
ELSEWHERE = {
    *("placeholder-mismatch", "templates-disagree"),  # in test_images.py
    *("incomplete-check", "tokenizer-mismatch"),  # in test_incomplete.py and test_weight_rules.py
    *("untrained-token", "adapter-freezes-token", "adapter-does-not-fit"),  # in test_tuning.py
    *(
        "pad-is-eos",
        "template-adds-bos",
        "text-can-vanish",
    ),  # whose advice is for the user's code
}


def findings(rule, *arguments, **options):
    return [finding for finding in check(*arguments, **options).findings if finding.rule == rule]


def adapter_of(folder):
    (adapter := folder.with_name("lora")).mkdir()
    edit(adapter / "adapter_config.json", peft_type="LORA", task_type="CAUSAL_LM", base_model_name_or_path=str(folder))
    return adapter


def ids(cases):
    return [f"{rule}-{number}" for number, (rule, *_) in enumerate(cases)]


def test_every_rule_on_files_or_weights_is_here():
    names = {rule.name for rule in RULES if rule.stage in (Stage.FILES, Stage.WEIGHTS)}
    assert {name for name in names if not name.startswith("gguf-")} == {rule for rule, *_ in REMEDIES} | ELSEWHERE


@pytest.mark.thorough
@pytest.mark.parametrize(("rule", "fault", "told", "by_hand"), REMEDIES, ids=ids(REMEDIES))
def test_on_a_model(rule, fault, told, by_hand, folder, tmp_path):
    fault(folder)
    finding, mended = findings(rule, folder)[0], folder
    if told is COMMAND:
        mended = follow(finding, folder)
    elif told is SETTING:
        set_as_told(finding, folder)
    elif told is FIX:
        assert f"`padwise fix` repairs {rule}" in str(check(folder))
        fix(folder, mended := tmp_path / "fixed")
    else:
        assert told in finding.remedy
        by_hand(folder)
    assert findings(rule, mended) == []


ON_ADAPTERS = [case for case in REMEDIES if case[2] is not COMMAND or case[0] == "pooling-lacks-token"]


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "fault", "told", "by_hand"), ON_ADAPTERS, ids=ids(ON_ADAPTERS))
def test_on_an_adapter_whose_base_has_the_fault(rule, fault, told, by_hand, folder):
    fault(folder)
    finding, base = findings(rule, adapter := adapter_of(folder))[0], folder
    assert finding.fix is None
    assert str(folder) in finding.remedy
    if "`padwise fix" in finding.remedy and "--base DIR" in finding.remedy:
        base = follow(finding, adapter)
    else:
        (by_hand or (lambda folder: set_as_told(finding, folder)))(folder)
    assert findings(rule, adapter, base=base) == []


def test_an_adapters_own_tokenizer_is_mended_in_it_and_its_stop_id_in_its_base(folder, tmp_path):
    adapter = adapter_of(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(folder / name, adapter)
    pipeline(lambda tokenizer: tokenizer.enable_truncation(8))(adapter)
    for change in (template(...), faults.NO_STOP, faults.weights(lambda table: 0)):
        change(folder)
    repair = fix(adapter, tmp_path / "fixed")
    assert [each.finding.rule for each in repair.fixed] == ["saved-padding"]
    (finding,) = findings("turn-end-not-stop", tmp_path / "fixed")
    assert (finding.severity, finding.fix, "base model" in finding.message) == ("error", None, False)
    assert findings("turn-end-not-stop", adapter, base=follow(finding, adapter)) == []
