"""Pack data files into one Parquet file: encode them to disk, plan over all their lengths, then write the rows."""

import hashlib
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow.parquet
from tqdm.auto import tqdm

from padwise.batching.packing.plan import PackingPlan, plan_packing
from padwise.batching.packing.rows import Overflow, packed_rows
from padwise.encoding.record_encoder import RecordEncoder
from padwise.errors import PadwiseError
from padwise.jobs.spill import Spill
from padwise.jobs.training_rows import PackTally, TrainingRows
from padwise.locations.remote import is_uri
from padwise.records.formats import packed_file
from padwise.records.outputs.file import atomic_file
from padwise.records.read_log import ReadLog
from padwise.records.source import ShardMapper, Source

_SHARD = 2**19  # characters
# For token ids, this is both smaller and quicker than Parquet's defaults.
_PARQUET = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}


@dataclass(frozen=True)
class PackSummary:
    tally: PackTally
    log: ReadLog
    tokens: int
    longest: int
    plan: PackingPlan


def pack(
    encoder: RecordEncoder,
    source: Source,
    output: str | Path,
    max_length: int,
    *,
    overflow: Overflow,
    seed: int,
    site: ShardMapper,
    overwrite: bool,
    allow_dropped: bool = False,
) -> PackSummary:
    architecture = encoder.spec.architecture
    if architecture.kind == "encoder-decoder" or architecture.head.classifies:
        what = architecture.head.value if architecture.head.classifies else "an encoder-decoder"
        raise PadwiseError(f"This is {what}, and needs a row for each sequence. Batch it with TokenBudgetSampler.")
    if not architecture.may_pack:
        raise PadwiseError(
            f"{architecture.name} cannot keep packed sequences apart, even after padwise.unpad. "
            "Batch it with TokenBudgetSampler."
        )
    encode, tally, log = TrainingRows(encoder, max_length, overflow, allow_dropped), PackTally(), ReadLog()
    # Beside the output, since the usual temporary folder is often small, or in memory.
    path = Path(output)
    folder = path.resolve().parent if not is_uri(output) and (path.is_file() or not path.exists()) else None
    with atomic_file(output, overwrite=overwrite) as file, tempfile.TemporaryFile(dir=folder) as scratch:
        spill = Spill(scratch, encode.columns)
        with _progress("Encoding") as bar:
            for shard in site.map(lambda: encode, source, _SHARD):
                spill.add(shard.tokens, shard.lengths)
                tally += shard.tally
                log.absorb(shard.log)
                bar.update(shard.tally.rows)
        if tally.labelled_bad and tally.other_labels:
            raise PadwiseError(
                "The column 'label' marks some answers as bad, as for KTO, and has other values in other rows. "
                "If it holds classes, rename it. Otherwise make it true or false. Nothing was written."
            )
        if not spill.lengths.size and not tally.over_length:
            raise PadwiseError("There is nothing to learn from: each row is empty, or its answer is labelled as bad.")
        if not spill.lengths.size:
            raise PadwiseError(f"Nothing to learn from fits in --max-length {max_length}. Raise it.")

        plan = plan_packing(spill.lengths, max_length, seed=seed)
        facts = packed_file.metadata(
            tokenizer_fingerprint=hashlib.sha256(encoder.pipeline.backend.to_str().encode()).hexdigest(),
            max_length=max_length,
            position_offset=encoder.spec.position_offset,
            overflow=overflow,
            seed=seed,
        )
        _write(file, packed_rows(plan, spill.lengths, spill.fetch, encoder.spec.position_offset), facts, plan.num_rows)
    return PackSummary(tally, log, int(spill.lengths.sum()), int(spill.lengths.max()), plan)


def _write(file: IO[bytes], batches: Iterator[Any], metadata: dict[bytes, bytes], rows: int) -> None:
    batch = next(batches)
    schema = batch.schema.with_metadata(metadata)
    with (
        pyarrow.parquet.ParquetWriter(file, schema, **_PARQUET) as writer,
        _progress("Writing", rows) as bar,
        ThreadPoolExecutor(1) as pool,
    ):  # gathers the next rows while Arrow encodes these
        while batch is not None:
            coming = pool.submit(next, batches, None)
            writer.write_batch(batch)
            bar.update(len(batch))
            batch = coming.result()


def _progress(step: str, total: int | None = None) -> Any:
    return tqdm(desc=step, total=total, unit=" rows", leave=False, delay=1, disable=None)
