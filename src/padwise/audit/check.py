"""`check`: read a model, scan its data, run it, and apply every rule."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from tqdm.auto import tqdm

from padwise.audit.batch_audit import BatchAudit
from padwise.audit.file_ignores import FileIgnores
from padwise.audit.model_paths import ModelPaths
from padwise.audit.probe import LayoutResult, require_torch, run_probe
from padwise.audit.recipe import safe_recipe
from padwise.audit.reference.reference import Reference
from padwise.audit.release.comparison import compare
from padwise.audit.release.samples import BUILT_IN
from padwise.audit.report.report import Report
from padwise.audit.report.results import DataSummary
from padwise.audit.rules.model.files import is_complete
from padwise.audit.rules.registry import MODEL_STAGES, apply_rules, joined, require_known
from padwise.audit.rules.rule import Stage
from padwise.audit.rules.subject import NO_DATA, NOT_RUN, Subject
from padwise.audit.scan.scan import Scan, ShardScan
from padwise.audit.scan.scanner import Scanner
from padwise.audit.serving.client import connect
from padwise.audit.serving.comparison import compare_server
from padwise.audit.tokenized_rows import AuditingScanner
from padwise.checkpoint.checkpoint import NO_BASE, Checkpoint
from padwise.checkpoint.damage import damaged_model_weights
from padwise.checkpoint.files import CONFIG, TOKENIZER_CONFIG
from padwise.checkpoint.reading import ModelSource, read_available, read_checkpoint
from padwise.checkpoint.spec import TokenSpec, build_spec
from padwise.encoding.control import AllowControl
from padwise.encoding.record_encoder import RecordEncoder
from padwise.errors import DataError, PadwiseError
from padwise.records.columns import Fields
from padwise.records.options import ReadOptions
from padwise.records.source import ShardMapper, open_data, shards_by_file
from padwise.sources import DataSource, TokenizerSource

_SHARD = 2**20  # characters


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
    allow_control: AllowControl = None,
    use_template: bool = True,
    text_field: str | None = None,
    pair_field: str | None = None,
    prompt_field: str | None = None,
    completion_field: str | None = None,
    messages_field: str | None = None,
    encoding: str | None = None,
    data_format: str | None = None,
    split: str | None = None,
    subset: str | None = None,
    documents: bool = False,
    tokenizer: TokenizerSource | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: bool = False,
    cluster: ShardMapper | None = None,
) -> Report:
    """Audit a model's special tokens, the data as it will see it and, with `run`, its behaviour under padding.

    >>> [finding.rule for finding in check("openai-community/gpt2").findings]
    ['missing-pad']

    Faults come back as findings. This raises `PadwiseError` only where it cannot do the job.

    Args:
        model: A hub id, a folder, an adapter, a GGUF or tokenizer file, or a loaded transformers model or tokenizer.
        data: A file, a folder, a glob, a URI or the id of a hub data set; a list of those; or rows in memory, such as
            a list of dicts, a `datasets.Dataset`, an Arrow table or a DataFrame.
        run: Load the weights, and compare each way of padding with running alone. Needs torch.
        against: A base model. The report then lists what changed from it.
        server: The URL of a running server, whose ids and stopping are compared with the model's. Its key, if it needs
            one, is read from PADWISE_API_KEY.
        served_model: The server's name for the model, where it serves several.
        base: An adapter's base, in place of the one that it names.
        weights: Whether to read the weights. Turn it off where they are not whole, as in a checkout without Git LFS.
        ignore: Names of rules to skip. "over-length:data/old/*" skips one only in the files that match.
        max_length: The length that you train at. By default the model's context.
        batch_size: The batch size for which the cost of padding is worked out.
        max_lost: The share of the data's characters that may become UNK or be dropped, before that is an error.
        allow_control: Control tokens that content may write by spelling them, or "all" for text that is already
            rendered. By default such text is encoded as ordinary text.
        use_template: Whether a prompt and its answer become a chat, if the model has a template. Otherwise they are
            joined as plain text.
        text_field: The column that holds the text, where its name is not a usual one. This and the other columns may be
            a path into a nested value, such as "instances.0.output".
        pair_field: The column that holds the second text of a pair.
        prompt_field: The column that holds the prompt.
        completion_field: The column that holds the answer to the prompt.
        messages_field: The column that holds a chat.
        encoding: The encoding of text files, such as "cp1252". UTF-8 and UTF-16 need none.
        data_format: The files' format, where their names do not give it: "json", "csv", "tsv", "plain-tsv", "parquet",
            "arrow" or "text".
        split: The split to read from a folder or a hub data set. By default "train", or the only one.
        subset: The subset to read, for a data set that has several.
        documents: Read each text file as one row, and not as a row for each line.
        tokenizer: A hub id, a path or a loaded tokenizer, to use in place of the model's own.
        chat_template: A Jinja template, as text or as a file's path, to use in place of the model's own.
        revision: The branch, tag or commit of a hub model.
        trust_remote_code: Run Python code that comes with the model. Without this, none runs.
        progress: Show a progress bar on standard error.
        cluster: A `Cluster`, to scan files on Ray.
    """
    ignore = [ignore] if isinstance(ignore, str) else ignore
    require_known(ignore)
    if batch_size < 1 or (max_length is not None and max_length < 1):
        raise PadwiseError("The batch size and the maximum length must be at least 1.")
    if not 0 <= max_lost <= 1:
        raise PadwiseError(f"max_lost is a share from 0 to 1, such as 0.01 for 1%, not {max_lost}.")
    fields = Fields(text_field, pair_field, prompt_field, completion_field, messages_field)
    options = ReadOptions(data_format, split, subset, documents, fields, encoding)
    rows, source = (None, None) if data is None else open_data(data, options)
    if cluster and rows and not source:
        raise DataError("A cluster reads files, and these rows are in memory. Save them where it can read them.")
    if run and not weights:
        raise PadwiseError("--run needs the weights, and --no-weights leaves them out. Give one of the two.")
    if run:
        require_torch()

    checkpoint = read_available(
        model,
        tokenizer=tokenizer,
        chat_template=chat_template,
        revision=revision,
        trust_remote_code=trust_remote_code,
        base=base,
    )
    checkpoint = checkpoint if weights else checkpoint.without_weights()
    source_model = None if against is None else read_checkpoint(against, trust_remote_code=trust_remote_code)
    if source_model:
        source_model.require_readable()
    if served_model is not None and server is None:
        raise PadwiseError("The served model's name is for a server. Give its URL with --server (server= in Python).")
    client = None if server is None else connect(server, checkpoint.name, served_model)
    if run and checkpoint.model is None and checkpoint.config is not None:
        checkpoint = checkpoint.with_weights()
    spec = build_spec(checkpoint)
    scan: Scan | str = NO_DATA
    audit = BatchAudit()
    if rows is not None and checkpoint.backend is None:
        is_explained = checkpoint.tokenizer is None and (checkpoint.tokenizer_files.paths or checkpoint.base_problem)
        if not is_explained:  # by any finding
            checkpoint.require_backend()
        scan = checkpoint.backend_problem
    elif rows is not None:
        encoder = RecordEncoder(checkpoint, spec, allow_control=allow_control, use_template=use_template)
        scanner = Scanner(encoder, limit := max_length or spec.context_length, columns_are_named=bool(fields.named))
        auditing = AuditingScanner(scanner, Reference(checkpoint, spec), ignore, max_length, FileIgnores.of(ignore))
        if cluster and source:
            shards = _absorbed(cluster.map(lambda: auditing, source, _SHARD), audit)
        else:
            shards = _absorbed(map(auditing, shards_by_file(rows, _SHARD)), audit)
        scan = Scan(_with_progress(shards) if progress else shards, batch_size, limit, ignore)
    probe = _probe(checkpoint, spec) if run else NOT_RUN
    served = compare_server(client, checkpoint, spec, BUILT_IN) if client else None

    subject = Subject(checkpoint, spec, max_lost, scan, probe, server=served)
    stages = (*MODEL_STAGES, Stage.SERVER) if served else MODEL_STAGES
    findings, skipped = joined(apply_rules(subject, ignore, stages), audit.outcome)
    results = None if isinstance(probe, str) else probe
    summary = None if isinstance(scan, str) else DataSummary.of(scan)
    is_broken = checkpoint.tokenizer is None and (
        checkpoint.unreadable or checkpoint.tokenizer_files.document(TOKENIZER_CONFIG)
    )
    recipe = {} if is_broken or checkpoint.base_problem or checkpoint.gguf else safe_recipe(spec, results)
    comparison = compare(checkpoint, source_model) if source_model else None
    samples = [] if isinstance(scan, str) else [sample for of_row in scan.samples for sample in of_row]
    compared = audit.compared if audit.compared.rows else None
    report = Report(checkpoint.name, spec, findings, skipped, summary, results, recipe, comparison, samples, compared)
    return replace(report, server=served, complete=is_complete(checkpoint), _known_paths=ModelPaths.of(checkpoint))


def _absorbed(results: Iterable[tuple[ShardScan, BatchAudit]], audit: BatchAudit) -> Iterator[ShardScan]:
    for seen, of_shard in results:
        audit.absorb(of_shard)
        yield seen


def _with_progress(shards: Iterable[ShardScan]) -> Iterator[ShardScan]:
    with tqdm(desc="Scanning", unit=" rows", leave=False, delay=1, disable=None) as bar:
        for seen in shards:
            bar.update(seen.rows)
            yield seen


def _probe(checkpoint: Checkpoint, spec: TokenSpec) -> Mapping[str, LayoutResult] | str:
    """The probe's results; or why it cannot run, where a finding explains that."""
    if checkpoint.base_problem:
        return NO_BASE
    for file in (*checkpoint.unreadable.keys() & {CONFIG}, *damaged_model_weights(checkpoint)):
        return f"{file} cannot be read"
    checkpoint.require_runnable()
    return run_probe(checkpoint, spec)
