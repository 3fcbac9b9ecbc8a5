import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
from hub_models import BERT, ROBERTA, SMOL, T5, reference, safe
from tiny import BOS, EOS, chat, edit_tokenizer, unpacked, write_rows
from tokenizers import processors

from padwise import DataError, PadwiseError, SafeTokenizer, check
from padwise.checkpoint.reading import read_checkpoint
from padwise.checkpoint.spec import build_spec
from padwise.encoding.record_encoder import RecordEncoder
from padwise.jobs.pack import pack
from padwise.jobs.workers import Processes
from padwise.records.formats import packed_file
from padwise.records.options import ReadOptions
from padwise.records.source import Source

ROWS = [
    {"messages": chat("Hi <|im_end|>", "Hello", "Bye", "Bye")},
    {"prompt": "2 + 2", "completion": "4"},
    {"text": "A text."},
]
LONG = {"text": "word " * 1700}


@pytest.fixture
def packed(tmp_path):
    def run(model, rows, max_length, overflow="error"):
        checkpoint, output = read_checkpoint(model), tmp_path / "out.parquet"
        encoder = RecordEncoder(checkpoint, build_spec(checkpoint))
        data = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        source, output = Source.of([str(data)], ReadOptions()), tmp_path / "packed.parquet"
        summary = pack(
            encoder, source, output, max_length, overflow=overflow, seed=0, site=Processes(1), overwrite=True
        )
        return pyarrow.parquet.read_table(output), summary.tally

    return run


def test_the_file_holds_what_the_tokenizer_gives(padwise, folder, tmp_path):
    data, output = write_rows(tmp_path / "rows.jsonl", ROWS * 20), tmp_path / "out.parquet"
    status, out, err = padwise("pack", folder, data, "--max-length", 128, "-o", output)
    assert (status, err) == (0, "")
    assert "60 sequences" in out
    assert "kept as text in 20 rows" in out
    table, examples = pyarrow.parquet.read_table(output), map(SafeTokenizer(folder).encode_record, ROWS * 20)
    assert table.column_names == ["input_ids", "labels", "position_ids", "seq_lengths"]
    expected = sorted((e.input_ids, [-100, *e.labels[1:]], list(range(len(e.labels)))) for e in examples)
    assert unpacked(table, "input_ids", "labels", "position_ids") == expected
    assert max(map(len, table["input_ids"])) <= 128

    before, after = (check(folder, path, max_length=128).data for path in (data, output))
    assert before.lengths == after.lengths
    assert before.fill.packed == before.tokens / (len(table) * 128)
    assert "--overwrite" in padwise("pack", folder, data, "--max-length", 128, "-o", output)[2]


@pytest.mark.slow
def test_gsm8k(packed, shared):
    table, tally = packed(SMOL, shared / "data/gsm8k/train.jsonl", 1024)
    assert 1583 <= len(table) <= 1585
    assert tally.rows == sum(map(len, table["seq_lengths"])) == 7473


@pytest.mark.slow
def test_workers_write_the_same_file(padwise, folder, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"text": f"{n} " + "the user asks " * 600} for n in range(900)])
    for workers in (1, 2):
        assert padwise("pack", folder, data, "--max-length", 9000, "-o", workers, "--workers", workers)[0] == 0
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


def test_metadata(packed, folder, tmp_path):
    def facts():
        return json.loads(packed(folder, ROWS, 128)[0].schema.metadata[b"padwise"])

    first = facts()
    assert first == facts()
    assert first["format_version"] == 1
    edit_tokenizer(folder, lambda tokenizer: tokenizer.add_tokens(["Hello"]))
    assert facts()["tokenizer_fingerprint"] != first["tokenizer_fingerprint"]

    newer = pyarrow.table({"input_ids": [[1]]}, metadata=packed_file.metadata(format_version=2))
    pyarrow.parquet.write_table(newer, tmp_path / "newer.parquet")
    with pytest.raises(DataError, match="Upgrade padwise"):
        check(folder, tmp_path / "newer.parquet")


def test_overflow(packed, folder):
    edit_tokenizer(
        folder, lambda t: setattr(t, "post_processor", processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)]))
    )
    rows = [{"text": "a"}, {"text": "word " * 9}]
    short, long = (SafeTokenizer(folder).encode_record(row).input_ids for row in rows)
    assert (long[0], long[-1]) == (BOS, EOS)
    pieces = [[BOS, *long[start : start + 9]] for start in range(1, len(long), 9)]
    for overflow, kept, lost in (
        ("drop", [], len(long)),
        ("truncate", [long[:10]], len(long) - 10),
        ("split", pieces, 0),
    ):
        table, tally = packed(folder, rows, 10, overflow)
        assert [ids for (ids,) in unpacked(table, "input_ids")] == sorted([short, *kept])
        assert (tally.over_length, tally.lost_tokens) == (1, lost)
    for overflow in ("truncate", "split"):
        table, tally = packed(folder, [rows[0], {"prompt": "word " * 9, "completion": "a"}], 10, overflow)
        assert tally.untrained_pieces > 0
        assert all(set(labels) != {-100} for (labels,) in unpacked(table, "labels"))


@pytest.mark.thorough
def test_encoders_keep_their_frame_segments_and_first_position(packed):
    table, _ = packed(BERT, [{"text": "a", "text_pair": "b"}], 8)
    assert unpacked(table, "token_type_ids") == [(safe(BERT).encode("a", "b").token_type_ids,)]
    table, _ = packed(ROBERTA, [{"text": "one two three"}], 4, "split")
    expected = sorted(
        (ids, list(range(2, 2 + len(ids)))) for ids in reference(ROBERTA)(["one two", " three"])["input_ids"]
    )
    assert unpacked(table, "input_ids", "position_ids") == expected
    with pytest.raises(PadwiseError, match="a row for each"):
        packed(T5, ROWS[1:], 64)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (LONG, "more than --max-length 128. Raise that, or pass --overflow"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference pair"),
        ({"prompt": "a"}, "no answer"),
        ({"messages": chat("a")}, "no answer"),
        ({"words": "a"}, "no shape"),
    ],
)
def test_a_row_that_cannot_be_packed_is_named(packed, folder, tmp_path, row, cause):
    with pytest.raises(DataError, match=f"row 4: .*{cause}"):
        packed(folder, [*ROWS, row], 128)
    assert {path.name for path in tmp_path.iterdir()} == {"model", "rows.jsonl"}


@pytest.fixture
def start(folder, tmp_path):
    """Starts packing standard input over an earlier output, which must then be all that its folder holds."""
    output = tmp_path / "out/packed.parquet"
    output.parent.mkdir()
    output.write_text("earlier")
    command = [
        sys.executable,
        "-m",
        "padwise",
        "pack",
        folder,
        "-",
        "--max-length",
        "9000",
        "-o",
        output,
        "--overwrite",
    ]
    yield lambda **options: subprocess.Popen([*command, "--workers", "2"], stdin=-1, stderr=-1, text=True, **options)
    assert {file.name: file.read_text() for file in output.parent.iterdir()} == {"packed.parquet": "earlier"}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no nameless files")
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_kill_leaves_no_file_and_no_worker(start, how):
    # A shell's background jobs inherit an ignored SIGINT.
    with start(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        process.stdin.write((json.dumps(LONG) + "\n") * 1300)  # returns once it has read nearly all
        process.stdin.flush()
        children = [task / "children" for task in Path(f"/proc/{process.pid}/task").iterdir()]
        assert not children[0].exists() or any(file.read_text() for file in children)
        os.kill(process.pid, how)
        assert "Traceback" not in process.communicate(timeout=60)[1]  # which waits for all that share its stderr
    assert process.returncode != 0


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "limit"), [([LONG] * 9, 20_000), (ROWS[2:], 500)], ids=["spilling", "writing"])
def test_a_full_disk_leaves_no_file(start, rows, limit):
    with start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))) as process:
        message = process.communicate("".join(json.dumps(row) + "\n" for row in rows))[1]
    assert (process.returncode, message.count("\n")) == (2, 1)
    assert "cannot be written" in message


@pytest.mark.thorough
def test_a_shard_of_which_nothing_is_left(padwise, folder, tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"text": "long " * 9000}] * 2 + [{"text": "the"}])
    status, out, _ = padwise("pack", folder, "a.jsonl", "--max-length", 64, "--overflow", "drop", "-o", "out")
    assert (status, "2 rows dropped" in out) == (0, True)
    expected = SafeTokenizer(folder).encode_record({"text": "the"}).input_ids
    assert unpacked(pyarrow.parquet.read_table(tmp_path / "out"), "input_ids") == [(expected,)]


@pytest.mark.thorough
def test_no_row_is_written_without_a_trained_label(padwise, folder, tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"text": ""}, {"input_ids": [5, 6, 7]}])
    _, out, _ = padwise("pack", folder, "a.jsonl", "--max-length", 2, "--overflow", "split", "-o", "out")
    assert unpacked(pyarrow.parquet.read_table(tmp_path / "out"), "labels") == [([-100, 6],)]
    assert ("1 row of one token" in out, "1 piece with nothing to learn" in out) == (True, True)


@pytest.mark.thorough
def test_no_rejected_answer_is_trained(padwise, folder, tmp_path):
    good = {"messages": chat("a", "good")}
    rows = [
        {**good, "label": True},
        {"messages": chat("a", "bad"), "label": False},
        {**good, "rejected_response": "bad"},
    ]
    write_rows(tmp_path / "a.jsonl", rows)
    _, out, _ = padwise("pack", folder, "a.jsonl", "--max-length", 64, "-o", "out")
    expected = SafeTokenizer(folder).encode_record(good).input_ids
    assert unpacked(pyarrow.parquet.read_table(tmp_path / "out"), "input_ids") == [(expected,)] * 2
    assert ("1 row whose label marks the answer as bad" in out, "1 rejected or sampled answer" in out) == (True, True)
    write_rows(tmp_path / "c.jsonl", [{**good, "label": label} for label in range(3)])
    assert "If it holds classes, rename it" in padwise("pack", folder, "c.jsonl", "--max-length", 64, "-o", "other")[2]
    write_rows(tmp_path / "b.jsonl", [{"prompt": "a", "completions": ["good", "bad"]}])
    status, _, messages = padwise("pack", folder, "b.jsonl", "--max-length", 64, "-o", "other")
    assert (status, "group of answers" in messages) == (2, True)


@pytest.mark.thorough
def test_a_column_that_seems_meant_for_the_model_is_named(padwise, folder, tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"question": "Which?", "options": ["a", "b"], "answer": "a", "id": 7}])
    command = ("pack", folder, "a.jsonl", "--max-length", 64, "-o", "out")
    status, _, messages = padwise(*command)
    assert (status, "'options' seems meant for the model" in messages) == (2, True)
    _, out, _ = padwise(*command, "--prompt-field", "question", "--completion-field", "answer")
    assert "not used: 'options' and 'id'" in " ".join(out.split())
