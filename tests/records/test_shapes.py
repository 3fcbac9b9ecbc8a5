import json

import pytest
from tiny import chat

from padwise import RecordError
from padwise.records.columns import Fields
from padwise.records.record import Chat, Exchange, Group, Packed, Preference, Text, Tokenized
from padwise.records.shapes import to_record

HI = chat("Hi", "Hello")


@pytest.mark.parametrize(
    ("row", "record"),
    [
        ({"text": "a", "id": 7}, Text("a")),
        ({"sentence1": "a", "sentence2": "b", "label": "1"}, Text("a", "b", 1)),
        ({"text": "a", "text_pair": "b"}, Text("a", "b")),
        ({"messages": HI, "tools": '[{"a": 1}]'}, Chat(HI, [{"a": 1}])),
        ({"messages": HI, "prompt": "Hi"}, Chat(HI)),
        ({"messages": json.dumps(HI)}, Chat(HI)),
        ({"messages": repr(HI)}, Chat(HI)),
        ({"Messages": [{"Role": " USER", "Content": "Hi"}, {"role": "Assistant", "content": "Hello"}]}, Chat(HI)),
        ({"messages": [{**message, "tool_calls": None} for message in HI], "text": None}, Chat(HI)),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}, Chat(HI)),
        ({"instruction": "Do", "input": "this", "output": "ok"}, Exchange("Do\n\nthis", "ok", None, "\n")),
        ({"instruction": "Do", "input": "", "output": "ok", "system": "S"}, Exchange("Do", "ok", "S", "\n")),
        ({"question": "6 x 7?", "answer": 42}, Exchange("6 x 7?", "42", None, "\n")),
        ({"prompt": "a", "completion": "b"}, Exchange("a", "b")),
        ({"prompt": "a"}, Exchange("a", None)),
        ({"prompt": "a", "answer": "b"}, Exchange("a", "b")),
        ({"prompt": "a", "completion": "b", "answer": "c"}, Exchange("a", "b")),
        ({"question": "Who?", "context": "Ann ran.", "answer": "Ann"}, Exchange("Who?\n\nAnn ran.", "Ann", None, "\n")),
        ({"instruction": "Hi", "output": "Hello", "history": [["Hi", "Hello"]]}, Chat(HI + HI)),
        ({"text": "a", "labels": 1}, Text("a", None, 1)),
        ({"input_ids": [4, 5, 6], "completion_mask": [0, 1, 1]}, Tokenized([4, 5, 6], [-100, 5, 6])),
        ({"input_ids": [4, 5, 6], "position_ids": [0, 1, 0]}, Packed((Tokenized([4, 5]), Tokenized([6])))),
        ({"prompt": HI + HI[:1], "completion": HI[1:]}, Chat(HI + HI, trained_from=3)),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, Preference(Exchange("a", "b"), Exchange("a", "c"))),
        ({"prompt": "Hi", "chosen": HI, "rejected": HI[1:]}, Preference(Chat(HI), Chat(HI, trained_from=1))),
        ({"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "labels": [-100, 5, 6]}, Tokenized([5, 6], [5, 6])),
        ({"prompt": "Add", "input": "1, 2", "completion": "3"}, Exchange("Add\n\n1, 2", "3")),
        ({"prompt": "Odd? 1 or 0", "input": "1", "completion": "1"}, Exchange("Odd? 1 or 0\n\n1", "1")),
        ({"prompt": f"Add {'1 ' * 20}", "input": "1 " * 20, "completion": "20"}, Exchange(f"Add {'1 ' * 20}", "20")),
        ({"prompt": "a", "completion": "b", "kto_tag": -1}, Exchange("a", "b", is_rejected=True)),
        ({"prompt": "a", "answer": "b", "completions": ["c"]}, Group((Exchange("a", "b"), Exchange("a", "c")), True)),
        ({"query": "Hi", "response": "Hello", "history": [["Hi", "Hello"]]}, Chat(HI + HI)),
        ({"prompt": "a", "completion": "b", "label": "False"}, Exchange("a", "b", is_rejected=True)),
        ({"prompt": "a", "completion": "b", "label": True}, Exchange("a", "b")),
        ({"messages": HI, "kto_tag": False}, Chat(HI, is_rejected=True)),
        ({"prompt": "a", "responses": ["b", {"response": "c"}]}, Group((Exchange("a", "b"), Exchange("a", "c")))),
        ({"prompt": HI[:1], "completions": [HI[1:]] * 2}, Group((Chat(HI, trained_from=1),) * 2)),
        ({"chosen_messages": HI, "rejected_messages": HI + HI}, Preference(Chat(HI), Chat(HI + HI))),
        ({"messages": HI, "rejected_response": "No"}, Preference(Chat(HI), Chat(chat("Hi", "No")), True)),
        (
            {"input": {"messages": HI[:1]}, "preferred_output": HI[1:], "non_preferred_output": chat("", "No")[1:]},
            Preference(Chat(HI, trained_from=1), Chat(chat("Hi", "No"), trained_from=1)),
        ),
        ({"input_ids": [4, 5, 6], "seq_lengths": [2, 1]}, Packed((Tokenized([4, 5]), Tokenized([6])))),
    ],
)
def test_shapes(row, record):
    assert to_record(row, Fields()) == record


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a", "answer": "b", "target": "c"}, "could be read as"),
        ({"messages": []}, "an empty list"),
        ({"messages": "hello"}, "not valid JSON"),
        ({"messages": [{"content": "x"}]}, "message 1 has no role"),
        ({"messages": [*HI, {"role": "user", "content": None}]}, "message 3 has no content"),
        ({"messages": [{"role": "assistant", "tool_calls": ["f"]}]}, "list of objects"),
        ({"question": "a", "answer": float("nan")}, "'answer' is missing"),
        ({"input_ids": [1, "2"]}, "integers"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, "has 1 values"),
        ({"input_ids": [1, 2], "seq_lengths": [1, 2]}, "add up"),
    ],
)
def test_bad_rows_say_why(row, cause):
    with pytest.raises(RecordError, match=cause):
        to_record(row, Fields())
