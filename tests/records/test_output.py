import errno

import pytest

from padwise import PadwiseError
from padwise.records.outputs.file import atomic_file
from padwise.records.outputs.folder import atomic_folder


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def fill_the_disk():
        with atomic_file(tmp_path / "report", overwrite=True) as file:
            file.write(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "report").write_text("old")
    with pytest.raises(PadwiseError, match="No space left"):
        fill_the_disk()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"report": "old"}


@pytest.mark.parametrize("kind", ["file", "uri", "folder"])
def test_an_output_that_appears_during_the_run_is_kept(kind, tmp_path):
    path = tmp_path / "out"
    atomic = atomic_folder if kind == "folder" else atomic_file
    with (
        pytest.raises(PadwiseError, match=r"appeared.*--overwrite"),
        atomic(path.as_uri() if kind == "uri" else path, overwrite=False),
    ):
        path.write_text("another's")
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"out": "another's"}
