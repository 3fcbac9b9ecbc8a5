"""Each fault is planted in a healthy file, and cured once by the printed remedy and once by `fix`."""

import json
import re

import gguf
import numpy as np
import pytest
from faults import calls, json_call
from gguf_files import llama_ids, llama_stop_ids, run_llama_tokenize, write_vocabulary
from tiny import BOS, CHATML, END, EOS, PAD, SPECIALS, START, byte_level, edit_tokenizer, slow, thorough
from tokenizers import AddedToken, normalizers

from padwise import check, fix
from padwise.audit.fixes import Retype, SetKey
from padwise.audit.rules.registry import RULES
from padwise.checkpoint.reading import read_checkpoint
from padwise.editing.gguf.draft import GgufDraft

TEMPLATE = "tokenizer.chat_template"
_TOKENIZER = byte_level(SPECIALS)
TOKENS = [_TOKENIZER.id_to_token(index) for index in range(END + 1)]
HEALTHY = {
    "model": "gpt2",
    "pre": "gpt-2",
    "tokens": TOKENS,
    "token_type": [1] * PAD + [3] * len(SPECIALS),
    "merges": [" ".join(pair) for pair in json.loads(_TOKENIZER.to_str())["model"]["merges"]],
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "padding_token_id": PAD,
    TEMPLATE: CHATML,
}
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
PIECES = {
    **dict.fromkeys(["pre", "merges", TEMPLATE]),
    "model": "llama",
    "tokens": ["<unk>", "<s>", "</s>", "▁", "a", "▁a", *_BYTES],
    "token_type": [2, 3, 3, 1, 1, 1, *[6] * 256],
    "scores": [-float(index) for index in range(262)],
    "bos_token_id": 1,
    "eos_token_id": 2,
    "padding_token_id": 0,
}
OWN_ENDING = {"tokens": [*TOKENS[:END], "<|done|>"], TEMPLATE: CHATML.replace("<|im_end|>", "<|done|>")}


def typed(token_id, kind):
    return {"token_type": [kind if index == token_id else each for index, each in enumerate(HEALTHY["token_type"])]}


FAULTS = {
    "no pre": ("gguf-pre-tokenizer", "error", {"pre": None}),
    "misspelt pre": ("gguf-pre-tokenizer", "error", {"pre": "gpt2"}),
    "no merges": ("gguf-vocabulary", "error", {"merges": None}),
    "a token twice": ("gguf-vocabulary", "error", {"tokens": [TOKENS[1], *TOKENS[1:]]}),
    "a merge without its token": ("gguf-vocabulary", "error", {"merges": [*HEALTHY["merges"], "z q"]}),
    "equal scores": ("gguf-vocabulary", "error", PIECES | {"scores": [-1000.0] * 262}),
    "signed id": ("gguf-value-type", "error", {"eos_token_id": np.int32(EOS)}),
    "flag as text": ("gguf-value-type", "error", {"add_bos_token": "false"}),
    "no eos": ("gguf-missing-id", "error", {"eos_token_id": None}),
    "no bos to add": ("gguf-missing-id", "error", {"bos_token_id": None, "add_bos_token": True}),
    "no bos to write": ("gguf-missing-id", "error", {"bos_token_id": None, TEMPLATE: "{{ bos_token }}" + CHATML}),
    "eos by default": ("gguf-missing-id", "warning", PIECES | {"eos_token_id": None}),
    "eos is a word": ("gguf-ordinary-id", "error", {"eos_token_id": 2}),
    "eot is a word": ("gguf-ordinary-id", "error", {"eot_token_id": 2}),
    "bos is a word": ("gguf-ordinary-id", "error", {"bos_token_id": 1, "add_bos_token": True}),
    "adds eos": ("gguf-adds-eos", "error", {"add_eos_token": True}),
    "normal marker": ("gguf-token-type", "error", typed(START, 1)),
    "unused marker": ("gguf-token-type", "error", typed(START, 5)),
    "unknown ending": ("turn-end-not-stop", "error", OWN_ENDING),
}
FIXABLE = [name for name, (rule, _, _) in FAULTS.items() if rule not in ("gguf-pre-tokenizer", "gguf-vocabulary")]
NEAR_MISSES = {
    "healthy": {},
    "pieces need no pre": PIECES,
    "the default, by name": {"pre": "default"},
    "a bos that nothing uses": {"bos_token_id": None},
    "a word as a bos that nothing uses": {"bos_token_id": 1},
    "a base model adds eos": {"add_eos_token": True, TEMPLATE: None},
    "an embedder adds eos": {"add_eos_token": True, "llama.pooling_type": 3},
    "a spelling that llama.cpp retypes": typed(END, 1),
    "a spare row as the pad": typed(PAD, 5),
}


def findings(path):
    return [each for each in check(path).findings if each.severity != "note"]


def following(remedy, keys):
    """The keys of the file that one gets by doing what the remedy says."""
    if found := re.search(r"[Ss]et tokenizer\.ggml\.(\w+) to (?:.* such as )?([\w-]+)", remedy):
        return keys | {found[1]: found[2] if found[1] == "pre" else json.loads(found[2])}
    if found := re.fullmatch(r"Set the type of (\d+) to (\d) \(.*\)\.", remedy):
        return keys | typed(int(found[1]), int(found[2]))
    if found := re.fullmatch(r"Store tokenizer\.ggml\.(\w+) as (UINT32|BOOL)\.", remedy):
        return keys | {found[1]: {"UINT32": int, "BOOL": json.loads}[found[2]](keys[found[1]])}
    assert remedy.startswith("Convert the model again")
    return HEALTHY | (PIECES if keys["model"] == "llama" else {})


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_once_and_its_remedy_cures_it(name, tmp_path):
    rule, severity, changes = FAULTS[name]
    found = findings(write_vocabulary(tmp_path / "a.gguf", **HEALTHY | changes))
    assert [(each.rule, each.severity) for each in found] == [(rule, severity)]
    assert findings(write_vocabulary(tmp_path / "b.gguf", **following(found[0].remedy, HEALTHY | changes))) == []


@pytest.mark.parametrize(
    "name", [name if name in ("signed id", "adds eos", "no eos") else slow(name) for name in FIXABLE]
)
def test_fix_cures_a_fault(name, tmp_path):
    repair = fix(write_vocabulary(tmp_path / "a.gguf", **HEALTHY | FAULTS[name][2]), tmp_path / "b.gguf")
    assert [each.finding.rule for each in repair.fixed] == [FAULTS[name][0]]
    assert [each for each in repair.report.findings if each.severity != "note"] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FIXABLE if FAULTS[name][1] == "error"])
def test_llama_cpp_shows_the_fault_until_it_is_fixed(name, tmp_path):
    def works(path):
        if (result := run_llama_tokenize(path, "<|im_start|>")).returncode:
            return False
        bos, stops = int(re.search(rb"BOS token += (\d+)", result.stderr)[1]), llama_stop_ids(path)
        return bos == BOS and llama_ids(path, "<|im_start|>") == [BOS, START] and END in stops and min(stops) >= PAD

    broken = write_vocabulary(
        tmp_path / "a.gguf", **HEALTHY | {"add_bos_token": True} | FAULTS[name][2] | _framed(name)
    )
    assert not works(broken)
    fix(broken, tmp_path / "b.gguf")
    assert works(tmp_path / "b.gguf")


def _framed(name):
    """llama-tokenize adds EOS only along with BOS, so each of these files adds BOS."""
    return {"add_bos_token": "true"} if name == "flag as text" else {}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name, tmp_path):
    assert findings(write_vocabulary(tmp_path / "a.gguf", **HEALTHY | NEAR_MISSES[name])) == []


def test_every_gguf_rule_has_a_fault():
    assert {rule.name for rule in RULES if rule.name.startswith("gguf-")} <= {rule for rule, _, _ in FAULTS.values()}


def test_without_a_tokenizer_the_other_rules_still_run(tmp_path):
    report = check(write_vocabulary(tmp_path / "a.gguf", **HEALTHY | OWN_ENDING | {"pre": "x", "add_eos_token": True}))
    assert {each.rule for each in report.findings} == {"gguf-pre-tokenizer", "gguf-adds-eos", "turn-end-not-stop"}
    assert "padwise does not know the pre-tokenizer 'x'" in {each.reason for each in report.skipped}


def test_an_unknown_tokenizer_model_is_cured_by_naming_the_original(folder, tmp_path):
    path = write_vocabulary(tmp_path / "a.gguf", **HEALTHY | {"model": "plamo2"})
    [found] = findings(path)
    assert (found.rule, found.severity, "--tokenizer" in found.remedy) == ("gguf-vocabulary", "error", True)
    assert check(path, tokenizer=folder).findings == []


@pytest.mark.slow
def test_llama_cpp_fails_on_a_character_without_byte_tokens(tmp_path):
    keys = {key: value[:6] if isinstance(value, list) else value for key, value in (HEALTHY | PIECES).items()}
    path = write_vocabulary(tmp_path / "a.gguf", **keys)
    assert [(each.rule, each.severity) for each in findings(path)] == [("gguf-vocabulary", "warning")]
    assert [run_llama_tokenize(path, text).returncode == 0 for text in ("a a", "a b")] == [True, False]


@pytest.mark.parametrize("changes", [{"merges": [1, 2]}, {"token_type": 7}, {TEMPLATE: ["a"]}])
def test_a_value_of_another_shape_is_named(changes, tmp_path):
    [found] = findings(write_vocabulary(tmp_path / "a.gguf", **HEALTHY | changes))
    assert (found.rule, next(iter(changes)) in found.message) == ("unreadable-file", True)


def test_a_text_and_a_key_of_the_architecture_can_be_set(tmp_path):
    draft = GgufDraft.of(read_checkpoint(write_vocabulary(tmp_path / "a.gguf", **HEALTHY | {"pre": "x"})))
    with (tmp_path / "b.gguf").open("wb") as file:
        draft.edited(SetKey("a.gguf", "tokenizer.ggml.pre", "gpt-2")).edited(
            SetKey("a.gguf", "llama.pooling_type", 1)
        ).write(file)
    assert (tmp_path / "b.gguf").read_bytes() == write_vocabulary(
        tmp_path / "c.gguf", **HEALTHY | {"llama.pooling_type": 1}
    ).read_bytes()


def test_a_stop_id_without_a_role_is_named(tmp_path):
    path = write_vocabulary(tmp_path / "model.gguf", **HEALTHY | {TEMPLATE: None})
    assert re.search(rf"stop +<\|im_end\|> +{END}", str(check(path)))


def test_a_hidden_tag_is_cured_by_its_type(tmp_path):
    template = CHATML.replace("{{ m.content }}", "{{ m.content.split('</think>')[-1] }}")

    def remedies(kind):
        keys = {"tokens": [*TOKENS, "</think>"], "token_type": [*HEALTHY["token_type"], kind], TEMPLATE: template}
        report = check(write_vocabulary(tmp_path / f"{kind}.gguf", **HEALTHY | keys))
        return [each.remedy for each in report.findings if each.rule == "decoding-hides-marker"]

    assert remedies(3)[0].startswith(f"Set the type of {len(TOKENS)} to 4")
    assert remedies(4) == []


def test_more_rows_than_tokens_cannot_be_loaded(tmp_path):
    rows = np.random.default_rng(0).normal(size=(len(TOKENS) + 3, 8)).astype(np.float32)
    (finding,) = findings(write_vocabulary(tmp_path / "a.gguf", {"token_embd.weight": rows}, **HEALTHY))
    assert (finding.rule, finding.severity) == ("gguf-vocabulary", "error")


def test_a_conversion_is_held_to_its_template_and_its_added_tokens(folder, tmp_path):
    edit_tokenizer(folder, lambda tokenizer: tokenizer.add_tokens(["<cite>"]))
    spare = {"tokens": [*TOKENS, f"[PAD{len(TOKENS)}]"], "token_type": [*HEALTHY["token_type"], 5]}
    report = check(write_vocabulary(tmp_path / "a.gguf", **HEALTHY | spare | {TEMPLATE: "A" + CHATML}), against=folder)
    assert [each.rule for each in report.findings] == ["token-id-moved", "template-lost"]
    assert "--run" not in str(report)


def verdicts(report):
    return [(each.rule, each.severity) for each in report.findings if each.severity != "note"]


def converted(folder, text, is_special, kind):
    """Add a token to the source, or take its piece of that text, and convert it with that token in the given type."""
    if text not in TOKENS:
        edit_tokenizer(folder, lambda each: each.add_tokens([AddedToken(text, special=is_special, normalized=False)]))
    tokens = list(dict.fromkeys([*TOKENS, text]))
    types = dict(zip(TOKENS, HEALTHY["token_type"], strict=True)) | {text: kind}
    keys = {"tokens": tokens, "token_type": list(types.values()), TEMPLATE: read_checkpoint(folder).template.text}
    return write_vocabulary(folder.with_name("a.gguf"), **HEALTHY | keys)


@pytest.mark.parametrize(
    ("text", "is_special", "kind", "expected"),
    [
        ("<cite>", False, 3, [("decoding-differs", "warning")]),
        ("<cite>", False, 4, []),
        thorough("<cite>", True, 1, [("text-ids-differ", "error")]),
        thorough("<cite>", True, 3, []),
        thorough("<cite>", True, 4, []),
        thorough("Ġpear", False, 5, [("decoding-differs", "error")]),
        thorough("Ġpear", False, 4, [("decoding-differs", "error")]),
        *(thorough(text, False, 3, []) for text in ("<|fim_prefix|>", "<unused7>", "<mask>")),
    ],
)
def test_a_tokens_type_is_held_to_the_source(text, is_special, kind, expected, folder):
    assert verdicts(check(converted(folder, text, is_special, kind), against=folder)) == expected


@pytest.mark.thorough
@pytest.mark.parametrize(("text", "kind"), [("<cite>", 3), ("<cite>", 1), ("<cite>", 5), ("Ġpear", 3), ("Ġpear", 4)])
def test_fix_gives_a_token_the_sources_type(text, kind, folder, tmp_path):
    repair = fix(converted(folder, text, False, kind), tmp_path / "b.gguf", against=folder, unsafe=True)
    assert (bool(repair.fixed), verdicts(check(tmp_path / "b.gguf", against=folder))) == (True, [])


@pytest.mark.thorough
@pytest.mark.parametrize(("is_special", "expected"), [(False, [("decoding-hides-marker", "warning")]), (True, [])])
def test_a_calls_hidden_tag_is_a_warning_if_the_source_shows_it(is_special, expected, folder):
    calls("<tool_call>" + json_call())(folder)
    assert verdicts(check(converted(folder, "<tool_call>", is_special, 3), against=folder)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "source"),
    [("gpt-2", "openai-community/gpt2"), ("phi-3", "phi-3-mini"), ("bert-bge", "google-bert/bert-base-uncased")],
)
def test_published_conversions_keep_each_tokens_treatment(name, source, shared, model_named):
    pair = (shared / f"models/gguf/ggml-vocab-{name}.gguf", model_named(source))
    for model, base in (pair, pair[::-1]):
        report = check(model, against=base, weights=False)
        assert "decoding-differs" not in [each.rule for each in (*report.findings, *report.skipped)]
        assert "whole in a text" not in " ".join(each.message for each in report.findings)


@pytest.mark.slow
def test_a_byte_token_that_is_typed_as_text_is_printed_by_its_spelling(shared, model_named, tmp_path):
    draft = GgufDraft.of(read_checkpoint(shared / "models/gguf/ggml-vocab-phi-3.gguf"))
    with (tmp_path / "a.gguf").open("wb") as file:
        draft.edited(Retype(draft.gguf.ids["<0x0A>"], 1)).write(file)
    report = check(tmp_path / "a.gguf", against=model_named("phi-3-mini"), weights=False)
    assert [each.severity for each in report.findings if "<0x0A> (13) spelled" in each.message] == ["error"]


def test_accents_that_llama_cpp_does_not_compose_are_a_note_until_the_data_has_them(folder, tmp_path):
    edit_tokenizer(folder, lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.NFC()))
    path = write_vocabulary(tmp_path / "a.gguf", **HEALTHY)
    for text, severity in (("caf\u00e9", "note"), ("cafe\u0301", "warning")):
        found = check(path, [{"text": text}], against=folder).findings
        assert [each.severity for each in found if each.rule == "text-ids-differ"] == [severity]


@pytest.mark.parametrize("key", ["llama.context_length", "llama.pooling_type", f"{TEMPLATE}.tool_use"])
def test_a_setting_of_another_type_is_named(key, tmp_path):
    (finding,) = findings(write_vocabulary(tmp_path / "a.gguf", **HEALTHY | {key: [1, 2]}))
    assert (finding.rule, key in finding.message) == ("unreadable-file", True)


def test_advice_on_training_does_not_use_llama_cpps_names(tmp_path):
    rows = np.random.default_rng(0).normal(size=(len(TOKENS), 8)).astype(np.float32)
    rows[END] = 0
    (finding,) = findings(write_vocabulary(tmp_path / "a.gguf", {"token_embd.weight": rows}, **HEALTHY))
    assert 'modules_to_save=["embed_tokens", "lm_head"]' in finding.remedy


def with_tensor_type(path, number):
    data = bytearray(path.read_bytes())
    for tensor in gguf.GGUFReader(path).tensors:
        at = tensor.field.offset + sum(part.nbytes for part in tensor.field.parts[:4])
        data[at : at + 4] = number.to_bytes(4, "little")
    path.write_bytes(data)


def test_a_gguf_file_with_an_unknown_tensor_type_is_checked_and_fixed(tmp_path):
    values = np.random.default_rng(0).standard_normal((len(HEALTHY["tokens"]), 32), np.float32)
    tensors = {"token_embd.weight": values, "blk.0.ffn_up.weight": values + 1}
    path = write_vocabulary(tmp_path / "a.gguf", tensors, **HEALTHY | {"add_eos_token": True})
    with_tensor_type(path, 137)
    assert [each.rule for each in findings(path)] == ["gguf-adds-eos"]
    assert fix(path, tmp_path / "b.gguf").report.ok
    changed = np.frombuffer(path.read_bytes(), np.uint8) != np.frombuffer((tmp_path / "b.gguf").read_bytes(), np.uint8)
    assert changed.sum() == 1


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-200], "it is cut short"),
        (lambda data: data[:60], "it is cut short"),
        (lambda data: b"PK" + data, "it is no GGUF file"),
        (lambda data: data[:4] + b"\x09" + data[5:], "version 9 of the GGUF format"),
    ],
)
def test_what_is_wrong_with_a_gguf_file_is_named(damage, words, tmp_path):
    path = write_vocabulary(tmp_path / "a.gguf", {"token_embd.weight": np.ones((2, 64), np.float32)}, tokens=["a", "b"])
    path.write_bytes(damage(path.read_bytes()))
    message = check(path).findings[0].message
    assert (words in message, "cut short" in message) == (True, "cut short" in words)
