"""What a user's file is called, or holds, cannot steer a terminal or a CI runner."""

import pytest
from tiny import write_rows

from padwise import DataError, check

CODES = "\x1b[31m\x07\x9b\r\u202e"


def has_no_codes(text):
    return text.replace("\n", "").isprintable()


@pytest.mark.parametrize("form", ["github", "text", "markdown", "sarif", "json", "html"])
def test_no_report_holds_a_control_character(form, run, folder, tmp_path):
    rows = [{"text": f"{CODES} </s>", CODES: f"{CODES} is a column of some words"}, {CODES: 1}]
    write_rows(tmp_path / f"{CODES}\n::error::.jsonl", rows)
    status, out, messages = run("check", folder, "*.jsonl", "--format", form)
    assert (status, "bad-record" in out) == (1, True)
    assert has_no_codes(out + messages)
    assert "\n::error::" not in out


@pytest.mark.slow
def test_no_summary_or_message_holds_one(padwise, folder, tmp_path):
    (tmp_path / CODES).mkdir()
    write_rows(tmp_path / CODES / f"{CODES}.jsonl", [{"text": "the user", CODES: 1}])
    command = ("pack", folder, CODES, "--max-length", 32, "-o", f"{CODES}.parquet")
    for expected in (0, 2):
        status, out, messages = padwise(*command)
        assert (status, has_no_codes(out + messages)) == (expected, True)


def test_no_exception_holds_one(folder, tmp_path):
    with pytest.raises(DataError, match="no such file") as raised:
        check(folder, tmp_path / f"{CODES}.jsonl")
    assert has_no_codes(str(raised.value))
