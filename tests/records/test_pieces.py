"""A file that is read in pieces gives the rows, numbers and lines that it gives when it is read whole."""

import gzip
import tempfile
from dataclasses import replace
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from padwise.records import pieces
from padwise.records.options import ReadOptions
from padwise.records.source import Source

LINES = [
    b'{"text": "a"}',
    '{"text": "é\u2028"}'.encode(),
    b"",
    b"  ",
    b'{"broken',
    b'\xef\xbb\xbf{"text": "b"}',
    b'{"text": "\xff"}',
]


def rows_of(sources):
    return [(*row[:3], repr(row.record), row.notes) for source in sources for row in source.rows()]


def in_pieces(source, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "ALIGNED_ROWS", 2)
        return list(pieces.in_pieces(source, size, map))


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(LINES), max_size=30),
    st.sampled_from([b"\n", b"\r\n"]),
    st.sampled_from([b"", b"\xef\xbb\xbf"]),
    st.integers(1, 60),
    st.integers(0, 9),
)
def test_jsonl(lines, newline, mark, size, skipped):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "rows.jsonl")).write_bytes(mark + newline.join([LINES[0], LINES[0], *lines]))
        source = replace(Source.of([str(path)], ReadOptions()), skipped=skipped, notes=("a note",))
        assert rows_of(in_pieces(source, size)) == rows_of([source])


@pytest.mark.parametrize("group", [1, 3, 7, 50])
def test_parquet(group, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": list(map(str, range(50)))}), tmp_path / "a.parquet", group)
    source = Source.of([str(tmp_path / "a.parquet")], ReadOptions())
    assert rows_of(found := in_pieces(source, 40)) == rows_of([source])
    assert (len(found) > 1) == (group < 50)


@pytest.mark.parametrize(
    ("name", "content", "is_cut"),
    [
        ("a.jsonl", b'{"text": "a"}\n' * 40, True),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 40, 0), False),
        ("a.jsonl", '{"text": "a"}\n'.encode("utf-16") * 40, False),
        ("a.jsonl", b'{"text": "a"}\r' * 40, False),
        ("a.json", b"[\n" + b'{"text": "a"},\n' * 40 + b'{"text": "a"}]', False),
        ("a.json", b'{\n "text": "a"\n}\n' * 40, False),
        ("a.txt", b"12\n" * 400, False),
    ],
)
def test_only_a_row_a_line_is_cut(name, content, is_cut, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert (len(in_pieces(Source.of([str(tmp_path / name)], ReadOptions()), 50)) > 1) == is_cut
