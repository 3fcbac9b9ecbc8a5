"""`padwise pack`."""

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from padwise.cli import options
from padwise.encoding.annotated_text import GARBLES_CALLS
from padwise.errors import PadwiseWarning
from padwise.wording import count, share

if TYPE_CHECKING:
    from padwise.checkpoint.spec import TokenSpec
    from padwise.jobs.pack import PackSummary


Overflow = Literal["error", "truncate", "split", "drop"]


@options.taking("ray", *options.COLUMNS, *options.FILES, *options.ENCODER, *options.MODEL)
def pack(
    model: options.Model,
    data: options.Data,
    max_length: Annotated[int, Option(min=1, metavar="N", help="The most tokens in a row.")],
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help="The Parquet file to write.")],
    overflow: Annotated[Overflow, Option(help="What to do with a sequence that is too long.")] = "error",
    seed: Annotated[int, Option(min=0, metavar="N", help="Shuffles the rows.")] = 0,
    workers: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Processes that encode; by default one a core, and without --ray up to 8."),
    ] = None,
    overwrite: options.Overwrite = False,
    allow_dropped: Annotated[
        bool, Option("--allow-dropped", help="Pack a chat even if its template drops part of it, or garbles a call.")
    ] = False,
    **shared: Any,
) -> None:
    """Tokenize, label and pack training data into Parquet.

    Chats train on assistant turns, prompts with answers on the answer, and documents on all their text and one EOS.
    A chat is split where its template would drop the reasoning of earlier turns. No rejected answer is trained.
    Train on the file only after padwise.unpad(model). Without it, the sequences of a row see each other.
    """
    from padwise.checkpoint.reading import read_checkpoint
    from padwise.checkpoint.spec import build_spec
    from padwise.encoding.record_encoder import RecordEncoder
    from padwise.jobs.pack import pack as pack_rows
    from padwise.jobs.workers import Processes
    from padwise.records.source import Source

    source = Source.of(data, options.read_options(shared))
    options.check_output(output, overwrite, source.files, options.model_parts(model, shared))
    checkpoint = read_checkpoint(model, **options.keywords(shared, *options.MODEL))
    spec = build_spec(checkpoint)
    encoder = RecordEncoder(checkpoint, spec, **options.keywords(shared, "use_template", "allow_control"))
    with options.cluster(shared["ray"], workers) as cluster:
        summary = pack_rows(
            encoder,
            source,
            output,
            max_length,
            overflow=overflow,
            seed=seed,
            site=cluster or Processes(workers),
            overwrite=overwrite,
            allow_dropped=allow_dropped,
        )
    if spec.context_length and summary.longest > spec.context_length:
        message = (
            f"The longest sequence has {summary.longest:,} tokens, and the model's context is {spec.context_length:,}."
        )
        warnings.warn(f"{message} Pack with --max-length {spec.context_length}.", PadwiseWarning, stacklevel=1)
    for fault, rows in summary.tally.faults.items():
        rule = "tool-call-garbled" if fault == GARBLES_CALLS else "text-dropped"
        warnings.warn(f"The chat template {fault} in {count(rows, 'row')} ({rule}).", PadwiseWarning, stacklevel=1)
    options.print_summary(output, [*_lines(summary, max_length, overflow), *_recipes(spec)])


def _recipes(spec: "TokenSpec") -> Iterator[tuple[str, str]]:
    """Say how the file can be trained on. No layout of it keeps a trainer from joining a row's sequences."""
    yield "train after", "padwise.unpad(model); without it, the sequences of a row see each other"
    if spec.architecture.kind == "decoder":
        yield "train with", "Trainer(model, data_collator=padwise.Collator(model))"
        yield "or with", "SFTTrainer(model, SFTConfig(packing=False, max_length=None, padding_free=True))"
    else:
        yield "train with", 'Trainer(model, data_collator=padwise.Collator(model, task="mlm"))'


def _lines(summary: "PackSummary", max_length: int, overflow: Overflow) -> Iterator[tuple[str, str]]:
    tally, plan = summary.tally, summary.plan
    trained = f", {share(tally.trained_tokens, summary.tokens)} of them trained" if tally.trained_tokens else ""
    yield "read", count(tally.rows, "row")
    yield from summary.log.lines
    if tally.split_chats:
        split = f"{count(tally.split_chats, 'chat')} into {tally.split_examples:,} examples"
        yield "split", f"{split}, so that each turn is trained with its reasoning and its ending"
    yield "packed", f"{count(len(plan.row_of), 'sequence')} with {count(summary.tokens, 'token')}{trained}"
    yield "written", f"{count(plan.num_rows, 'row')} of up to {max_length:,} tokens, {plan.fill:.2%} full"
    spare = plan.num_rows - plan.lower_bound
    yield "lower bound", f"{count(plan.lower_bound, 'row')}: " + (f"at most {spare:,} to spare" if spare else "optimal")
    if tally.over_length:
        fate = {"truncate": "truncated", "split": "split", "drop": "dropped"}[overflow]
        lost = f", losing {count(tally.lost_tokens, 'token')}" if tally.lost_tokens else ""
        answers = f"; {count(n, 'piece')} with nothing to learn left out" if (n := tally.untrained_pieces) else ""
        yield "too long", f"{count(tally.over_length, 'row')} {fate}{lost}{answers}"
    if tally.skipped_turns:
        yield "too long", f"{count(tally.skipped_turns, 'more turn')} left out, each starting past the limit"
    if tally.unk_tokens:
        yield "unknown", f"{count(tally.unk_tokens, 'UNK token')}; `padwise check` says which text they hide"
    if tally.control_text:
        yield "control text", f"kept as text in {count(tally.control_text, 'row')}"
    if tally.labelled_bad:
        yield "left out", f"{count(tally.labelled_bad, 'row')} whose label marks the answer as bad"
    if tally.other_answers:
        yield "left out", f"{count(tally.other_answers, 'rejected or sampled answer')} beside a row's own"
    if tally.too_short:
        yield "left out", f"{count(tally.too_short, 'row')} of one token or no text, with nothing to learn"
    for fault, rows in tally.faults.items():
        yield "template", f"{fault} in {count(rows, 'row')}"
