"""A file is read whole and once, or is refused with the ways to read it."""

import gzip
import json
import os
import shlex

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import read_rows, slow, write_rows

from padwise import DataError, RecordError
from padwise.records.record import MAX_ROW_CHARACTERS, Exchange, Text

LINES = [f"The ferry left at {hour}" for hour in range(7)]


def records(data, **options):
    return [row.record for row in read_rows(data, **options)]


def saved(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
@settings(max_examples=20)
@given(texts=st.lists(st.text("ab ,;|\t", min_size=1).filter(str.strip), min_size=1, max_size=4))
def test_under_one_column_each_line_is_a_text(name, texts, tmp_path):
    assert records(saved(tmp_path / name, ["sentence", *texts])) == list(map(Text, texts))


def test_under_one_column_nothing_may_follow_a_quoted_text(tmp_path):
    _, bad = records(saved(tmp_path / "a.csv", ["text", "Calm", '"Rough", she said']))
    assert "the line's end expected" in str(bad)


def test_a_row_that_is_wider_than_two_columns_is_bad(tmp_path):
    _, bad = records(saved(tmp_path / "a.csv", ["text,label", "Calm,1", "Rough, cold,0"]))
    assert "3 values, and the header has 2" in str(bad)
    _, bad = records(saved(tmp_path / "a.csv", ["text,", "Calm,", "Rough, cold,"]))
    assert "3 values, and the header has 1" in str(bad)


@pytest.mark.parametrize("above", [2, 7])
@pytest.mark.parametrize("separator", [", ", ",", ";", "\t", "|"])
def test_no_line_within_prose_is_a_header(above, separator, tmp_path):
    lines = [
        *LINES[:above],
        *(separator.join(pair) for pair in [("Prompt", "response"), ("Aye", "sir"), ("No", "sir")]),
    ]
    assert records(saved(tmp_path / "a.txt", lines)) == list(map(Text, lines))


def test_a_first_sentence_is_no_header(tmp_path):
    lines = ["Question, answer", "Ebb, flow"]
    assert records(saved(tmp_path / "a.txt", lines)) == list(map(Text, lines))
    with pytest.raises(DataError, match=r"could be prose, or a table's header. Give --data-format"):
        records(saved(tmp_path / "no-extension", lines))


@pytest.mark.parametrize("above", [LINES, ["q,a", "Tide?,High"], [*(f"{line},yes" for line in LINES), ""]])
def test_rows_above_a_header_are_not_skipped_as_a_title(above, tmp_path):
    with pytest.raises(DataError, match=f"line {len(above) + 1} looks like its header.*above could be rows"):
        records(saved(tmp_path / "a.csv", [*above, "question,answer", "Wind?,Low"]))


def folder_of(folder, names, text=None):
    for name in names:
        row = text or name
        lines = {".csv": ["text", row], ".txt": [row]}.get((folder / name).suffix, [json.dumps({"text": row})])
        saved(folder / name, lines)
    return folder


@pytest.mark.parametrize(
    "names",
    [
        ["dog_training.csv", "driving_test.csv"],
        ["billing.csv", "staff_evaluation.csv"],
        ["train.csv", "volunteers.csv"],
        ["cooking/a.csv", "dev-tools/a.csv"],
        ["sales_training.jsonl", "support.json"],
        ["faq.csv", "manual.txt"],
    ],
)
def test_a_word_in_a_name_leaves_a_file_out_only_on_request(names, tmp_path):
    folder = folder_of(tmp_path / "rows", names)
    with pytest.raises(DataError, match=f"{names[1]} left out.*--split train") as raised:
        records(folder)
    assert records(folder, split="train") == [Text(names[0])]
    patterns = shlex.split(str(raised.value).partition("as in ")[2].rstrip("."))
    assert records(patterns) == list(map(Text, names))


def test_a_folder_among_topics_is_not_taken_for_a_split(tmp_path):
    with pytest.raises(DataError, match=r"dev/a\.csv left out"):
        records(folder_of(tmp_path / "rows", ["dev/a.csv", "ops/a.csv", "sales/a.csv"]))


@pytest.mark.parametrize(
    "names",
    [
        ["faq_train.csv", "faq_test.csv", "faq-dev-2.csv", "labels.json"],
        ["a.csv", "test.csv"],
        ["Train.csv", "Test.csv", "sample_submission.csv"],
        ["train.jsonl", "metadata.json", "dataset-metadata.json", "notes.txt"],
        ["train/a.csv", "test/b.csv"],
        ["train-00000-of-00001.csv", "test-00000-of-00001.csv"],
        ["driving_test.csv"],
    ],
)
def test_clear_splits_need_no_option(names, tmp_path):
    assert records(folder_of(tmp_path / "rows", names)) == [Text(names[0])]


@pytest.mark.parametrize(
    "names",
    [
        ["a.csv", "a.jsonl"],
        ["a.jsonl", "a.jsonl.gz"],
        ["a.json", "a.jsonl"],
        ["clean/export.csv", "raw/dump.jsonl"],
        ["train-00000-of-00001.jsonl", "train.csv"],
    ],
)
def test_one_file_in_two_formats_is_not_read_twice(names, tmp_path):
    # A copy under the same name is known even if it was shuffled.
    folder = folder_of(tmp_path / "rows", names, None if names[0].startswith("a.") else "The same row")
    for path in folder.glob("*.gz"):
        path.write_bytes(gzip.compress(path.read_bytes()))
    for data in (folder, folder / "**/*.*"):
        with pytest.raises(DataError, match="one file in two formats"):
            records(data)
    assert len(records([folder / name for name in names])) == 2


def test_different_files_may_have_different_formats(tmp_path):
    names = ["a.csv", "b.jsonl", "b.v2.jsonl", "c.jsonl.1", "c.jsonl.2", "de/a.jsonl"]
    assert records(folder_of(tmp_path / "rows", names)) == list(map(Text, names))


@pytest.mark.parametrize("indent", [0, 1])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize(("index", "size"), [([7, 3], 1), (["b", "a"], 1), slow(range(40), MAX_ROW_CHARACTERS // 35)])
def test_each_of_pandas_layouts(index, size, orient, indent, tmp_path):
    rows = [{"prompt": f"{key}" + "?" * size, "completion": f"{key}!"} for key in index]
    pandas.DataFrame(rows, index).to_json(tmp_path / "a.json", orient=orient, indent=indent)
    assert records(tmp_path / "a.json") == [Exchange(*row.values()) for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("orient", ["columns", "split"])
def test_a_large_pandas_file_of_many_short_rows(orient, tmp_path):
    texts = [f"{number:0600}" for number in range(MAX_ROW_CHARACTERS // 550)]
    pandas.DataFrame({"text": texts}).to_json(tmp_path / "a.json", orient=orient)
    assert records(tmp_path / "a.json") == list(map(Text, texts))


def test_json_that_cannot_be_read_as_rows_says_why(tmp_path, monkeypatch):
    frame, path = pandas.DataFrame({"prompt": LINES, "completion": LINES}), tmp_path / "a.json"
    frame.to_json(path, orient="values")
    with pytest.raises(DataError, match=r"without the names of their columns.*orient='records'"):
        records(path)
    path.write_text(json.dumps({"data": [{"text": "a"}], "more": [{"text": "b"}]}))
    with pytest.raises(DataError, match="several lists of rows: 'data' and 'more'"):
        records(path)
    frame.to_json(path)
    monkeypatch.setattr("padwise.records.formats.json_rows.MAX_ROW_CHARACTERS", 50)
    monkeypatch.setattr("padwise.records.formats.json_rows._MAX_TABLE_CHARACTERS", 100)
    with pytest.raises(DataError, match=r"cannot be streamed.*lines=True"):
        records(path)


def write_version(path, word, rows=3000):
    frame = pandas.DataFrame({"text": [f"{word} {os.urandom(50).hex()}" for _ in range(rows)]})
    if path.suffix == ".parquet":
        frame.to_parquet(path, row_group_size=200)
    elif path.suffix == ".csv":
        frame.to_csv(path, index=False)
    else:
        frame.to_json(path, orient="records", lines=".jsonl" in path.suffixes)


def append_to(path):
    with path.open("ab") as file:
        file.write(b"\n")


CHANGES = {
    "rewritten": lambda path: write_version(path, "new"),
    "truncated": lambda path: os.truncate(path, 1000),
    "appended to": append_to,
}


@pytest.mark.thorough
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.jsonl.gz", "a.parquet"])
def test_a_file_that_changes_while_it_is_read_stops_the_run(name, change, tmp_path):
    write_version(path := tmp_path / name, "old")
    os.utime(path, (1, 1))
    rows = read_rows(path)
    seen = [next(rows).record]
    CHANGES[change](path)
    with pytest.raises(DataError, match=f"{name}: changed during this run"):
        seen.extend(row.record for row in rows)
    assert not any(isinstance(record, RecordError) or record.text.startswith("new") for record in seen)


def test_a_file_that_is_replaced_is_read_whole_or_not_at_all(tmp_path):
    paths = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    for path in paths:
        write_version(path, "old")
    rows = read_rows([paths[0], paths[1].as_uri()])
    seen = [next(rows)]
    for path in paths:
        write_rows(tmp_path / "new.jsonl", [{"text": "new"}]).replace(path)
    with pytest.raises(DataError, match=r"b\.jsonl: changed during this run"):
        seen.extend(rows)
    assert [row.record.text[:3] for row in seen] == ["old"] * 3000


@pytest.mark.parametrize(
    "names", [("trainset.txt", "testset.txt"), ("trainData.txt", "valData.txt"), ("set=train/a.txt", "set=test/a.txt")]
)
def test_a_split_whose_word_is_joined_to_another_is_left_out(names, tmp_path):
    for name, line in zip(names, LINES, strict=False):
        saved(tmp_path / name, [line])
    assert records(tmp_path) == [Text(LINES[0])]


def test_rows_that_were_encoded_twice_or_printed_are_not_taken_for_texts(tmp_path):
    row = {"prompt": "When?", "completion": "At six."}
    for value in (json.dumps(row), json.dumps([row]), [json.dumps(row)]):
        with pytest.raises(DataError, match="JSON inside a string"):
            records(saved(tmp_path / "a.json", [json.dumps(value)]))
    with pytest.raises(DataError, match="as Python prints them"):
        records(saved(tmp_path / "a.txt", [row]))
    assert records(tmp_path / "a.txt", data_format="text") == [Text(str(row))]
    assert records(saved(tmp_path / "a.json", [json.dumps(['{"knots": 3}'])])) == [Text('{"knots": 3}')]


def test_nan_in_an_optional_column_is_an_empty_cell(tmp_path):
    row = {"prompt": "When?", "completion": "At six."} | dict.fromkeys(["input", "system", "history"], float("nan"))
    assert records(saved(tmp_path / "a.jsonl", [json.dumps(row)])) == [Exchange("When?", "At six.")]
