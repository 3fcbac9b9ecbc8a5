"""`padwise train-tokenizer`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

import padwise
from padwise.cli import options
from padwise.errors import PadwiseError
from padwise.wording import count, listed, share

if TYPE_CHECKING:
    from padwise.editing.tokenizer_training.train import TrainedTokenizer


@options.taking("overwrite", "text_field", *options.FILES)
def train_tokenizer(
    context: Context,
    data: options.Data,
    output: options.OutputFolder,
    algorithm: Annotated[
        str, Option(metavar="NAME", help="bpe (on bytes; the default), wordpiece, unigram or sentencepiece.")
    ] = "bpe",
    preset: Annotated[
        str, Option(metavar="NAME", help="bert, roberta, gpt2, t5, llama or chatml (the default).")
    ] = "chatml",
    vocab_size: Annotated[int, Option(min=1, metavar="N", help="All tokens, the special ones too.")] = 32000,
    special_token: Annotated[list[str] | None, Option(metavar="TOKEN", help="One more. Repeatable.")] = None,
    reserve: Annotated[int, Option(min=0, metavar="N", help="Add N special tokens for later use.")] = 0,
    token_id: Annotated[
        list[str] | None, Option(metavar="NAME=ID", help="Give a role, such as pad, or a token this id. Repeatable.")
    ] = None,
    byte_fallback: Annotated[
        bool | None, Option(help="Encode unknown characters as bytes (the default), or as UNK.")
    ] = None,
    character_coverage: Annotated[
        float | None, Option(metavar="SHARE", help="The share of text whose characters get a token; 0.9995.")
    ] = None,
    lowercase: Annotated[bool, Option("--lowercase", help="Make an uncased WordPiece tokenizer.")] = False,
    **shared: Any,
) -> None:
    """Train a tokenizer with its special tokens in place.

    The preset gives the roles, their ids, the frame and any chat template. Some rows are held out, to report what the
    tokenizer loses and how well it compresses.
    """
    special = {"special_tokens": special_token or (), "token_ids": _parse_ids(token_id or [])}
    trained = options.call(padwise.train_tokenizer, context, **special, progress=True)
    options.print_summary(output, [*trained.read, *_lines(trained)])


def _parse_ids(pairs: list[str]) -> dict[str, int]:
    ids: dict[str, int] = {}
    for pair in pairs:
        name, _, number = pair.rpartition("=")
        if not name or not number.isdecimal():
            raise PadwiseError(f"--token-id {pair}: write a name and a whole number, such as pad=3.")
        if ids.setdefault(name, int(number)) != int(number):
            raise PadwiseError(f"{name} is given the ids {ids[name]} and {number}. Give it one.")
    return ids


def _lines(trained: "TrainedTokenizer") -> Iterator[tuple[str, str]]:
    ids = trained.special_tokens
    yield "trained", f"{count(trained.vocab_size, 'token')}, on {count(trained.rows, 'row')}"
    yield from ((role, f"{token} ({ids[token]})") for role, token in trained.roles.items())
    if others := [f"{token} ({ids[token]})" for token in ids if token not in trained.roles.values()]:
        yield "also special", listed(others, most=6)
    if trained.stop_ids:
        yield "stop ids", listed(trained.stop_ids)
    if (held := trained.held_out) is None:
        yield "held out", "no rows: the corpus has too few"
        return
    yield "held out", f"{count(held.rows, 'row')}, at {held.bytes_per_token:.2f} bytes a token"
    yield "UNK", f"{held.unk_tokens:,} of {count(held.tokens, 'token')}"
    scripts = [f"{each.script} {share(each.lost_chars, each.chars)}" for each in held.lost_by_script]
    lost = f"{held.lost_chars:,} of {count(held.chars, 'character')}"
    yield "lost", f"{lost}: {listed(scripts, 8)}" if scripts else lost
