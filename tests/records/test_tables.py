import csv
import io
import json
import math
from datetime import date, datetime, timezone
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from padwise import PadwiseWarning
from padwise.jobs.keeping import restored, stored
from padwise.records.formats.arrow_rows import marking_structs
from padwise.records.outputs.parquet_table import write_parquet
from padwise.records.outputs.table import OutputTable
from padwise.records.outputs.text_tables import write_csv, write_jsonl

SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=3)
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner), max_leaves=4
)


def written(write, values):
    """As a job writes a kept column, after its way through the journal."""
    journal, file = json.loads(json.dumps(list(map(stored, values)))), io.BytesIO()
    write(file, OutputTable(lambda: ({"x": restored(each)} for each in journal), {"x": None}))
    return file.getvalue()


def from_parquet(values):
    return pyarrow.parquet.read_table(pyarrow.BufferReader(written(write_parquet, values)))


@pytest.mark.filterwarnings("ignore:The values of")
@settings(max_examples=60)
@given(st.lists(VALUES, min_size=1, max_size=4))
def test_any_json_values_survive_parquet(values):
    table = from_parquet(values)
    rows = ({key: value for key, value in row.items() if value is not None} for row in table.to_pylist())
    assert [marking_structs(table.schema)(row).get("x") for row in rows] == values


@pytest.mark.parametrize(
    "values",
    [
        [None] * 200 + [1, 2.5],
        [2**60, 1],
        [1, 2**60, 2**64 - 1],
        [[], [{"a": 1, "b": None}], [{"b": "x", "a": 2}]],
        [date(2020, 1, 2), None],
        [{"at": datetime(2020, 1, 2, 3, tzinfo=timezone.utc), "image": b"\xff"}],
        [Decimal("1.50"), Decimal("-100.25")],
    ],
)
def test_values_of_one_type_keep_it_in_parquet(values):
    assert from_parquet(values)["x"].to_pylist() == values


@pytest.mark.parametrize("values", [[1, "1"], [True, 1], [2**60 + 1, 0.5], [2**70], [2**63, -1], [{}], ["\ud83d"]])
def test_other_values_are_json_in_parquet(values):
    with pytest.warns(PadwiseWarning, match="'x' have no one Parquet type"):
        assert from_parquet(values)["x"].to_pylist() == list(map(json.dumps, values))


def test_json_has_text_for_the_types_that_it_lacks():
    line = written(write_jsonl, [[date(2020, 1, 2), b"\xff", Decimal("1.50"), {date(2020, 1, 2): 1}]])
    assert written(write_jsonl, [[math.nan, -math.inf]]) == b'{"x": [null, "-Infinity"]}\n'
    assert json.loads(line) == {"x": ["2020-01-02", "/w==", "1.50", {"2020-01-02": 1}]}


def test_csv_holds_no_formula():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", "\r=1", " =1", "'=1"]
    others = ["-3.5", 'a "b",\r\n=c', "", "'tis", "é"]
    with pytest.warns(PadwiseWarning, match="8 texts began as"):
        text = written(write_csv, [*formulas, *others, -1, True, {"a": ["é"]}]).decode()
    cells = [row["x"] for row in csv.DictReader(io.StringIO(text, newline=""))]
    assert cells == [*(f"'{each}" for each in formulas), *others, "-1", "true", '{"a": ["é"]}']
