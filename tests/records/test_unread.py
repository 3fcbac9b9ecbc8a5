"""No column that is meant for the model is dropped, and no printed list is taken for a text."""

import json

import numpy as np
import pandas
import pytest
from tiny import chat, read_rows

from padwise import DataError, RecordError
from padwise.records.columns import Fields
from padwise.records.record import Chat, Exchange, Text
from padwise.records.shapes import to_record
from padwise.records.training import training_record

EARLIER, LATER = chat("Name a tree.", "Oak"), chat("Another?", "Elm")
ASKED = {"prompt": "Another?", "completion": "Elm"}
PAIRS = [["Name a tree.", "Oak"]]


@pytest.mark.parametrize("history", [PAIRS, EARLIER, json.dumps(PAIRS), repr(EARLIER), np.array(PAIRS, object)])
@pytest.mark.parametrize(
    "row",
    [
        ASKED,
        {"question": "Another?", "answer": "Elm"},
        {"input": "Another?", "output": "Elm"},
        {"prompt": LATER[:1], "completion": LATER[1:]},
    ],
)
def test_history_comes_before_any_prompt(row, history):
    assert to_record(row | {"History": history}, Fields()) == Chat(EARLIER + LATER)


def test_history_without_an_answer_is_only_a_prompt():
    expected = Chat(EARLIER + LATER[:1], trained_from=3, add_generation_prompt=True)
    assert to_record({"prompt": "Another?", "history": PAIRS}, Fields()) == expected


@pytest.mark.parametrize("names", [("input", "output"), ("query", "response"), ("prompt", "answer")])
def test_context_follows_any_prompt(names):
    row = dict(zip(names, ["Who rang?", "Ada"], strict=True)) | {"context": "Ada rang twice."}
    assert to_record(row, Fields()).prompt == "Who rang?\n\nAda rang twice."


@pytest.mark.parametrize(
    "column",
    [
        {"passage": "Elms line the road."},
        {"retrievedContexts": ["Elms line the road."]},
        {"instruction": "Be brief."},
        {"system_message": "Be brief."},
        {"chat_history": PAIRS},
        {"history": "We spoke of oaks."},
        {"choices": {"text": ["Elm", "Cod"]}},
        {"option_b": "Cod"},
        {"opa": "Cod"},
        {"table": {"header": ["Tree"], "rows": [["Ash"]]}},
        {"options": [3, 4.5]},
        {"answer_choices": "[3, 4]"},
        {"A": "3", "B": 4},
    ],
    ids=lambda column: next(iter(column)),
)
def test_a_part_of_the_prompt_that_is_not_read_is_refused_unless_the_columns_are_named(column):
    for row in (ASKED, {"messages": LATER}):
        with pytest.raises(RecordError, match=f"'{next(iter(column))}' seems meant for the model.*--prompt-field"):
            to_record(row | column, Fields())
    assert to_record(ASKED | column, Fields(prompt="prompt")) == Exchange("Another?", "Elm")


@pytest.mark.parametrize("column", [{"context": "Trees."}, {"history": PAIRS}, {"system": "Be kind."}])
def test_a_chat_that_has_no_place_for_a_column_is_refused(column):
    with pytest.raises(RecordError, match="seems meant for the model"):
        to_record({"messages": [{"role": "system", "content": "Be brief."}, *LATER]} | column, Fields())


def test_a_copy_or_a_fact_about_the_row_is_passed_over():
    about = {"context_id": "c7", "input_tokens": "12", "turns": 2, "operating_system": "Linux", "passage": " "}
    about |= {"original_question": "Can you name one more?", "has_image": "no"}
    copies = {"instruction": "Another?", "history": EARLIER}
    assert to_record({"messages": EARLIER + LATER} | about | copies, Fields()) == Chat(EARLIER + LATER)
    assert to_record({"text": "Elm", "question": "Another?"}, Fields()) == Text("Elm")


@pytest.mark.parametrize("row", [{"messages": LATER}, ASKED, {"input_ids": [5, 6]}])
def test_a_row_with_a_video_is_refused(row):
    with pytest.raises(RecordError, match=r"has 'videos'.*no video"):
        to_record(row | {"videos": ["elm.mp4"]}, Fields())
    assert to_record(row | {"videos": [], "images": []}, Fields()) == to_record(row, Fields())


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": EARLIER + LATER[:1], "completion": LATER[1:]},
        {"chosen": EARLIER, "rejected": LATER},
        {"messages": LATER},
        {"prompt": "Another?", "completions": ["Elm", "Ash"]},
        ASKED | {"history": PAIRS},
        {"input_ids": list(range(2000))},
    ],
    ids="-".join,
)
def test_a_list_that_numpy_printed_is_refused_in_a_file_and_in_memory(row, tmp_path):
    pandas.DataFrame([row]).to_parquet(tmp_path / "a.parquet")
    pandas.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "a.csv", index=False)
    for data in (tmp_path / "a.csv", pandas.read_csv(tmp_path / "a.csv")):
        with pytest.raises(DataError, match=r"as numpy prints it.*JSONL or Parquet"):
            list(read_rows(data))


@pytest.mark.parametrize("column", ["completion", "context"])
def test_texts_that_numpy_printed_are_refused_where_a_list_could_not_be_stored(column, tmp_path):
    row = ASKED | {column: str(np.array(["Elm", "Ash"]))}
    pandas.DataFrame([row]).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(DataError, match="as numpy prints it"):
        list(read_rows(tmp_path / "a.csv"))
    assert "['Elm' 'Ash']" in str(to_record(row, Fields()))


@pytest.mark.parametrize(
    "printed",
    ["[Row(role='user', content='Hi')]", "[{'role': user, 'content': Hi}]", json.dumps(EARLIER)[:50]],
)
def test_other_printings_of_messages_are_refused(printed):
    with pytest.raises(RecordError, match="printed or cut short"):
        to_record({"prompt": printed, "completion": "Hello"}, Fields())


@pytest.mark.parametrize(
    "write", [repr, json.dumps, lambda turns: json.dumps(turns, indent=1), lambda t: str(tuple(t))]
)
def test_messages_in_a_text_that_can_be_read_back_are_a_chat(write):
    row = {"prompt": write(LATER[:1]), "completion": write(LATER[1:])}
    assert to_record(row, Fields()) == Chat(LATER, trained_from=1)


def test_numbers_that_the_prompt_has_are_passed_over():
    row = {"prompt": "Add 3 and 4.", "completion": "7", "a": 3, "b": 4.0, "n_choices": 9}
    assert to_record(row, Fields()) == Exchange("Add 3 and 4.", "7")


@pytest.mark.parametrize("write", [json.dumps, repr])
@pytest.mark.parametrize("thing", [{"role": "developer", "value": 3}, {"from": "system", "content": "Disk is full"}])
def test_an_object_that_shares_one_key_with_a_message_stays_a_text(thing, write):
    text = write(thing)
    assert to_record({"prompt": text, "completion": text}, Fields()) == Exchange(text, text)


def test_a_kto_tag_that_is_no_verdict_is_refused():
    assert not to_record(ASKED | {"kto_tag": "good"}, Fields()).is_rejected
    with pytest.raises(RecordError, match="'kto_tag' is 'no', and should be true or false"):
        to_record(ASKED | {"kto_tag": "no"}, Fields())


def test_a_text_about_messages_stays_a_text():
    row = {"prompt": f"{LATER} Write this as JSON.", "completion": json.dumps(LATER)}
    assert to_record(row, Fields()) == Exchange(*row.values())


def test_how_a_reply_was_made_or_checked_is_no_part_of_it():
    row = {"messages": LATER, "reasoning": "off", "solution": "Any tree will do.", "expected_answer": "Ash"}
    assert training_record(row, Fields(), generates=True) == Chat(LATER)
    for other in ({"messages": LATER, "reasoning": "Oak is taken."}, {"messages": LATER[:1], "answer": "Elm"}):
        with pytest.raises(RecordError, match="seems meant for the model"):
            training_record(other, Fields(), generates=True)


def test_a_loss_mask_under_another_name_is_refused_for_training():
    row = {"input_ids": [5, 6, 7], "prompt_mask": [1, 1, 0]}
    with pytest.raises(RecordError, match=r"'prompt_mask'.*rename it"):
        training_record(row, Fields(), generates=True)
    assert training_record(row | {"labels": [-100, -100, 7]}, Fields(), generates=True).labels == [-100, -100, 7]
    assert to_record(row, Fields()).input_ids == [5, 6, 7]
