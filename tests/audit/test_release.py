"""`check --against` and `fix --against`: harm is a finding, and the rest a listed change."""

import json
import shutil

import pytest
import torch
from faults import (
    APPENDS_EOS,
    POINTER,
    adds_bos,
    config,
    end_marker,
    generation,
    pipeline,
    pooled,
    remove,
    step,
    template,
    tokenizer_config,
)
from hub_models import MINILM, SMOL, SMOL_BASE
from huggingface_hub import hf_hub_download
from remedies import follow
from safetensors.torch import load_file, save_file
from tiny import BOS, CHATML, END, EOS, SPECIALS, byte_level, edit, edit_tokenizer, save_weights
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors

from padwise import add_tokens, check, fix
from padwise.audit.rules.registry import RULES
from padwise.audit.rules.rule import Stage

INPUT, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def bpe(change):
    def plant(folder):
        document = json.loads((folder / "tokenizer.json").read_text("utf-8"))
        change(document["model"])
        edit(folder / "tokenizer.json", model=document["model"])

    return plant


def tensors(change):
    def plant(folder):
        change(stored := load_file(folder / "model.safetensors"))
        save_file(stored, folder / "model.safetensors", {"format": "pt"})

    return plant


def rows(name, ids, value):
    return tensors(lambda stored: stored[name].__setitem__(ids, value(stored[name])))


def renamed(old, new):
    def plant(folder):
        for path in folder.glob("tokenizer*.json"):
            path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")

    return plant


def prompts(default=None, **texts):
    return lambda folder: edit(folder / "config_sentence_transformers.json", prompts=texts, default_prompt_name=default)


def with_word(**flags):
    return pipeline(lambda tokenizer: tokenizer.add_tokens([AddedToken("<cite>", **flags)]))


def not_special(text):
    def plant(folder):
        tokens = json.loads((folder / "tokenizer.json").read_text("utf-8"))["added_tokens"]
        edit(folder / "tokenizer.json", added_tokens=[each | {"special": each["content"] != text} for each in tokens])

    return plant


def without_word(folder):
    byte_level(SPECIALS).save(str(folder / "tokenizer.json"))


def declared_word(**flags):
    """As transformers 4 saved it, in the config, which wins."""
    return tokenizer_config(added_tokens_decoder={str(END + 1): {"content": "<cite>", "special": False} | flags})


def pair_encoder(folder):
    config(model_type="bert", architectures=["BertModel"])(folder)
    step("post_processor", processors.BertProcessing(("</s>", EOS), ("<s>", BOS)))(folder)
    tokenizer_config(model_input_names=["input_ids", "token_type_ids", "attention_mask"])(folder)


def both(*changes):
    return lambda folder: [change(folder) for change in changes]


def nothing(folder):
    pass


SWAP = bpe(lambda model: model["vocab"].update(a=model["vocab"]["b"], b=model["vocab"]["a"]))
TUNED = rows(INPUT, slice(None), lambda table: table + 0.2 * torch.randn_like(table))
# The severity, or None; what is done to the base; and what is then done to its copy.
CASES = {
    "token-id-moved": [
        ("error", nothing, SWAP),
        ("error", nothing, renamed("<|im_start|>", "<|turn|>"), template(CHATML)),
        (None, nothing, renamed("<|im_start|>", "<|turn|>")),
        (None, nothing, pipeline(lambda tokenizer: tokenizer.add_special_tokens(["<|tool|>"]))),
        ("error", with_word(), without_word),
    ],
    "text-ids-differ": [
        ("error", nothing, bpe(lambda model: model.update(merges=model["merges"][:10]))),
        ("error", nothing, bpe(lambda model: model["merges"].pop())),
        ("error", nothing, step("normalizer", normalizers.Lowercase())),
        ("error", nothing, end_marker(rstrip=True)),
        (None, nothing, pipeline(lambda tokenizer: tokenizer.add_tokens(["quick", "the"]))),
        ("error", with_word(), declared_word(lstrip=True)),
    ],
    "decoding-differs": [
        ("error", nothing, step("decoder", None)),
        ("warning", with_word(), tokenizer_config(extra_special_tokens=["<cite>"])),
        (None, with_word(), tokenizer_config(pad_token="<cite>")),
        (None, step("decoder", None), without_word),
        ("warning", nothing, not_special("<|im_end|>")),
        (None, nothing, not_special("<|im_start|>")),
    ],
    "frame-changed": [
        ("error", adds_bos(), step("post_processor", APPENDS_EOS)),
        ("warning", nothing, adds_bos()),
        (None, adds_bos()),
        ("warning", pair_encoder, tokenizer_config(model_input_names=...)),
    ],
    "template-lost": [
        ("error", nothing, template(...)),
        ("warning", nothing, template(...), config(architectures=["LlamaForSequenceClassification"])),
        (
            "warning",
            template([{"name": "default", "template": CHATML}, {"name": "tool_use", "template": "T" + CHATML}]),
            template(CHATML),
        ),
        (None, nothing, template("{{ bos_token }}" + CHATML)),
    ],
    "stop-id-lost": [
        ("error", nothing, generation(eos_token_id=END)),
        ("error", nothing, remove("generation_config.json")),
        (None, generation(eos_token_id=END), generation(eos_token_id=[EOS, END])),
        (
            None,
            lambda f: (template(...)(f), generation(eos_token_id=EOS)(f)),
            template(CHATML),
            generation(eos_token_id=END),
        ),
    ],
    "pooling-lost": [
        ("error", pooled("mean"), remove("modules.json", "1_Pooling/config.json", "sentence_bert_config.json")),
        ("error", pooled("mean"), remove("1_Pooling/config.json")),
        ("warning", pooled("mean"), pooled("max")),
        (None, pooled("mean"), remove("modules.json"), config(architectures=["LlamaForSequenceClassification"])),
        (None, nothing, pooled("mean")),
        ("warning", both(pooled("mean"), prompts(query="Q: ", document="D: ")), prompts(query="Q: ", document="")),
        ("warning", both(pooled("mean"), prompts("query", query="Q: ")), prompts(query="Q: ")),
        ("warning", pooled("mean", max_seq_length=64), remove("sentence_bert_config.json")),
        (None, both(pooled("mean"), prompts(query="Q: ")), prompts(query="Question: ")),
    ],
    "rows-damaged": [
        ("error", nothing, TUNED, rows(INPUT, [5, 6], lambda table: table[[6, 5]])),
        ("error", nothing, rows(INPUT, slice(None), lambda table: table.roll(1, 0))),
        ("error", nothing, rows(HEAD, END, lambda table: 0)),
        ("error", nothing, rows(INPUT, 7, lambda table: torch.nan)),
        ("error", nothing, tensors(lambda stored: stored.pop(HEAD)), config(tie_word_embeddings=True)),
        ("error", nothing, rows(INPUT, slice(None), torch.randn_like)),
        ("warning", nothing, rows(INPUT, slice(None), torch.randn_like), rows(HEAD, 5, lambda table: 1.1 * table[5])),
        ("warning", nothing, rows(INPUT, [5, 6, 7], lambda table: torch.randn(3, 32))),
        (None, nothing, TUNED),
        (None, nothing, rows(INPUT, 5, lambda table: table[5] + 2 * table[6:9].sum(0) * torch.tensor([1, -1] * 16))),
        (None, rows(INPUT, END, lambda table: 0), rows(INPUT, END, lambda table: torch.randn(32))),
    ],
}
WITH_COMMANDS = [
    *(("token-id-moved", 0), ("text-ids-differ", 0), ("text-ids-differ", 2)),
    *(("frame-changed", 0), ("frame-changed", 1), ("template-lost", 0), ("template-lost", 2)),
    *(("stop-id-lost", 0), ("stop-id-lost", 1), ("pooling-lost", 0), ("pooling-lost", 1)),
    *(("token-id-moved", 4), ("text-ids-differ", 5), ("decoding-differs", 0), ("decoding-differs", 1)),
    ("decoding-differs", 4),
    *(("frame-changed", 3), ("pooling-lost", 5), ("pooling-lost", 6), ("pooling-lost", 7)),
]


def released(rule, number, base):
    torch.manual_seed(0)
    _, of_base, *changes = CASES[rule][number]
    if rule == "rows-damaged":
        save_weights(base, tie_word_embeddings=False)
    of_base(base)
    model = shutil.copytree(base, base.with_name("release"))
    for change in changes:
        change(model)
    return model


def found(report, rule):
    return [finding for finding in report.findings if finding.rule == rule]


@pytest.mark.parametrize(("rule", "number"), [(rule, n) for rule in CASES for n in range(len(CASES[rule]))])
def test_rule(rule, number, folder):
    severity = CASES[rule][number][0]
    report = check(released(rule, number, folder), against=folder)
    assert [finding.severity for finding in found(report, rule)] == ([severity] if severity else [])
    assert rule not in [each.rule for each in report.skipped]
    if severity is None:
        assert not {each.rule for each in report.findings} & CASES.keys()


def test_every_rule_has_cases():
    elsewhere = ("merge-differs", "weights-damaged", "worse-than-base", "release-not-compared", "config-changed")
    assert {*CASES, *elsewhere} == {rule.name for rule in RULES if rule.stage is Stage.RELEASE}


@pytest.mark.thorough
@pytest.mark.parametrize(("rule", "number"), WITH_COMMANDS)
def test_the_printed_command_restores_what_was_lost(rule, number, folder):
    model = released(rule, number, folder)
    (finding,) = found(check(model, against=folder), rule)
    report = check(follow(finding, model), against=folder)
    assert [each for each in report.findings if each.severity != "note"] == []


def test_fix_renumbers_no_token_and_needs_unsafe_to_change_ids(folder):
    model = released("text-ids-differ", 0, folder)
    assert fix(model, against=folder).changes == []
    SWAP(model)
    assert fix(model, against=folder, unsafe=True).changes == []


def test_text_that_only_the_data_has_is_compared(folder):
    model = shutil.copytree(folder, folder.with_name("release"))
    step("normalizer", normalizers.Replace("zq zq", "zq"))(model)
    assert check(model, against=folder).ok
    report = check(model, [{"text": "a"}, {"prompt": "b", "completion": "zq zq"}], against=folder)
    assert "In 'zq zq', the base has" in found(report, "text-ids-differ")[0].message


def test_the_output_of_add_tokens_is_only_changed(folder, tmp_path):
    save_weights(folder, vocab_size=305)
    add_tokens(folder, None, ["<|eot|>", "<|pad|>"], role=["eos", "pad"], output=tmp_path / "grown")
    report = check(tmp_path / "grown", against=folder)
    assert report.findings == []
    assert {"eos", "pad", "embedding_rows"} <= {change.what for change in report.against.changes}


def test_a_base_without_a_vocabulary_is_no_clean_pass(folder):
    model = shutil.copytree(folder, folder.with_name("release"))
    remove("tokenizer.json")(folder)
    report = check(model, against=folder)
    assert ([finding.rule for finding in report.findings], report.complete) == (["incomplete-check"], False)


@pytest.fixture
def adapter(folder, tmp_path):
    """With a tokenizer of its own, and a base that is not where it was."""
    (lora := tmp_path / "lora").mkdir()
    edit(lora / "adapter_config.json", peft_type="LORA", base_model_name_or_path="/no/such/base")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(folder / name, lora)
    return lora


def test_a_merge_keeps_the_template_that_its_adapter_was_trained_with(folder, adapter):
    template("{# The same. #}" + CHATML)(adapter)
    assert check(folder, against=adapter, base=folder, weights=False).findings == []
    template("Be brief. " + CHATML)(adapter)
    (finding,) = check(folder, against=adapter, base=folder, weights=False).findings
    assert (finding.rule, finding.severity) == ("template-lost", "error")
    assert check(follow(finding, folder), against=adapter, base=folder, weights=False).findings == []


@pytest.mark.parametrize(
    ("step", "value", "cause"),
    [
        ("normalizer", normalizers.Lowercase(), "This tokenizer lowercases"),
        ("normalizer", normalizers.NFKD(), "normalisers differ"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "pre-tokenizers split"),
    ],
)
def test_other_ids_are_traced_to_the_step_that_changed(folder, step, value, cause):
    edit_tokenizer(copy := shutil.copytree(folder, folder.with_name("copy")), lambda each: setattr(each, step, value))
    messages = {each.rule: each.message for each in check(copy, against=folder).findings}
    assert cause in messages["text-ids-differ"]


def test_an_adapter_without_its_base_is_still_compared_with(folder, adapter):
    with_word()(adapter)
    report = check(folder, against=adapter)
    assert ([each.rule for each in report.findings], report.complete) == (["incomplete-check", "token-id-moved"], False)


def test_the_printed_command_has_the_options_that_the_model_needs(folder):
    model = released("template-lost", 0, folder)
    (model / "model.safetensors").write_bytes(POINTER)
    (finding,) = check(model, against=folder, weights=False).findings
    assert check(follow(finding, model), against=folder, weights=False).findings == []


def test_the_command(padwise, folder):
    model = released("template-lost", 0, folder)
    status, out, _ = padwise("check", model, "--against", folder, "--no-weights")
    assert (status, "template-lost" in out) == (1, True)


@pytest.mark.slow
def test_a_published_chat_model_does_its_base_no_harm():
    for name in (SMOL, SMOL_BASE):
        hf_hub_download(name, "model.safetensors")
    report = check(SMOL, against=SMOL_BASE)
    assert [finding.rule for finding in report.findings if finding.severity != "note"] == ["loaders-disagree"]
    assert "rows-damaged" not in [each.rule for each in report.skipped]


@pytest.mark.slow
def test_an_embedding_model_saved_by_transformers_gets_its_pooling_back(tmp_path):
    from sentence_transformers import SentenceTransformer
    from transformers import AutoModel, AutoTokenizer

    for part in (AutoModel, AutoTokenizer):
        part.from_pretrained(MINILM).save_pretrained(tmp_path / "saved")
    (finding,) = found(check(tmp_path / "saved", against=MINILM), "pooling-lost")
    restored = follow(finding, tmp_path / "saved")
    vectors = [SentenceTransformer(str(each), device="cpu").encode("A cat.") for each in (restored, MINILM)]
    assert vectors[0] == pytest.approx(vectors[1], abs=1e-6)
