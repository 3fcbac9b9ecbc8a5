import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import zipfile
from dataclasses import replace

import datasets
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import notes_on, read_rows

from padwise import DataError, PadwiseError, RecordError
from padwise.records.columns import Fields
from padwise.records.record import MAX_ROW_CHARACTERS, Exchange, Text

ROWS = [
    {"question": "Où est le café?", "answer": 'Here, "next"; door'},
    {"question": "Two\nlines", "answer": "2"},
    {"question": "Last", "answer": "one"},
]
RECORDS = [Exchange(row["question"], row["answer"], None, "\n") for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("question", "answer"), rows=ROWS, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **options).writerows(
        [header, *(r.values() for r in rows)]
    )
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [row.record for row in read_rows(tmp_path / name, **options)]

    return read


CLEAN = {
    "a.jsonl": JSONL,
    "a.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "a.csv": table(),
    "a.tsv": table("\t"),
}
SAVED = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "blank lines": lambda text: f"\n{text}\n  \n\n".encode(),
    "capitals": lambda text: text.replace("question", "Question").replace("answer", "ANSWER").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_however_a_file_is_saved_it_reads_the_same(name, saved, read, tmp_path):
    records = read(name, SAVED[saved](CLEAN[name]))
    if saved == "CRLF" and name.endswith("sv"):  # `csv` writes these very bytes for a cell that holds CRLF
        assert "kept the CRLF line ends inside the cells of 1 row" in notes_on(tmp_path / name)
        records[1] = replace(records[1], prompt=records[1].prompt.replace("\r\n", "\n"))
    assert records == RECORDS


@pytest.mark.parametrize("saved", SAVED)
def test_text_is_a_row_a_line(saved, read):
    assert read("a.txt", SAVED[saved]("é one\n\n[two]\u2028still two\n")) == [
        Text("é one"),
        Text("[two]\u2028still two"),
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", table(";")),
        ("A.CSV", table("\t")),
        ("a.csv", table(quoting=csv.QUOTE_ALL)),
        ("a.csv", "sep=;\n" + table(";")),
        ("a.csv", "Quiz, spring term\n\n" + table()),
        ("a.csv", "Quiz;\n" + table(";")),
        ("a.csv", 'The 12" quiz\n' + table()),
        ("a.csv", '"Quiz,\nspring term",\n' + table()),
        ("a.csv", table(header=("note\n(optional)", "question", "answer"), rows=[{"note": "", **row} for row in ROWS])),
        ("a.csv", "Exported by,Tool\nOn,Monday\n,\n" + table()),
        ("a.csv", table() + ",\n,,\n"),
        ("a.csv", table(header=("question ", "answer ", ""))),
        ("a.csv", table(rows=ROWS[:1]) + table(rows=ROWS[1:])),
        ("a.txt", table("\t").encode("utf-16")),
        ("a.txt", JSONL),
        ("no-extension", JSONL),
        ("a.json", JSONL),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.jsonl", JSONL.replace("\n{", "\n\ufeff{")),
        ("a.jsonl", "\n".join(json.dumps(row, indent=1) for row in ROWS)),
        ("a.json", json.dumps(ROWS)[:-1] + ",]"),
        ("a.json", pandas.DataFrame(ROWS).to_json()),
        ("a.json", pandas.DataFrame(ROWS).to_json(orient="split")),
        ("a.json", pandas.DataFrame(ROWS).to_json(orient="table")),
        ("no-extension", table()),
        ("a.csv", table().replace("\n", "\r\r\n").replace("Two\r\r", "Two")),
        ("a.json", json.dumps({"version": 1, "data": ROWS}, indent=1)),
    ],
)
def test_layouts(name, content, read):
    assert read(name, content) == RECORDS


def test_a_space_after_each_separator(read):
    assert read("a.csv", 'prompt, completion\nHi, "a, b"\n') == [Exchange("Hi", "a, b")]
    assert read("b.csv", "prompt,completion\nHi, there\n") == [Exchange("Hi", " there")]


def test_a_quote_is_an_ordinary_character_in_tsv(read):
    assert read("a.tsv", 'text\tlabel\n"Odd start\t1\n"Quoted" word\t0\n') == [
        Text('"Odd start', label=1),
        Text('"Quoted" word', label=0),
    ]


def test_columnar_formats_folders_and_globs(tmp_path, read):
    rows = pyarrow.Table.from_pylist(ROWS)
    pyarrow.parquet.write_table(rows, tmp_path / "a.parquet", row_group_size=2)
    pyarrow.feather.write_feather(rows, tmp_path / "a.arrow")
    datasets.Dataset(rows).save_to_disk(tmp_path / "saved [1]")
    with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
        archive.writestr("rows.jsonl", JSONL)
    for source in ("a.parquet", "a.arrow", "saved [1]", "*.parq*", "b.zip"):
        assert [row.record for row in read_rows(tmp_path / source)] == RECORDS
    assert read("a.parquet.gz", gzip.compress((tmp_path / "a.parquet").read_bytes())) == RECORDS
    assert [row.number for row in read_rows([tmp_path / "a.arrow", tmp_path / "a.parquet"])] == [1, 2, 3] * 2


def test_rows_in_memory():
    dataset = datasets.Dataset.from_list(ROWS)
    for rows in (ROWS, iter(ROWS), dataset, dataset.data.table, dataset.to_pandas()):
        assert [row.record for row in read_rows(rows)] == RECORDS


AWKWARD = [
    '"',
    '""',
    ",",
    ";",
    "\t",
    "|",
    "\n",
    "\r\n",
    " ",
    "\\",
    "a",
    "é",
    "prompt",
    "[{",
    "| Question | Answer |\n|---|---|\n",
]
CELLS = st.lists(
    st.sampled_from(AWKWARD) | st.characters(codec="utf-8", exclude_characters="\0\1\2\3\r"), max_size=6
).map("".join)


def write_with_csv(path, rows, **options):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **options).writerows([rows[0], *(row.values() for row in rows)])


WRITERS = {
    "csv.csv": write_with_csv,
    "semicolons.csv": lambda path, rows: write_with_csv(path, rows, delimiter=";"),
    "quoted.csv": lambda path, rows: write_with_csv(path, rows, quoting=csv.QUOTE_ALL),
    "csv.tsv": lambda path, rows: write_with_csv(path, rows, dialect="excel-tab"),
    "json.json": lambda path, rows: path.write_text(json.dumps(rows, indent=1)),
    "json.jsonl": lambda path, rows: path.write_text(
        "\n".join(json.dumps(r, ensure_ascii=False) for r in rows), "utf-8"
    ),
    "pandas.csv": lambda path, rows: pandas.DataFrame(rows).to_csv(path),
    "pandas.tsv": lambda path, rows: pandas.DataFrame(rows).to_csv(path, sep="\t", index=False),
    "pandas.json": lambda path, rows: pandas.DataFrame(rows).to_json(path),
    "pandas.parquet": lambda path, rows: pandas.DataFrame(rows).to_parquet(path),
    "datasets.csv": lambda path, rows: datasets.Dataset.from_list(rows).to_csv(path),
    "datasets.jsonl": lambda path, rows: datasets.Dataset.from_list(rows).to_json(path),
    "datasets.parquet": lambda path, rows: datasets.Dataset.from_list(rows).to_parquet(path),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=25)
@given(pairs=st.lists(st.tuples(CELLS, CELLS).filter(any), min_size=1, max_size=4))
def test_any_rows_are_read_back_exactly(name, tmp_path, pairs):
    WRITERS[name](tmp_path / name, [{"prompt": prompt, "completion": answer} for prompt, answer in pairs])
    assert [row.record for row in read_rows(tmp_path / name)] == [Exchange(*pair) for pair in pairs]
    if name != "semicolons.csv":  # of which one column has no separator to show
        WRITERS[name](tmp_path / name, [{"text": text} for text, _ in pairs])
        assert [row.record for row in read_rows(tmp_path / name)] == [Text(text) for text, _ in pairs]


def test_an_array_is_read_across_many_buffers(read):
    rows = [{"text": f"{number} é" * (number % 50 + 1), "label": number} for number in range(9000)]
    assert read("a.json", json.dumps(rows)) == [Text(row["text"], label=row["label"]) for row in rows]


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("a.jsonl", b'{"text": "cut', "not valid JSON"),
        ("a.jsonl", b'{"text": "caf\xe9"}', "--encoding"),
        ("a.jsonl", b'{"txt": "x"}', "'txt'"),
        ("a.jsonl", b'{"text": ["x"]}', "should be text"),
        ("a.jsonl", b"null", "should be an object"),
        ("a.jsonl", b'{"text": "x", "more": ' + b"[" * 200 + b"]" * 200 + b"}", "100 levels"),
        ("a.jsonl", b"[" * 200_000, "100 levels"),
        ("a.jsonl", b'{"text": "' + b"x" * MAX_ROW_CHARACTERS + b'"}', "limit of 16,777,216"),
        ("a.csv", b'"never closed', "quotes"),
        ("a.csv", b"caf\xe9", "0xe9"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_keeps_its_number_and_reading_goes_on(name, bad, cause, tmp_path):
    start, end = (b'\n{"text": "a"}\n', b'\n{"text": "b"}\n') if name == "a.jsonl" else (b"text\na\n", b"\nb\n")
    (tmp_path / name).write_bytes(start + bad + end)
    first, second, third = read_rows(tmp_path / name)
    assert (first.record, third.record, second.number, second.line) == (Text("a"), Text("b"), 2, 3)
    assert isinstance(second.record, RecordError)
    assert cause in str(second.record)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", "", "is empty"),
        ("a.json", "[]", "is empty"),
        ("a.csv", "text\n", "is empty"),
        ("a.csv", "", "is empty"),
        ("a.json", '[\n{"text": "a"},\n{"text": b}\n]', "line 3: it is not valid JSON"),
        ("a.json", '[{"text": "a"}', "ends inside its array"),
        ("a.json", "[" * 200_000, "100 levels"),
        ("a.jsonl", '{"title": "a", "body": "b"}', "'title', 'body'.*--text-field"),
        ("a.csv", "title;body\na;b\n", "'title', 'body'.*--text-field"),
        ("a.csv", "kind,body\ntext,hello\nimage,x\n", "'kind', 'body'"),
        ("a.csv", "text,text\na,b\n", "two columns"),
        ("a.csv", "Text,TEXT\na,b\n", "same name"),
        ("a.jsonl", '{"text": "a", "prompt": "b", "completion": "c"}', "prompt/completion or as text"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "cut short"),
        ("a.parquet", b"PAR1 and no more", "cut short"),
        ("a.parquet", JSONL, "not a Parquet file"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.txt", bytes(range(256)) * 9, "binary"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_message(name, content, cause, read):
    with pytest.raises(DataError, match=f"{name}: .*{cause}"):
        read(name, content)


def test_named_encoding_and_columns(read):
    assert read("a.csv", table().encode("cp1252"), encoding="cp1252") == RECORDS
    assert read("b.csv", "Title;Body\na;b\n", fields=Fields(text="body")) == [Text("b")]
    with pytest.raises(DataError, match=r"'Title', 'Body', and no 'x'. Give --pair-field"):
        read("b.csv", "Title;Body\na;b\n", fields=Fields(text="body", pair="x"))
    with pytest.raises(PadwiseError, match="no known encoding"):
        read("c.txt", "a", encoding="klingon")


def test_a_missing_file_is_reported_before_anything_is_read(tmp_path):
    with pytest.raises(DataError, match="no such file"):
        read_rows([tmp_path / "absent.jsonl"])


def test_published_files(shared):
    assert sum(1 for _ in read_rows(shared / "data/fastchat/dummy_conversation.json")) == 500
    tasks = shared / "data/self-instruct/seed_tasks.jsonl"
    with pytest.raises(DataError, match="'instances'"):
        list(read_rows(tasks))
    first = next(read_rows(tasks, fields=Fields(prompt="instruction", completion="instances.0.output")))
    assert first.record.answer.startswith("Yes, you can have")


def records_of(path, text):
    path.write_text(text, "utf-8")
    return [row.record for row in read_rows(path)]


def test_two_stray_quotes_in_a_tsv_are_named_with_the_way_to_read_them(tmp_path):
    (path := tmp_path / "a.tsv").write_text('text\tlabel\n"open\t1\nplain\t0\n6 foot 2"\t1\n')
    with pytest.raises(DataError, match=r"one quoted cell over 3 lines, or as many rows.*--data-format plain-tsv"):
        list(read_rows(path))
    assert [row.record for row in read_rows(path, data_format="tsv")] == [Text("open\t1\nplain\t0\n6 foot 2", label=1)]
    assert [row.record.text for row in read_rows(path, data_format="plain-tsv")] == ['"open', "plain", '6 foot 2"']


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.txt", "\t")])
def test_a_title_as_wide_as_the_header(tmp_path, name, separator):
    assert records_of(tmp_path / name, f"My export{separator}2024-01-01\n{table(separator)}") == RECORDS


def test_cells_that_hold_messages_are_chats(tmp_path):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rows = [{"prompt": json.dumps(turns[:1]), "completion": json.dumps(turns[1:])}, {"p": "a", "c": '[{"x": 1}]'}]
    first, second = records_of(tmp_path / "a.csv", table(header=("prompt", "completion"), rows=rows))
    assert (first.messages, second) == (turns, Exchange("a", '[{"x": 1}]'))


@pytest.mark.parametrize(
    ("name", "content", "records"),
    [
        ("a.jsonl", '{"text": "a", "rows": [{"text": "b"}]}', [Text("a")]),
        ("a.jsonl", '{"data": [{"text": "b"}], "text": "a"}\n{"text": "c"}', [Text("a"), Text("c")]),
        (
            "a.csv",
            'text\n"Use:\nprompt;completion;id\n1;2;3"\nb\n',
            [Text("Use:\nprompt;completion;id\n1;2;3"), Text("b")],
        ),
        ("a.tsv", 'prompt\tcompletion\na\t"x\n\ty\n\tz"\n', [Exchange("a", "x\n\ty\n\tz")]),
        (
            "a.json",
            '{"prompt": {"0": "a", "1": "b"}, "completion": {"1": "B", "0": "A"}}',
            [Exchange("a", "A"), Exchange("b", "B")],
        ),
        ("a.txt", "Well,prompt\nis late, as ever\n", [Text("Well,prompt"), Text("is late, as ever")]),
        ("a.txt", "question,answer\nare two words.\n", [Text("question,answer"), Text("are two words.")]),
        ("no-extension", "Sorry,text\nme later.\n", [Text("Sorry,text"), Text("me later.")]),
        ("no-extension", "text,sent at\na,noon\n", [Text("a")]),
        ("a.txt", "one\rstill one\ntwo\n", [Text("one\rstill one"), Text("two")]),
    ],
)
def test_what_only_looks_like_another_layout_is_read_plainly(name, content, records, read):
    assert read(name, content) == records


def test_a_table_in_a_cell_is_never_the_header(read):
    with pytest.raises(DataError, match="'q', 'a'"):
        read("a.csv", 'q,a\nQuiz,"See:\n| Question | Answer |\n| 1 | 2 |"\n')


def test_a_format_that_is_given_is_not_questioned(read):
    assert read("a.txt", JSONL, data_format="text") == list(map(Text, JSONL.splitlines()))
    assert read("a.json", table(), data_format="csv") == read("b", JSONL, data_format="jsonl") == RECORDS
    assert read("a.txt", "One\r\n\r\ntwo.\r\n", documents=True) == [Text("One\n\ntwo.\n")]
    with pytest.raises(PadwiseError, match=r"--data-format is .* not 'xlsx'"):
        read("a.txt", "a", data_format="xlsx")


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:xz"])
def test_a_tar_archive_is_refused(mode, tmp_path):
    (tmp_path / "a.jsonl").write_text(JSONL)
    with tarfile.open(tmp_path / "rows.tgz", mode) as archive:
        archive.add(tmp_path / "a.jsonl", "a.jsonl")
    with pytest.raises(DataError, match="is a tar archive"):
        list(read_rows(tmp_path / "rows.tgz"))


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", "a\n \nb\n\n"), ("a.csv", "text\na\n\nb\n"), ("a.csv", "Title\ntext,id\na,1\n,\nb,2\n,\n")],
)
def test_an_empty_row_is_counted_or_keeps_its_place(name, content, read, tmp_path):
    assert read(name, content) == [Text("a"), Text("b")]
    assert "empty row" in notes_on(tmp_path / name)
    assert read(name, content, keeps_empty_rows=True) == [Text("a"), Text(""), Text("b")]
