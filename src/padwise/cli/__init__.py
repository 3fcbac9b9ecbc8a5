"""The command line: flags in, one library call, output."""

import sys
import traceback
import warnings
from typing import Annotated

import typer

from padwise.cli.commands.check import check
from padwise.cli.commands.dry_run import dry_run
from padwise.cli.commands.edit import add_tokens, fix
from padwise.cli.commands.generate import generate
from padwise.cli.commands.pack import pack
from padwise.cli.commands.pooling import classify, embed
from padwise.cli.commands.pre_commit import pre_commit
from padwise.cli.commands.rules import rules
from padwise.cli.commands.score import score
from padwise.cli.commands.serve import serve
from padwise.cli.commands.show import show
from padwise.cli.commands.train_tokenizer import train_tokenizer
from padwise.cli.commands.unpad import unpad
from padwise.cli.configured import ConfiguredCommand
from padwise.cli.libraries import prepare_libraries
from padwise.cli.options import say
from padwise.errors import PadwiseError
from padwise.version import __version__
from padwise.wording import printable_lines

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (check, dry_run, show, fix, add_tokens, train_tokenizer, pack, generate, score, embed, classify, serve):
    app.command(cls=ConfiguredCommand, no_args_is_help=True)(command)
app.command(context_settings={"ignore_unknown_options": True})(pre_commit)
app.command(no_args_is_help=True)(unpad)
app.command()(rules)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"padwise {__version__}")
        raise typer.Exit


@app.callback()
def _padwise(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Get a language model's special tokens and padding right.

    Exit status: 0 fine, 1 findings of severity error or rows that failed, 2 could not do the job.
    """


def main() -> None:
    prepare_libraries(sys.argv)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    try:
        app(prog_name="padwise")
    except PadwiseError as error:
        say(f"error: {error}")
        sys.exit(2)
    except Exception:  # a bug of ours, and Python's own status of 1 would read as "findings"
        print(printable_lines(traceback.format_exc()), end="", file=sys.stderr)
        sys.exit(2)
