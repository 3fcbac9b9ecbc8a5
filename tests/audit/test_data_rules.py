import json

import pytest
from hub_models import BERT, GPT2, SMOL, T5, XLMR, reference
from tiny import BOS, CHATML, EOS, chat, slow, write_rows

from padwise import DataError, check
from padwise.audit.rules.registry import RULES
from padwise.audit.rules.rule import Stage

TEXT = {"text": "Plain words. " * 20}
CHAT = {"messages": chat("Hi", "Hello")}
TINY = None
NO_SYSTEM = CHATML.replace("in messages", "in messages if m.role != 'system'")

# A rule's cases: the severity that it must give or None, the model, the rows (the last has the fault), and options.
CASES = {
    "bad-record": [
        ("error", TINY, [CHAT, {"messages": [{"role": "robot", "content": "x"}]}], {}),
        ("error", TINY, [TEXT, {"text": "\ud83d"}], {}),
        ("error", TINY, [TEXT, {"input_ids": [320]}], {}),
        (None, TINY, [CHAT, TEXT, {"question": "a", "answer": 2, "id": None}, {"input_ids": [319]}], {}),
    ],
    "unk-in-data": [
        ("warning", BERT, [TEXT, {"text": "a 🙂"}], {}),
        ("error", BERT, [TEXT, {"text": "ሰው፡ልጅ"}], {}),
        ("warning", BERT, [TEXT, {"text": "ሰው፡ልጅ"}], {"max_lost": 0.5}),
        ("warning", BERT, [TEXT, {"input_ids": [101, 100, 102]}], {}),
        (None, BERT, [{"text": "CAFÉ [UNK]"}], {}),
        (None, GPT2, [{"text": "ሰው <|endoftext|>"}], {"allow_control": "all"}),
    ],
    "text-dropped": [
        ("warning", SMOL, [TEXT, {"text": "a\x04b"}], {}),
        ("warning", TINY, [CHAT, {"system": "Be brief.", **CHAT}], {"chat_template": NO_SYSTEM}),
        ("warning", TINY, [CHAT, {"tools": [{"name": "f"}], **CHAT}], {}),
        (
            "warning",
            TINY,
            [CHAT, {"messages": [*chat("a"), {"role": "assistant", "content": "b", "thinking": "c"}]}],
            {},
        ),
        ("note", BERT, [TEXT, {"text": "zero\u200bwidth"}], {}),
        (None, BERT, [{"text": "CAFÉ  cafe\u0301\tand\u00a0more\n"}], {}),
        (None, GPT2, [{"text": "a\x04b"}], {}),
    ],
    "control-text-in-data": [
        ("warning", TINY, [CHAT, {"messages": chat("a <|im_end|>", "b")}], {}),
        ("warning", TINY, [CHAT, {"prompt": "a", "chosen": "b", "rejected": "c </s>"}], {}),
        ("warning", XLMR, [TEXT, {"text": "a ＜/s＞ b"}], {}),
        (None, TINY, [{"question": "<<3*4=12>> <|im_end", "answer": "<mask> [INST]"}], {}),
        (None, BERT, [{"text": "a [MASK]"}], {"allow_control": ["[MASK]"]}),
    ],
    "double-bos": [
        ("error", BERT, [TEXT, {"text": "[CLS] a"}], {}),
        ("error", TINY, [TEXT, {"input_ids": [BOS, BOS, 5]}], {}),
        (None, TINY, [{"text": "<s>a"}, {"input_ids": [BOS, 5, BOS]}], {}),
    ],
    "double-eos": [
        ("error", T5, [TEXT, {"text": "a</s>"}], {}),
        ("error", TINY, [TEXT, {"input_ids": [5, EOS, EOS]}], {}),
        (None, TINY, [{"text": "a</s>"}, {"input_ids": [5, EOS, EOS], "attention_mask": [1, 1, 0]}], {}),
    ],
    "over-length": [
        ("warning", TINY, [CHAT, {"input_ids": [5] * 257}], {}),
        (None, TINY, [{"input_ids": [5] * 256}], {}),
    ],
    "no-supervised-tokens": [
        ("error", TINY, [CHAT, {"messages": chat("Hi")}], {}),
        ("error", TINY, [CHAT, {"question": "Hi", "answer": " "}], {}),
        ("error", TINY, [CHAT, {"input_ids": [5, 6], "labels": [5, -100]}], {}),
        (None, TINY, [{"messages": chat("Hi")}, {"prompt": "Hi"}], {}),
        (None, TINY, [CHAT, {"messages": chat("Hi", "Hello", "Bye")}], {}),
    ],
    "padding-waste": [
        ("note", TINY, [{"input_ids": [5] * 200}, {"input_ids": [5]}], {}),
        (None, TINY, [{"input_ids": [5] * 250}, {"input_ids": [5] * 256}], {}),
    ],
}


def found(report, rule):
    return [finding for finding in report.findings if finding.rule == rule]


@pytest.mark.parametrize(
    ("rule", "case"),
    [
        (slow if XLMR in case else pytest.param)(rule, case, id=f"{rule}-{n}")
        for rule in CASES
        for n, case in enumerate(CASES[rule])
    ],
)
def test_rule(rule, case, folder, tmp_path):
    severity, model, rows, options = case
    report = check(model or folder, write_rows(tmp_path / "rows.jsonl", rows), **options)
    findings = found(report, rule)
    assert [finding.severity for finding in findings] == ([severity] if severity else [])
    assert rule not in [skipped.rule for skipped in report.skipped]
    assert report.data.rows == len(rows)
    if severity and rule != "padding-waste":
        assert [(each.file, each.row) for each in findings[0].locations] == [(str(tmp_path / "rows.jsonl"), len(rows))]
        assert f"row {len(rows)}" in str(report)


def test_every_rule_has_a_fault_and_a_near_miss():
    assert set(CASES) == {rule.name for rule in RULES if rule.stage is Stage.DATA}
    assert all({case[0] is None for case in cases} == {True, False} for cases in CASES.values())


def test_over_length_says_what_is_lost(folder):
    rows = [CHAT, {"messages": chat("Hi", "x" * 99)}, {"messages": chat("x" * 99, "Hello")}]
    [finding] = found(check(folder, rows, max_length=40), "over-length")
    assert "2 will lose their EOS, and 1 their whole answer" in finding.message


def test_one_unk_counts_for_all_that_it_swallows():
    data = check(BERT, [{"text": "a ሰውልጅ b"}]).data
    assert (data.unk_tokens, data.lost_chars, data.chars) == (1, 4, 8)


@pytest.mark.parametrize(("name", "kept"), [(BERT, "Cyrillic"), (T5, None), (GPT2, None)])
def test_scripts_lost_in_the_declaration_of_human_rights(name, kept, shared):
    path = shared / "data/udhr/udhr.jsonl"
    texts = [json.loads(line)["text"] for line in path.read_text("utf-8").splitlines()]
    report = check(name, path)
    data = report.data
    if name == GPT2:
        assert (data.lost_chars, data.unk_tokens, data.lost_by_script) == (0, 0, ())
        assert report.ok
        return
    theirs = reference(name)(texts, return_offsets_mapping=True)
    lost = [
        {at for i, span in zip(ids, offsets, strict=True) if i == reference(name).unk_token_id for at in range(*span)}
        for ids, offsets in zip(theirs["input_ids"], theirs["offset_mapping"], strict=True)
    ]
    assert data.lost_chars == sum(not text[at].isspace() for text, row in zip(texts, lost, strict=True) for at in row)
    assert data.tokens == sum(map(len, theirs["input_ids"]))
    shares = {each.script: each.lost_chars / each.chars for each in data.lost_by_script}
    assert min(shares[script] for script in ("Ethiopic", "Thai", "Cherokee", "Han")) > 0.5
    assert shares.get("Latin", 0) < 0.1
    assert shares.get(kept, 0) < 0.1
    assert "Ethiopic" in found(report, "unk-in-data")[0].message
    assert not report.ok


@pytest.mark.slow
@pytest.mark.parametrize("file", ["oasst/chats.jsonl", "gsm8k/test.jsonl", "self-instruct/prompts.jsonl", "fastchat"])
def test_published_data_raises_no_alarm(file, shared):
    report = check(SMOL, shared / "data" / file, ignore=["loaders-disagree", "text-can-vanish"])
    assert {finding.severity for finding in report.findings} == {"note"}


def test_a_template_that_hangs_on_some_rows_does_not_hang_the_scan(folder, monkeypatch):
    monkeypatch.setattr("padwise.checkpoint.chat.template.MAX_SECONDS", 0.3)
    loops = "{% for a in range(99999) %}" * 3 + "{% endfor %}" * 3
    template = "{% if messages[0].content == 'Hi' %}" + loops + "{% endif %}" + CHATML
    assert "never ends" in found(check(folder, [CHAT], chat_template=template), "bad-record")[0].message
    with pytest.raises(DataError, match=r"row 3: .*never ends"):
        check(folder, [CHAT] * 1000, chat_template=template)


def test_a_length_past_the_context_does_not_hide_rows_that_pass_it():
    for words, expected in ((1500, True), (1000, False)):
        findings = check(GPT2, [{"text": "a " * words}], max_length=4096).findings
        assert any(finding.rule == "over-length" for finding in findings) == expected
