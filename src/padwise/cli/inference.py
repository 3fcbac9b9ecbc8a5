"""What `generate`, `score`, `embed` and `classify` do around their work: check the output, run, and sum up."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from typer import Exit

from padwise.cli import options
from padwise.errors import PadwiseError
from padwise.wording import count, share

if TYPE_CHECKING:
    from padwise.checkpoint.checkpoint import Checkpoint
    from padwise.jobs.inference import Work
    from padwise.jobs.kinds import JobKind
    from padwise.jobs.summary import Summary

OPTIONS = (  # that all four commands take
    *("text_field", *options.FILES, "allow_control", *(name for name in options.MODEL if name != "chat_template")),
    *("device", "dtype", "keep", "overwrite", "restart", "ray", "workers"),
)
# The options that change how a run goes, and not what it gives.
_FREE = {"data", "output", "overwrite", "restart", "max_batch_size", "max_batch_tokens", "cache_gb", "ray", "workers"}
# Which columns were settings is compared row by row, so a journal outlasts this switch where it changes nothing.
_FREE |= {"row_settings"}
# A journal of the first release lacks these, which reads as null.
_NULL_UNLESS_GIVEN = ("--documents", "--keep")


def run(
    kind: "JobKind",
    given: Mapping[str, Any],
    start: Callable[["Checkpoint"], "Work"],
    row_settings: tuple[str, ...] = (),
) -> None:
    """Run a command, whose arguments are `given` by name. A column may set any of `row_settings` for its row."""
    from padwise.checkpoint.reading import read_checkpoint, reader_of
    from padwise.jobs.inference import run_job
    from padwise.jobs.journal import fingerprint
    from padwise.jobs.output import Output
    from padwise.records.source import Source

    output = Output.of(given["output"], kind, given["keep"] or ())
    if given["workers"] and not given["ray"]:
        raise PadwiseError("--workers counts a cluster's workers. Add --ray local, or leave it out.")
    how = replace(options.read_options(given), keeps_empty_rows=True, kept=tuple(output.kept.values()))
    source = Source.of(given["data"], replace(how, fields=replace(how.fields, extras=row_settings)))
    options.check_output(output.name, given["overwrite"], source.files, options.model_parts(given["model"], given))
    checkpoint = read_checkpoint(given["model"], **options.keywords(given, *options.MODEL))

    header = None
    if contents := fingerprint(source.files):
        versions = [files.version for files in checkpoint.all_files]
        free = _FREE | ({"device"} if given["dtype"] else set())  # the device chooses the precision
        settings = {f"--{key.replace('_', '-')}": value for key, value in given.items() if key not in free}
        settings |= {flag: settings[flag] or None for flag in _NULL_UNLESS_GIVEN}
        header = {
            "command": kind.command,
            "input": contents,
            "model": [versions, checkpoint.given_template],
            **settings,
        }
    read = reader_of(checkpoint) if given["ray"] else lambda: checkpoint
    with options.cluster(given["ray"], given["workers"]) as cluster:
        summary = run_job(
            lambda: start(read()),
            source,
            output,
            header,
            restart=given["restart"],
            overwrite=given["overwrite"],
            cluster=cluster,
        )

    options.print_summary(output.name, _lines(summary, kind))
    raise Exit(1 if summary.failed else 0)


def _lines(summary: "Summary", kind: "JobKind") -> Iterator[tuple[str, str]]:
    from padwise.jobs.summary import STATIC_BATCH, at_indexes

    is_generating, taken = kind.writes_tokens, "scored" if kind.scores_tokens else "in"

    def in_and_out(counts: list[int]) -> str:
        return f"{counts[0]:,} in, {counts[1]:,} out" if is_generating else f"{counts[0]:,} {taken}"

    resumed = f", of which {summary.resumed:,} from an earlier run" if summary.resumed else ""
    yield "rows", f"{summary.rows:,}{resumed}"
    yield from summary.log.lines
    yield "tokens", in_and_out(summary.tokens)
    yield from summary.totals
    rate = summary.new_tokens[is_generating] / max(summary.seconds, 1e-9)
    yield "speed", f"{rate:,.0f} tokens a second {'out' if is_generating else taken}, over {summary.seconds:,.1f} s"
    yield "UNK", in_and_out(summary.unk_tokens)
    if not kind.scores_tokens:
        pads = summary.static_slots - sum(summary.tokens)
        cost = f"{count(pads, 'pad')}, {share(pads, summary.static_slots)} of their slots"
        yield "padding", f"static batches of {STATIC_BATCH} would have had {cost}"
    if summary.cut:
        cause = "ran to the limit without stopping" if is_generating else "passed the maximum length"
        yield "cut", f"{count(summary.cut, 'row')} {cause}, {at_indexes(summary.first_cut, summary.cut)}"
    if summary.failed:
        yield "failed", f"{count(summary.failed, 'row')}. The first: {summary.first_error}"
