"""The command line: flags in, one library call, output."""

import os
import sys
import traceback
import warnings
from collections.abc import Iterable
from typing import Annotated

import typer

from padwise.cli.commands.check import check
from padwise.cli.commands.dry_run import dry_run
from padwise.cli.commands.edit import add_tokens, fix
from padwise.cli.commands.generate import generate
from padwise.cli.commands.pack import pack
from padwise.cli.commands.pooling import classify, embed
from padwise.cli.commands.rules import rules
from padwise.cli.commands.serve import serve
from padwise.cli.commands.show import show
from padwise.cli.commands.train_tokenizer import train_tokenizer
from padwise.errors import PadwiseError
from padwise.version import __version__
from padwise.wording import printable

_WORDS_THAT_NEED_TORCH = {"--run", "--ray", "--verify", "--trust-remote-code", "generate", "embed", "classify", "serve"}

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (check, dry_run, show, fix, add_tokens, train_tokenizer, pack, generate, embed, classify, serve, rules):
    app.command(no_args_is_help=command is not rules)(command)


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


def needs_torch(arguments: Iterable[str]) -> bool:
    return any(word.partition("=")[0] in _WORDS_THAT_NEED_TORCH for word in arguments)


def prepare_libraries(arguments: Iterable[str]) -> None:
    """Make the settings that transformers and the hub's client read when they are imported."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if not needs_torch(arguments):
        # transformers imports torch wherever it is installed, which takes longer than the whole check.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def main() -> None:
    prepare_libraries(sys.argv)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
    try:
        app(prog_name="padwise")
    except PadwiseError as error:
        _say(f"error: {error}")
        sys.exit(2)
    except Exception:  # a bug of ours, and Python's own status of 1 would read as "findings"
        traceback.print_exc()
        sys.exit(2)


def _say(message: str) -> None:
    print(f"padwise: {printable(message)}", file=sys.stderr)
