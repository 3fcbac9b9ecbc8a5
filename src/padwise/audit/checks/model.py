"""`check`: read a model, scan its data, run it, and apply every rule."""

import os
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice

from tqdm.auto import tqdm
from typing_extensions import Unpack

from padwise.audit.checks.token_files import scan_token_files
from padwise.audit.checks.tokenized_rows import AuditingScanner
from padwise.audit.ignores import FileIgnores
from padwise.audit.measure.corpus.corpus import Corpus
from padwise.audit.measure.data.scan import Scan, ShardScan
from padwise.audit.measure.data.scanner import Scanner
from padwise.audit.measure.reference.reference import Reference
from padwise.audit.measure.release.comparison import compare
from padwise.audit.measure.release.release import Release
from padwise.audit.measure.release.tensors import offers_weights, with_any_weights
from padwise.audit.measure.run.run import Run, not_run, run_model
from padwise.audit.measure.samples import samples_with
from padwise.audit.measure.server.client import connect
from padwise.audit.measure.server.comparison import compare_server
from padwise.audit.model_paths import ModelPaths
from padwise.audit.report.recipe import safe_recipe
from padwise.audit.report.report import Report
from padwise.audit.report.results import DataSummary
from padwise.audit.rules.batch_runner import BatchAudit
from padwise.audit.rules.model.files import is_complete
from padwise.audit.rules.registry import known_rules
from padwise.audit.rules.rule import Stage
from padwise.audit.rules.runner import MODEL_STAGES, apply_rules, without_repeats
from padwise.audit.rules.subject import NO_DATA, NO_ROWS_OF_DATA, Subject
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.files import TOKENIZER_CONFIG
from padwise.checkpoint.pooling import usual_length
from padwise.checkpoint.reading import ModelSource, read_with_original
from padwise.checkpoint.spec import build_spec
from padwise.encoding.images.opening import ImageOpener
from padwise.encoding.record_encoder import RecordEncoder
from padwise.errors import DataError, ModelError, PadwiseError, RecordError, require_torch
from padwise.options import CheckOptions, DataSource, ModelOptions, require_among, select, with_options
from padwise.records.options import ReadOptions
from padwise.records.record import has_images
from padwise.records.source import Mapper, open_data, shards_by_file
from padwise.records.token_files.token_file import open_token_files

_SHARD = 2**20  # characters
_OF_LOADING = ("adapter-does-not-fit", "weights-do-not-fit")
_FIRST_ROWS = 2000  # of the data, on which a model is run or compared with its base
_ROWS_FOR_A_SERVER = 32


@with_options
def check(
    model: ModelSource,
    data: DataSource | None = None,
    run: bool = False,
    *,
    against: ModelSource | None = None,
    base: str | os.PathLike[str] | None = None,
    weights: bool = True,
    server: str | None = None,
    served_model: str | None = None,
    ignore: Collection[str] = (),
    max_length: int | None = None,
    batch_size: int = 8,
    max_lost: float = 0.01,
    use_template: bool = True,
    progress: bool = False,
    cluster: Mapper | None = None,
    **options: Unpack[CheckOptions],
) -> Report:
    """Audit a model's special tokens, the data as it will see it and, with `run`, its behaviour under padding.

    >>> [finding.rule for finding in check("openai-community/gpt2").findings]
    ['missing-pad']

    Faults come back as findings. This raises `PadwiseError` only where it cannot do the job.

    Args:
        model: A hub id, a folder, an adapter, a GGUF or tokenizer file, or a loaded transformers model or tokenizer.
        data: A file, a folder, a glob, a URI or the id of a hub data set; a list of those; or rows in memory, such as
            a list of dicts, a `datasets.Dataset`, an Arrow table or a DataFrame. Files may be token files.
        run: Load the weights, compare each way of padding with running alone, and measure whether the model stops.
            Needs torch.
        against: The model that it was made from, or the adapter that was merged into it. The report lists what
            changed, and a change that does harm is a finding. The weights are compared too, so those of a hub
            model are downloaded. With `run`, so is the two models' loss.
        base: An adapter's base, in place of the one that it names.
        weights: Whether to read the weights. Turn it off where they are not whole, as in a checkout without Git LFS,
            or to compare only the other files.
        server: The URL of a running server, whose ids and stopping are compared with the model's. Its key, if it needs
            one, is read from PADWISE_API_KEY.
        served_model: The server's name for the model, where it serves several.
        ignore: Names of rules to skip. "over-length:data/old/*" skips one only in the files that match.
        max_length: The length that you train at. By default the model's context, or sentence-transformers' limit.
        batch_size: The batch size for which the cost of padding is worked out.
        max_lost: The share of the data's characters that may become UNK or be dropped, before that is an error.
        use_template: Whether a prompt and its answer become a chat, if the model has a template. Otherwise they are
            joined as plain text.
        progress: Show a progress bar on standard error.
        cluster: A `Cluster`, to scan files on Ray.
    """
    ignore = known_rules(ignore)
    if batch_size < 1 or (max_length is not None and max_length < 1):
        raise PadwiseError("The batch size and the maximum length must be at least 1.")
    if not 0 <= max_lost <= 1:
        raise PadwiseError(f"max_lost is a share from 0 to 1, such as 0.01 for 1%, not {max_lost}.")
    require_among(options, CheckOptions)
    reading, images = ReadOptions.of(options), ImageOpener.of(options)
    rows, source = (None, None) if data is None else open_data(data, reading)
    if cluster and rows and not source:
        raise DataError("A cluster reads files, and these rows are in memory. Save them where it can read them.")
    token_files = open_token_files(source.files, reading.data_format) if source else []
    rows = None if token_files else rows
    if run and not weights:
        raise PadwiseError("--run needs the weights, and --no-weights leaves them out. Give one of the two.")
    if run:
        require_torch()

    checkpoint, original = read_with_original(model, against, base, select(options, ModelOptions))
    checkpoint = _with_or_without_weights(checkpoint, run, weights)
    if original:
        original = _with_or_without_weights(original, run, weights)
        if offers_weights(checkpoint) and offers_weights(original):
            checkpoint, original = with_any_weights(checkpoint), with_any_weights(original)
    if served_model is not None and server is None:
        raise PadwiseError("The served model's name is for a server. Give its URL with --server (server= in Python).")
    client = None if server is None else connect(server, checkpoint.name, served_model)
    spec = build_spec(checkpoint)
    first_rows = list(islice(rows or (), _FIRST_ROWS if run or original or client else 0))
    records = [row.record for row in first_rows if not isinstance(row.record, RecordError)]
    records = [each for each in records if not has_images(each)]  # Stopping, losses and servers are tried on text.
    scan: Scan | str = NO_DATA
    audit = BatchAudit()
    corpus: Corpus | str = NO_DATA
    if (rows is not None or token_files) and checkpoint.backend is None:
        is_explained = checkpoint.tokenizer is None and (checkpoint.tokenizer_files.paths or checkpoint.base_problem)
        if not is_explained:  # by any finding
            checkpoint.require_backend()
        scan = corpus = checkpoint.backend_problem
    elif token_files:
        scan = NO_ROWS_OF_DATA
        corpus = scan_token_files(checkpoint, spec, token_files, cluster, progress=progress)
    elif rows is not None:
        encoder = RecordEncoder(
            checkpoint, spec, allow_control=options.get("allow_control"), use_template=use_template, images=images
        )
        limit = max_length or usual_length(checkpoint) or spec.context_length
        scanner = Scanner(encoder, limit)
        auditing = AuditingScanner(scanner, Reference(checkpoint, spec), ignore, max_length, FileIgnores.of(ignore))
        if cluster and source:
            shards = _absorbed(cluster.map(lambda: auditing, source, _SHARD), audit)
        else:
            shards = _absorbed(map(auditing, shards_by_file(chain(first_rows, rows), _SHARD)), audit)
        scan = Scan(_with_progress(shards) if progress else shards, batch_size, limit, ignore)
    release = Release(checkpoint, original, samples_with(records)) if original else None
    try:
        measured = run_model(checkpoint, spec, records, release) if run else not_run(checkpoint)
    except ModelError:  # A finding on the weights names the cause better than their loader does.
        findings, _ = apply_rules(Subject(checkpoint, spec), ignore, [Stage.WEIGHTS])
        if not any(each.severity == "error" and each.rule in _OF_LOADING for each in findings):
            raise
        measured = Run.without("the weights do not load")
    served = compare_server(client, checkpoint, spec, samples_with(records[:_ROWS_FOR_A_SERVER])) if client else None

    subject = Subject(
        checkpoint, spec, max_lost, scan, measured, server=served, compared_with=release, token_files=corpus
    )
    stages = [*MODEL_STAGES, *([Stage.SERVER] if served else []), *([Stage.RELEASE] if release else [])]
    stages = [Stage.TOKEN_FILES if token_files and each is Stage.DATA else each for each in stages]
    summary = None if isinstance(scan, str) else DataSummary.of(scan)
    if source and not isinstance(corpus, str):
        summary = DataSummary.of_corpus(corpus, source.notes, batch_size)
    findings, skipped = without_repeats(apply_rules(subject, ignore, stages), audit.outcome)
    probe = None if isinstance(measured.probe, str) else measured.probe
    is_broken = checkpoint.tokenizer is None and (
        checkpoint.unreadable or checkpoint.tokenizer_files.document(TOKENIZER_CONFIG)
    )
    return Report(
        checkpoint.name,
        spec,
        findings,
        skipped,
        data=summary,
        probe=probe,
        recipe={} if is_broken or checkpoint.base_problem or checkpoint.gguf else safe_recipe(spec, probe),
        against=compare(release, spec, measured.scores) if release else None,
        samples=[] if isinstance(scan, str) else [sample for of_row in scan.samples for sample in of_row],
        compared=audit.compared if audit.compared.rows else None,
        server=served,
        stopping=None if isinstance(measured.stopping, str) else measured.stopping,
        complete=is_complete(subject),
        _known_paths=ModelPaths.of(checkpoint),
    )


def _with_or_without_weights(checkpoint: Checkpoint, run: bool, weights: bool) -> Checkpoint:
    if run and checkpoint.model is None and checkpoint.config is not None:
        return checkpoint.with_weights()
    return checkpoint if weights else checkpoint.without_weights()


def _absorbed(results: Iterable[tuple[ShardScan, BatchAudit]], audit: BatchAudit) -> Iterator[ShardScan]:
    for seen, of_shard in results:
        audit.absorb(of_shard)
        yield seen


def _with_progress(shards: Iterable[ShardScan]) -> Iterator[ShardScan]:
    with tqdm(desc="Scanning", unit=" rows", leave=False, delay=1, disable=None) as bar:
        for seen in shards:
            bar.update(seen.rows)
            yield seen
