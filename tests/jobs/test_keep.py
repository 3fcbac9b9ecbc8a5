import csv
import json
from datetime import date

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from stand_in_work import Labelling
from tiny import chat, read_rows, save_weights, write_rows

from padwise import Embedder, Generator, PadwiseError
from padwise.jobs.inference import run_job
from padwise.jobs.keeping import require_kept_in_files, with_kept_required
from padwise.jobs.kinds import CLASSIFY, EMBED, GENERATE
from padwise.jobs.output import Output
from padwise.records.options import ReadOptions
from padwise.records.source import Source


@pytest.mark.thorough
def test_generate_keeps_columns_in_parquet(padwise, folder, tmp_path):
    save_weights(folder)
    rows = [{"prompt": "Hi", "meta": {"tags": ["a"]}}, {"id": 7}, {"prompt": "Hi", "id": 8}]
    write_rows(tmp_path / "in.jsonl", rows)
    flags = ("--keep", "id", "--keep", "tag=meta.tags.0", "--max-new-tokens", 2, "--logprobs", 2)
    status, out, _ = padwise("generate", folder, "in.jsonl", "-o", "out.parquet", *flags)
    found = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict()
    (expected,) = Generator(folder).generate([chat("Hi")], 2)
    assert status == 1
    assert list(found) == ["index", "id", "tag", *GENERATE.columns, "error"]
    assert (found["id"], found["tag"]) == ([None, 7, 8], ["a", None, None])
    assert found["token_ids"] == [expected.token_ids, [], expected.token_ids]
    assert [len(each) for each in found["top_logprobs"][0]] == [2, 2]
    assert [bool(each) for each in found["error"]] == [False, True, False]
    assert "not used: 'id'" not in " ".join(out.split())


@pytest.mark.thorough
def test_embed_keeps_the_text_of_a_pipe_in_csv(padwise, folder, tmp_path):
    save_weights(folder)
    command = ("embed", folder, "-", "-o", "out.CSV", "--pooling", "mean", "--keep", "text")
    _, _, messages = padwise(*command, stdin=b"=1+1\nthe user\n")
    with (tmp_path / "out.CSV").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["text"] for row in rows] == ["'=1+1", "the user"]
    assert "got an apostrophe" in messages
    expected = Embedder(folder, "mean").embed(["=1+1", "the user"])
    assert np.allclose([json.loads(row["embedding"]) for row in rows], expected, atol=1e-5)


def text_in(row):
    return row.record.text


def test_kept_values_outlast_an_interruption(tmp_path):
    days, path = [date(2020, 1, day) for day in (1, 2, 3)], tmp_path / "out.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"text": list("abc"), "day": days}), tmp_path / "in.parquet")
    source = Source.of([str(tmp_path / "in.parquet")], ReadOptions(kept=("day",)))

    def run(work):
        output = Output.of(str(path), CLASSIFY, ["day"])
        return run_job(lambda: work, source, output, {"a": 1}, restart=False, overwrite=False, cluster=None)

    with pytest.raises(KeyboardInterrupt):
        run(Labelling(text_in, stops_at=3))
    assert not path.exists()
    assert run(Labelling(text_in)).resumed == 2
    expected = {"index": [0, 1, 2], "day": days, "label": list("abc"), "error": [None] * 3}
    assert pyarrow.parquet.read_table(path).to_pydict() == expected


def test_a_column_that_no_row_has_is_refused(tmp_path):
    path = write_rows(tmp_path / "in.jsonl", [{"text": "a", "id": None}, {"text": "b", "late": 1}])
    require_kept_in_files(Source.of([str(path)], ReadOptions(kept=("ID", "late"))))
    message = "in.jsonl: no row has the column 'other'. Give --keep one that it has: 'text' and 'late'"
    with pytest.raises(PadwiseError, match=message):
        require_kept_in_files(Source.of([str(path)], ReadOptions(kept=("id", "other"))))
    with pytest.raises(PadwiseError, match=message):
        with_kept_required(read_rows(path, kept=("other",)), ["other"])


@pytest.mark.parametrize(
    ("name", "kind", "keep", "message"),
    [
        ("out.csv", CLASSIFY, ["Label"], "--keep input_Label=Label"),
        ("out.csv", GENERATE, ["index"], "has a column 'index' already"),
        ("out.csv", GENERATE, ["a=b", "a=c"], "has a column 'a' already"),
        ("out.csv", GENERATE, ["a="], "lacks a name"),
        ("out.npy", EMBED, ["id"], "no columns for --keep"),
    ],
)
def test_a_column_that_the_output_cannot_take_is_refused(name, kind, keep, message):
    with pytest.raises(PadwiseError, match=message):
        Output.of(name, kind, keep)


@pytest.mark.parametrize(("name", "kind", "usual"), [("out.csv.gz", GENERATE, "jsonl"), ("out.npz", EMBED, "npy")])
def test_a_name_that_promises_another_format_is_refused(name, kind, usual):
    with pytest.raises(PadwiseError, match=f"End the name in .{usual}"):
        Output.of(name, kind, [])


def test_a_csv_files_cells_are_kept_as_they_are_written(tmp_path):
    (tmp_path / "in.csv").write_text('id,tags,text\n007,"[1, 2]",a\n,x,b\n')
    rows = read_rows(tmp_path / "in.csv", kept=("id", "tags"))
    assert [row.kept for row in rows] == [{"id": "007", "tags": "[1, 2]"}, {"id": "", "tags": "x"}]
