"""Stream the rows of a Parquet or Arrow file."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from padwise.errors import DataError, RecordError, first_line
from padwise.records.formats.packed_file import require_known_version

_ROWS_AT_A_TIME = 128


def arrow_rows(stream: IO[bytes], head: bytes) -> Iterator[tuple[None, Any]]:
    """Each row's values by column. These formats have no lines."""
    with ExitStack() as stack:
        is_parquet, is_arrow_file = head.startswith(b"PAR1"), head.startswith(b"ARROW1")
        if (is_parquet or is_arrow_file) and not stream.seekable():  # both keep their index at the end
            spool = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, spool)
            stream = spool
        try:
            if is_parquet:
                parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
                require_known_version(parquet.schema_arrow)
                batches = parquet.iter_batches(_ROWS_AT_A_TIME, use_threads=False)
            elif is_arrow_file:
                file = pyarrow.ipc.open_file(stream)
                batches = map(file.get_batch, range(file.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(stream)
            for batch in batches:
                for start in range(0, len(batch), _ROWS_AT_A_TIME):
                    yield from ((None, row) for row in _as_rows(batch.slice(start, _ROWS_AT_A_TIME)))
        except pyarrow.ArrowException as error:
            raise DataError(f"it is damaged or cut short ({first_line(error)}). Export or download it again") from error


def _as_rows(batch: Any) -> list[Any]:
    try:
        return list(batch.to_pylist())
    except (ValueError, OverflowError) as error:
        if len(batch) == 1:
            return [RecordError(f"one of its values cannot be read ({first_line(error)})")]
        return [row for index in range(len(batch)) for row in _as_rows(batch.slice(index, 1))]
