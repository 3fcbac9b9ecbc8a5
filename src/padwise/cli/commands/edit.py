"""`padwise fix` and `padwise add-tokens`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Exit, Option

import padwise
from padwise.cli import options
from padwise.errors import PadwiseError
from padwise.terminal import print_trimmed
from padwise.wording import listed

if TYPE_CHECKING:
    from padwise.editing.add_tokens import AddedTokens


@options.taking(*options.AUDIT, "overwrite", *options.MODEL)
def fix(
    context: Context,
    model: options.Model,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="The folder to write, or for a GGUF a .gguf file.")
    ] = None,
    diff: Annotated[bool, Option("--diff", help="Show the edits, and write nothing.")] = False,
    unsafe: Annotated[bool, Option("--unsafe", help="Also make fixes that can change ids or logits.")] = False,
    against: Annotated[
        str | None, Option(metavar="BASE", help="Restore what was lost of the model that this was made from.")
    ] = None,
    **shared: Any,
) -> None:
    """Write a repaired copy of a model.

    Edits only the keys concerned, copies every other file, and checks the result. Exits 1 if it still has errors.
    """
    from padwise.editing.text_report import repair_report

    if not output and not diff:
        raise PadwiseError("Name the copy with -o DIR, or see the edits with --diff.")
    repair = options.call(padwise.fix, context)
    print_trimmed(options.console(), list(repair_report(repair, is_written=not diff)))
    raise Exit(0 if repair.report.ok else 1)


@options.taking("overwrite", *options.MODEL)
def add_tokens(
    context: Context,
    model: options.Model,
    output: options.OutputFolder,
    tokens: Annotated[list[str] | None, Argument(metavar="TOKEN...", help="The new special tokens.")] = None,
    role: Annotated[
        list[str] | None,
        Option("--role", metavar="ROLE", help="pad, bos, eos, unk, cls, sep or mask, for each token in order."),
    ] = None,
    like: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Start the input row from this text: one for all, or one each.")
    ] = None,
    reinit: Annotated[
        bool, Option("--reinit", help="Restart untrained tokens that exist; with no TOKEN, the template's.")
    ] = False,
    verify: Annotated[bool, Option("--verify", help="Load the result, and measure how far predictions moved.")] = False,
    **shared: Any,
) -> None:
    """Add special tokens and their embedding rows.

    New rows start near the mean, so predictions stay as they were. Spare rows are used first, and only the shards with
    embeddings are rewritten.
    """
    added = options.call(padwise.add_tokens, context, tokenizer=shared["tokenizer"], tokens=tokens or [])
    options.print_summary(output, _lines(added, verify))


def _lines(added: "AddedTokens", verify: bool) -> Iterator[tuple[str, str]]:
    yield "tokens", listed((f"{token} ({token_id})" for token, token_id in added.ids.items()), most=20)
    if added.rows:
        yield (
            "rows",
            f"{added.rows:,}, " + ("as before" if added.rows == added.rows_before else f"from {added.rows_before:,}"),
        )
    yield "edited", listed(dict.fromkeys(change.file for change in added.changes), most=12)
    if verify:
        if added.kl_divergence is None:
            yield "verified", "it predicts no tokens, and its hidden states are as before"
        else:
            yield "verified", f"mean KL divergence {added.kl_divergence:.1e}"
    if added.rows:
        yield "to train", f"LoraConfig(..., {added.lora_setting})"
