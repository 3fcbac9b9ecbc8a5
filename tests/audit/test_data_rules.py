import json
import textwrap

import pytest
from hub_models import BERT, GPT2, SMOL, T5, XLMR, reference
from tiny import BOS, CHATML, EOS, chat, slow, write_rows

from padwise import DataError, SafeTokenizer, check
from padwise.audit.rules.registry import RULES
from padwise.audit.rules.rule import Stage

TEXT = {"text": "Plain words. " * 20}
CHAT = {"messages": chat("Hi", "Hello")}
TINY = None
NO_SYSTEM = CHATML.replace("in messages", "in messages if m.role != 'system'")
NO_THINK = CHATML.replace("m.content", "m.content | replace('/no_think', '')")
LAST_THOUGHT = CHATML.replace(
    "{{ m.content }}", "{% if loop.last %}{{ m.reasoning_content }}{% endif %}{{ m.content }}"
)
THOUGHT = {"role": "assistant", "content": "b", "reasoning_content": "c"}


def calls_as(arguments):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}" + arguments + "{% endfor %}"
    return {
        "chat_template": CHATML.replace(
            "{{ m.content }}", "{% if 'tool_calls' in m %}" + calls + "{% else %}{{ m.content }}{% endif %}"
        )
    }


def calling(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"messages": [*chat("a"), {"role": "assistant", "tool_calls": [call]}]}


AS_JSON = calls_as("{{ c.function.arguments | tojson }}")
BY_HAND = calls_as('{ {% for k, v in c.function.arguments.items() %}"{{ k }}": "{{ v }}"{% endfor %} }')
PAIR = {"prompt": "a", "chosen": "b", "rejected": "c"}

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
        ("warning", TINY, [CHAT, {"messages": chat("a /no_think", "b")}], {"chat_template": NO_THINK}),
        ("warning", TINY, [CHAT, {"messages": [*chat("a"), THOUGHT] * 2}], {"chat_template": LAST_THOUGHT}),
        (None, TINY, [{"messages": [*chat("a"), THOUGHT]}], {"chat_template": LAST_THOUGHT}),
        (
            None,
            TINY,
            [{"prompt": [*chat("a"), THOUGHT, *chat("a")], "completion": [THOUGHT]}],
            {"chat_template": LAST_THOUGHT},
        ),
        ("warning", TINY, [CHAT, {"messages": [*chat("a"), {**chat("a", "b")[1], "tool_calls": []}]}], AS_JSON),
        (None, TINY, [{"messages": [*chat("a"), {**chat("a", "b")[1], "tool_calls": []}]}], {}),
        ("warning", TINY, [CHAT, calling({"a": "b"})], calls_as("{{ c.function.arguments.keys() | join }}")),
        ("note", BERT, [TEXT, {"text": "zero\u200bwidth"}], {}),
        (None, BERT, [{"text": "CAFÉ  cafe\u0301\tand\u00a0more\n"}], {}),
        (None, GPT2, [{"text": "a\x04b"}], {}),
    ],
    "tool-call-garbled": [
        ("warning", TINY, [CHAT, calling('{"a": 1}')], AS_JSON),
        ("warning", TINY, [CHAT, calling({"a": 1})], calls_as("{{ c.function.arguments }}")),
        (
            "warning",
            TINY,
            [CHAT, calling({"a": 1}) | {"tools": [{"name": "f", "parameters": {"properties": {"b": None}}}]}],
            AS_JSON,
        ),
        ("error", TINY, [calling({"a": "b"}), calling({"a": 'say "b"'})], BY_HAND),
        (None, TINY, [calling({"a": None, "b": ['"']}), calling({})], AS_JSON),
        (None, TINY, [calling('{"a": 1}')], calls_as("{{ c.function.arguments }}")),
    ],
    "unused-column": [
        ("warning", TINY, [CHAT, {"question": "Which?", "options": ["red", "blue"], "answer": "B"}], {}),
        ("warning", T5, [TEXT, {**TEXT, "summary": "Few."}], {}),
        ("warning", TINY, [CHAT, {**CHAT, "remark": "The user has asked this before."}], {}),
        (None, TINY, [{**CHAT, "id": None, "history": []}, {"input_ids": [5], **TEXT}], {}),
    ],
    "chosen-equals-rejected": [
        ("warning", TINY, [PAIR, {**PAIR, "rejected": "b"}], {}),
        ("warning", TINY, [PAIR, {**PAIR, "prompt": "word " * 50}], {"max_length": 60}),
        (None, TINY, [{**PAIR, "prompt": "word " * 20}], {}),
    ],
    "prompts-differ": [
        ("warning", TINY, [PAIR, {"chosen": chat("a", "b"), "rejected": chat("c", "d")}], {}),
        ("warning", TINY, [PAIR, {"chosen": "Human: a Assistant: b", "rejected": "Human: c Assistant: d"}], {}),
        (
            None,
            TINY,
            [{"chosen": chat("a", "b", "c", "d"), "rejected": chat("a", "e")}, {"chosen": "a", "rejected": "b"}],
            {},
        ),
    ],
    "lines-as-documents": [
        (
            "warning",
            TINY,
            ["It rained. We sat by the window and we", "talked. It went on raining, and so we", "slept."],
            {},
        ),
        (None, TINY, [{"text": "It rained. We sat by the window and we"}, {"text": "talked"}] * 3, {}),
    ],
    "control-text-in-data": [
        ("warning", TINY, [CHAT, {"messages": chat("a <|im_/no_thinkend|>", "b")}], {"chat_template": NO_THINK}),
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
        (None, TINY, [{"input_ids": [5] * 20}, {"input_ids": [5] * 21}], {}),
        (None, TINY, [*[{"input_ids": [5] * 256}] * 3, {"input_ids": [5]}], {}),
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
    data = write_rows(tmp_path / "rows.jsonl", rows)
    if isinstance(rows[0], str):
        (data := tmp_path / "rows.txt").write_text("\n".join(rows))
    report = check(model or folder, data, **options)
    findings = found(report, rule)
    assert [finding.severity for finding in findings] == ([severity] if severity else [])
    assert rule not in [skipped.rule for skipped in report.skipped]
    assert report.data.rows == len(rows)
    if severity and rule not in ("padding-waste", "lines-as-documents"):
        assert [(each.file, each.row) for each in findings[0].locations] == [(str(tmp_path / "rows.jsonl"), len(rows))]
        assert f"row {len(rows)}" in str(report)


def test_every_rule_has_a_fault_and_a_near_miss():
    on_images = {"bad-image", "image-cut", "placeholder-mismatch"}  # in test_images.py
    assert {*CASES, *on_images} == {rule.name for rule in RULES if rule.stage is Stage.DATA}
    assert all({case[0] is None for case in cases} == {True, False} for cases in CASES.values())


def test_over_length_says_what_is_lost(folder):
    rows = [CHAT, {"messages": chat("Hi", "x" * 99)}, {"messages": chat("x" * 99, "Hello")}]
    [finding] = found(check(folder, rows, max_length=40), "over-length")
    assert "2 will lose their EOS, and 1 their whole answer" in finding.message


def test_one_unk_counts_for_all_that_it_swallows():
    data = check(BERT, [{"text": "a ሰውልጅ b"}]).data
    assert (data.unk_tokens, data.lost_chars, data.chars) == (1, 4, 8)


@pytest.mark.thorough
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


@pytest.mark.thorough
def test_a_template_that_hangs_on_some_rows_does_not_hang_the_scan(folder, monkeypatch):
    monkeypatch.setattr("padwise.checkpoint.chat.template.MAX_SECONDS", 0.3)
    loops = "{% for a in range(99999) %}" * 3 + "{% endfor %}" * 3
    template = "{% if messages[0].content == 'Hi' %}" + loops + "{% endif %}" + CHATML
    assert "never ends" in found(check(folder, [CHAT], chat_template=template), "bad-record")[0].message
    with pytest.raises(DataError, match=r"row 3: .*never ends"):
        check(folder, [CHAT] * 1000, chat_template=template)


@pytest.mark.thorough
def test_a_length_past_the_context_does_not_hide_rows_that_pass_it():
    for words, expected in ((1500, True), (1000, False)):
        findings = check(GPT2, [{"text": "a " * words}], max_length=4096).findings
        assert any(finding.rule == "over-length" for finding in findings) == expected


def test_a_column_about_the_row_is_only_a_note(folder):
    row = {**CHAT, "prompt": "Hi", "prompt_id": "7", "source": "the second export of the forum", "votes": 3}
    (found,) = (each for each in check(folder, [row]).findings if each.rule == "unused-column")
    assert (found.severity, "'prompt', 'prompt_id', 'source' and 'votes'" in found.message) == ("note", True)


def test_wrapped_prose_is_told_from_a_row_a_line(folder, tmp_path):
    def rules(text, **options):
        (tmp_path / "a.txt").write_text(text)
        return [each.rule for each in check(folder, tmp_path / "a.txt", **options).findings]

    prose = textwrap.fill("The tide was out. We walked over the sand to the far side of the bay, and waited. " * 6, 60)
    assert "lines-as-documents" in rules(prose)
    assert "lines-as-documents" not in rules(prose, documents=True)
    assert "lines-as-documents" not in rules("how to walk over the sand when the tide is out\n" * 9)
    assert "lines-as-documents" not in rules("The tide was out. We walked over the sand.\n" * 9)


def test_each_answer_of_a_row_is_scanned(folder):
    rows = [{"prompt": "a", "completions": ["b", "c </s>", "d"]}, {"prompt": "a", "completion": "</s>", "label": False}]
    report = check(folder, rows)
    assert sum(report.data.lengths.values()) == 4
    assert [each.rows for each in report.findings if each.rule == "control-text-in-data"] == [2]


def without_last(rows, options):
    return rows[:-1], options


def last_row(row):
    return lambda rows, options: ([*rows[:-1], row], options)


def option(**more):
    return lambda rows, options: (rows, options | more)


# The rule, the number of its planted case, a quote from the remedy, and what that does to the rows or the options.
REMEDIES = [
    ("bad-record", 0, "remove these rows", without_last),
    ("unk-in-data", 0, "replace the characters", last_row({"text": "a :)"})),
    ("text-dropped", 1, "use another template", option(chat_template=CHATML)),
    ("tool-call-garbled", 3, "with `tojson`", option(**AS_JSON)),
    ("unused-column", 0, "or remove it", last_row({"question": "Which?", "answer": "B"})),
    ("chosen-equals-rejected", 1, "raise the length", option(max_length=512)),
    ("prompts-differ", 0, "remove these rows", without_last),
    ("lines-as-documents", 0, "Pass --documents", option(documents=True)),
    ("control-text-in-data", 1, "pass --allow-control", option(allow_control=["<|im_end|>"])),
    ("double-bos", 0, "Remove the BOS", last_row({"text": "a"})),
    ("double-eos", 1, "Remove the EOS", last_row({"input_ids": [5, EOS]})),
    ("over-length", 0, "drop these rows", without_last),
    ("no-supervised-tokens", 1, "Give them an answer", last_row({"question": "Hi", "answer": "Hello"})),
]


@pytest.mark.thorough
@pytest.mark.parametrize(("rule", "number", "told", "change"), REMEDIES, ids=[each[0] for each in REMEDIES])
def test_a_remedy_followed_to_the_letter_ends_its_finding(rule, number, told, change, folder, tmp_path):
    _, model, rows, options = CASES[rule][number]

    def findings(rows, options):
        if isinstance(rows[0], str):
            (tmp_path / "rows.txt").write_text("\n".join(rows))
        data = tmp_path / "rows.txt" if isinstance(rows[0], str) else write_rows(tmp_path / "rows.jsonl", rows)
        return found(check(model or folder, data, **options), rule)

    assert told in findings(rows, options)[0].remedy
    assert findings(*change(rows, options)) == []


def test_a_files_shift_labels_are_its_labels(folder):
    ids = [*reference(str(folder)).encode("the user asks"), EOS]
    right = {"input_ids": ids[:-1], "shift_labels": ids[1:]}
    assert SafeTokenizer(folder).encode_record(right).labels == [-100, *ids[1:]]
    assert check(folder, [right]).findings == []
    assert found(check(folder, [{"input_ids": ids, "shift_labels": ids}]), "labels-misaligned")


def test_an_id_that_is_none_is_named(folder):
    assert "null at index 1" in found(check(folder, [TEXT, {"input_ids": [5, None]}]), "bad-record")[0].message
