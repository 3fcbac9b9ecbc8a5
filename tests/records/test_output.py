import errno

import pytest

from padwise import PadwiseError
from padwise.records.outputs.file import atomic_file


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def fill_the_disk():
        with atomic_file(tmp_path / "report") as file:
            file.write(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "report").write_text("old")
    with pytest.raises(PadwiseError, match="No space left"):
        fill_the_disk()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"report": "old"}
