"""Reasoning is trained once, wherever chats are encoded."""

import os
import re
import warnings

import datasets
import pyarrow.parquet
import pytest
from tiny import chat, edit, trained_runs, unpacked, write_rows
from transformers import AutoTokenizer
from trl_templates import text_of, write_model

from padwise import PadwiseWarning, RecordError, SafeTokenizer, check

THOUGHTS = ["Seven eights.", "Nine sixes."]
PLAIN = chat("7 x 8?", "56", "9 x 6?", "54")


def thinking(name):
    messages = [dict(message) for message in PLAIN]
    for message, thought in zip(messages[1::2], THOUGHTS, strict=True):
        inline = f"<think>\n{thought}\n</think>\n\n{message['content']}"
        message.update({"content": inline} if name == "inline" else {name: thought})
    return messages


@pytest.fixture
def qwen(tmp_path):
    (folder := tmp_path / "qwen").mkdir()
    edit(folder / "config.json", model_type="llama", architectures=["LlamaForCausalLM"], vocab_size=400)
    return folder, write_model(folder, text_of("qwen3"), ["<|im_end|>"])


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "gemma4_v10", "olmo3_think", "lfm2_2_5"])
def test_reasoning_under_any_name_or_inline_is_trained_once(name, tmp_path):
    tok = write_model(tmp_path, text_of(name), None)
    with warnings.catch_warnings():
        warnings.simplefilter("error", PadwiseWarning)
        *by_name, inline = map(
            tok.encode_turns, map(thinking, ("reasoning_content", "thinking", "reasoning", "inline"))
        )
    assert by_name == by_name[:1] * 3
    for examples in (by_name[0], inline):
        runs = [
            re.findall("Seven|Nine|5[46]|<think>.*<think>", run, re.DOTALL)
            for each in examples
            for run in trained_runs(tok, each)
        ]
        assert runs == [["Seven", "56"], ["Nine", "54"]]


@pytest.mark.parametrize("form", ["reasoning_content", "inline"])
def test_a_template_that_never_writes_reasoning_is_named(form, tmp_path):
    tok = write_model(tmp_path, text_of("deepseek_r1_distill"), None)
    with pytest.warns(PadwiseWarning, match=r"leaves out reasoning\.$"):
        assert tok.encode_turns(thinking(form)) == [tok.encode_chat(thinking(form))]
    with pytest.raises(RecordError, match=r"leaves out reasoning\. Use a template that keeps it"):
        SafeTokenizer(tmp_path).encode_turns(thinking(form))


def test_a_chat_that_loses_nothing_is_one_example(qwen):
    _, tok = qwen
    only_the_last = [*PLAIN[:3], thinking("thinking")[3]]
    untrained_first = [{**message, "weight": int(index > 1)} for index, message in enumerate(thinking("thinking"))]
    for messages in (PLAIN, only_the_last, untrained_first):
        assert tok.encode_turns(messages) == [tok.encode_chat(messages)]


def test_a_turn_is_trained_with_an_ending_that_stops_generation(tmp_path):
    tok = write_model(tmp_path, text_of("gptoss"), ["<|return|>", "<|call|>"])
    runs = [trained_runs(tok, example) for example in tok.encode_turns(PLAIN)]
    assert runs == [[f"<|channel|>final<|message|>{answer}<|return|>"] for answer in ("56", "54")]


@pytest.mark.parametrize("removed", [None, ["messages", "id"]])
def test_a_batched_map_gives_each_example_a_row(qwen, removed):
    _, tok = qwen
    chats = [PLAIN, thinking("reasoning_content"), PLAIN[:2]]
    dataset = datasets.Dataset.from_dict({"messages": chats, "id": [1, 2, 3]})
    mapped = dataset.map(tok, batched=True, batch_size=2, remove_columns=removed)
    assert list(mapped["labels"]) == [example.labels for messages in chats for example in tok.encode_turns(messages)]
    assert mapped.column_names == ["input_ids", "labels"] if removed else list(mapped["id"]) == [1, 2, 2, 3]


@pytest.mark.thorough
def test_pack_show_and_the_report_have_each_example(qwen, padwise, tmp_path):
    folder, tok = qwen
    data = write_rows(tmp_path / "a.jsonl", [{"messages": thinking("reasoning")}])
    expected = tok.encode_turns(thinking("reasoning"))
    _, out, _ = padwise("pack", folder, data, "--max-length", 256, "-o", "out.parquet")
    assert unpacked(pyarrow.parquet.read_table(tmp_path / "out.parquet"), "input_ids", "labels") == sorted(
        (example.input_ids, example.labels) for example in expected
    )
    assert "1 chat into 2 examples" in out

    _, out, _ = padwise("show", folder, "--data", data)
    assert (out.count("row 1, example"), "think think" in out) == (2, True)
    report = check(folder, data)
    marked = ["".join(p.text for p in sample.runs[0] if p.part == "reasoning") for sample in report.samples]
    assert marked == THOUGHTS
    assert "row 1, example 2 of 2" in report.to_html()


def test_a_bad_answer_is_not_encoded_for_training(qwen):
    with pytest.raises(RecordError, match="marks its answer as bad"):
        qwen[1].encode_record({"prompt": "a", "completion": "b", "label": False})


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["glm4moe", "gemma4", "mistral_medium_3_5", "qwen3"])
def test_an_excluded_reply_leaves_the_next_one_trained(name, tmp_path):
    tok = write_model(tmp_path, text_of(name), None)
    messages = [*chat("Hi"), {"role": "assistant", "content": "bad", "weight": 0}, chat("", "good")[1]]
    assert re.findall("bad|good", tok.decode(tok.encode_chat(messages).labels)) == ["good"]


@pytest.mark.filterwarnings("ignore::padwise.PadwiseWarning")
@pytest.mark.parametrize("name", ["laguna", "qwen3_6"])
def test_a_greeting_before_any_question(name, tmp_path):
    tok = write_model(tmp_path, text_of(name), None)
    examples = tok.encode_turns(thinking("thinking")[1:])
    assert re.findall("5[46]", "".join(tok.decode(example.labels) for example in examples)) == ["56", "54"]


@pytest.mark.parametrize("name", ["gemma4_v10", "laguna", "qwen3", "qwen3_5_nothink", "qwen3_5_think"])
@pytest.mark.parametrize("enable_thinking", [True, False])
def test_training_starts_where_the_prompt_with_these_switches_ends(name, enable_thinking, tmp_path):
    tok = write_model(tmp_path, text_of(name), None)
    messages = (thinking("thinking") if enable_thinking else PLAIN)[:2]
    (example,) = tok.encode_turns(messages, enable_thinking=enable_thinking)
    prompt = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        messages[:1], add_generation_prompt=True, tokenize=False, enable_thinking=enable_thinking
    )
    context = tok.decode(example.input_ids[: [label == -100 for label in example.labels].index(False)])
    assert context == os.path.commonprefix([prompt, tok.decode(example.input_ids)])  # noqa: RUF071
