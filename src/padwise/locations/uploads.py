"""Write an output to a URI so that it appears whole or not at all, and is not lost if that fails."""

import secrets
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from padwise.errors import PadwiseError
from padwise.locations.remote import appeared, patiently, reaching

_BYTES_AT_A_TIME = 2**24


@contextmanager
def atomic_remote_file(uri: str, *, overwrite: bool) -> Iterator[IO[bytes]]:
    """Open a temporary file, and upload it once it is complete."""
    with tempfile.NamedTemporaryFile(prefix="padwise-", suffix=PurePosixPath(uri).suffix[:12], delete=False) as file:
        finished = Path(file.name)
        try:
            yield file
            file.flush()
        except BaseException as error:
            finished.unlink()
            if isinstance(error, OSError):
                raise PadwiseError(
                    f"{finished}: cannot be written ({error.strerror}). Set TMPDIR to a larger disk."
                ) from error
            raise
    try:
        # On a thread, which Ctrl-C does not reach. Arrow completes any upload that is left, however short it is.
        with reaching(uri) as (system, path), ThreadPoolExecutor(1) as thread:
            if not overwrite and patiently(partial(system.get_file_info, path)).is_file:
                raise appeared(uri)
            thread.submit(patiently, partial(_upload, finished, system, path)).result()
    except PadwiseError as error:
        raise PadwiseError(f"{error} The finished output is kept at {finished}.") from error
    finished.unlink()


def _upload(source: Path, system: Any, path: str) -> None:
    """An object appears on S3 only when its upload is complete, and a move there is a copy of at most 5 GB."""
    partial = path if system.type_name == "s3" else f"{path.rpartition('/')[0]}/.padwise-{secrets.token_hex(6)}.partial"
    try:
        with source.open("rb") as file, system.open_output_stream(partial, compression=None) as stream:
            shutil.copyfileobj(file, stream, _BYTES_AT_A_TIME)
        if (size := system.get_file_info(partial).size) != source.stat().st_size:
            raise OSError(f"only {size} bytes arrived")
        if partial != path:
            system.move(partial, path)
    finally:
        if partial != path:
            with suppress(OSError):
                system.delete_file(partial)
