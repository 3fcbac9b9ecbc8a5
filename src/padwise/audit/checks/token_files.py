"""Scan token files, part by part, here or on a cluster."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from tqdm.auto import tqdm

from padwise.audit.measure.corpus.corpus import Corpus
from padwise.audit.measure.corpus.markers import Markers
from padwise.audit.measure.corpus.part_scan import PartScan, PartScanner
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec, build_spec
from padwise.encoding.tokenizing.tokens import MANY_TOKENS
from padwise.records.reader import Row
from padwise.records.record import Tokenized
from padwise.records.source import Mapper
from padwise.records.token_files.parts import parts_of
from padwise.records.token_files.token_file import TokenFile


def scan_token_files(
    checkpoint: Checkpoint, spec: TokenSpec, files: Sequence[TokenFile], cluster: Mapper | None, *, progress: bool
) -> Corpus:
    markers = Markers.of(checkpoint, spec)
    scanner, parts = (
        PartScanner(checkpoint.require_backend(), markers),
        (each for file in files for each in parts_of(file)),
    )
    scans = cluster.map_items(scanner, parts) if cluster else map(scanner, parts)
    return Corpus.of(markers, _with_progress(scans, files) if progress else scans, scanner.excerpt)


def documents_as_rows(checkpoint: Checkpoint, file: TokenFile, numbers: Collection[int]) -> Iterator[Row]:
    """Yield a row for each document, numbered as a report numbers them. Only those with these `numbers` are read."""
    markers = Markers.of(checkpoint, build_spec(checkpoint))
    start = number = 0
    for part in parts_of(file):
        ends = PartScanner(checkpoint.require_backend(), markers)(part).ends.tolist()
        if part.stop == file.tokens and (ends or [start])[-1] < file.tokens:
            ends.append(file.tokens)
        for end in ends:
            number += 1
            ids = file.read(start, min(end, start + MANY_TOKENS)).tolist() if number in numbers else []
            yield Row(file.file.name, number, None, Tokenized(ids))
            start = end


def _with_progress(scans: Iterable[PartScan], files: Sequence[TokenFile]) -> Iterator[PartScan]:
    total = sum(file.tokens for file in files)
    with tqdm(desc="Scanning", total=total, unit=" tokens", unit_scale=True, leave=False, delay=1, disable=None) as bar:
        for seen in scans:
            bar.update(seen.part.stop - seen.part.start)
            yield seen
