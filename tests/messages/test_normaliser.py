"""One chat, as each tool writes it, is read as the same messages."""

import copy
import json

import datasets
import pytest
from openai.types.chat import ChatCompletionMessage
from tiny import chat, read_rows, write_rows

from padwise import RecordError
from padwise.records.columns import Fields
from padwise.records.shapes import to_record

SCHEMA = {"type": "object", "properties": {"river": {"type": "string"}}}
FUNCTION = {"name": "depth", "description": "Measure it.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLS = [{"name": "depth", "arguments": {"river": river}} for river in ("Tay", "Dee")]
AS_STRINGS = [{**call, "arguments": json.dumps(call["arguments"])} for call in CALLS]
ASK, ANSWER = chat("Which is deeper?", "The Tay.")
RESULTS = [{"role": "tool", "content": depth} for depth in ("9", "4")]


def calling(calls, **keys):
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": call} for call in calls], **keys}


def parts(*pairs, key="value"):
    return [{"type": kind, key: value} for kind, value in pairs]


MESSAGES = [ASK, calling(CALLS, reasoning_content="Measure both."), *RESULTS, ANSWER]
DIALECTS = {
    "OpenAI": {
        "messages": [
            {"role": "user", "content": parts(("text", ASK["content"]), key="text")},
            calling(AS_STRINGS, content=None, reasoning="Measure both."),
            *RESULTS,
            {**ANSWER, "tool_calls": [], "refusal": None},
        ],
        "tools": json.dumps(TOOLS),
    },
    "Anthropic": {
        "messages": [
            ASK,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Measure both.", "signature": "abc"},
                    *({"type": "tool_use", "name": "depth", "input": call["arguments"]} for call in CALLS),
                ],
            },
            {
                "role": "user",
                "content": parts(
                    ("tool_result", "9"), ("tool_result", parts(("text", "4"), key="text")), key="content"
                ),
            },
            {"role": "assistant", "content": parts(("text", "The Tay."), key="text")},
        ],
        "tools": [{"name": "depth", "description": "Measure it.", "input_schema": SCHEMA}],
    },
    "LLaMA-Factory's parts": {
        "messages": [
            {"role": "user", "content": parts(("text", ASK["content"])), "loss_weight": 0.0},
            {
                "role": "assistant",
                "content": parts(("reasoning", "Measure both."), *(("tool_call", json.dumps(call)) for call in CALLS)),
                "loss_weight": 1.0,
            },
            *({"role": "tool", "content": parts(("text", depth))} for depth in "94"),
            {"role": "assistant", "content": parts(("text", "The Tay."))},
        ],
        "tools": json.dumps([FUNCTION]),
    },
    "ShareGPT": {
        "conversations": [
            {"from": "human", "value": ASK["content"]},
            {"from": "function_call", "value": json.dumps(AS_STRINGS), "thinking": "Measure both."},
            *({"from": "observation", "value": depth} for depth in "94"),
            {"from": "gpt", "value": "The Tay."},
        ],
        "tools": [json.dumps(FUNCTION)],
    },
    "ms-swift": {
        "messages": [
            ASK,
            {"role": "tool_call", "content": json.dumps(CALLS[0]), "reasoning_content": "Measure both."},
            {"role": "tool_call", "content": CALLS[1]},
            *({"role": "tool_response", "content": depth} for depth in "94"),
            {**ANSWER, "loss": True},
        ],
        "tools": json.dumps(TOOLS),
    },
}


@pytest.mark.parametrize("name", DIALECTS)
def test_each_dialect(name):
    before = copy.deepcopy(DIALECTS[name])
    record = to_record(DIALECTS[name], Fields())
    assert (record.messages, record.tools) == (MESSAGES, TOOLS)
    assert DIALECTS[name] == before


def read(*messages):
    return to_record({"messages": [ASK, *messages]}, Fields()).messages[1:]


def test_older_and_rarer_forms():
    one_call = [calling(CALLS[:1])]
    assert read({"role": "assistant", "content": None, "function_call": AS_STRINGS[0]}) == one_call
    assert read({"from": "function_call", "value": f"<tool_call>{json.dumps(CALLS[0])}</tool_call>"}) == one_call
    assert read(calling([{**CALLS[0], "arguments": json.dumps(AS_STRINGS[0]["arguments"])}])) == one_call
    thinking = {"from": "function_call", "value": f"<think>Hm.</think>\n{json.dumps(CALLS[0])}"}
    assert read(thinking) == [calling(CALLS[:1], content="<think>Hm.</think>")]
    assert read({"human": "a", "assistant": "b"}) == chat("a", "b")
    details = [{"type": "reasoning.text", "text": "Hm."}, {"type": "reasoning.encrypted", "data": "abc"}]
    assert read({**ANSWER, "reasoning_details": details}) == [{**ANSWER, "reasoning_content": "Hm."}]
    assert read(ChatCompletionMessage(**ANSWER)) == [ANSWER]


@pytest.mark.parametrize(
    "keys",
    [
        *({name: 0} for name in ("weight", "loss_weight", "loss_scale")),
        *({name: False} for name in ("train", "training", "loss")),
        {"content": [{"type": "text", "text": "The Tay.", "train": False}]},
        {"train_detail": [{"begin_offset": 0, "end_offset": 7, "train": False}]},
    ],
)
def test_each_way_to_leave_a_turn_out_of_the_loss(keys):
    assert read(ANSWER | keys) == [{**ANSWER, "weight": 0}]


@pytest.mark.parametrize("keys", [{"weight": "0.5"}, {"content": [{"text": "The Tay.", "loss_weight": 0.5}]}])
def test_a_fraction_is_kept_as_text_and_on_a_part(keys):
    assert read(ANSWER | keys) == [{**ANSWER, "weight": 0.5}]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({**ANSWER, "content": [{"text": "a", "weight": weight} for weight in (0, 1)]}, "trains only some of its text"),
        ({**ANSWER, "train_detail": [{"begin_offset": 0, "end_offset": 2, "train": True}]}, "trains only some"),
        ({**ANSWER, "training_detail": 5}, "'training_detail' should be a list"),
        (calling([{"name": "depth", "arguments": '{"river": "Ta'}]), "no JSON object"),
        (calling([{"name": "depth", "with": {"river": "Tay"}}]), "has 'with' and no 'arguments'"),
    ],
)
def test_what_would_be_trained_wrongly_is_refused(message, cause):
    with pytest.raises(RecordError, match=cause):
        read(message)


def test_a_null_stays_unless_arrow_added_it(tmp_path):
    arguments = [{"river": "Tay", "at": {"mile": 3}}, {"loch": "Ness", "at": {"town": "Dores"}}]
    rows = [{"messages": [ASK, calling([{"name": "depth", "arguments": each}], content="")]} for each in arguments]
    dataset = datasets.Dataset.from_list(rows)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.to_json(tmp_path / "a.jsonl")
    loaded = datasets.Dataset.from_json(str(write_rows(tmp_path / "b.jsonl", rows)), cache_dir=tmp_path / "cache")
    loaded.to_parquet(tmp_path / "b.parquet")
    files = [tmp_path / name for name in ("a.parquet", "a.jsonl", "b.parquet")]
    for data in (*files, dataset, dataset.data.table, dataset.to_pandas(), list(dataset), loaded):
        assert [row.record.messages for row in read_rows(data)] == [row["messages"] for row in rows]

    with_null = calling([{"name": "depth", "arguments": {"river": None}}])
    assert read(with_null) == [with_null]
    in_a_string = calling([{"name": "depth", "arguments": '{"river": null}'}])
    assert read({**ASK, "tool_calls": None}, in_a_string) == [ASK, with_null]
