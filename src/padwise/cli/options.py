"""The arguments and options that several commands share."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from rich.console import Console
from typer import Argument, Context, Option

import padwise
from padwise.errors import PadwiseError
from padwise.locations.choice import FORMATS, TOKEN_FORMATS
from padwise.locations.remote import local_path, remote_stamp
from padwise.locations.reports import is_report
from padwise.options import ColumnOptions, FileOptions, ImageOptions, ModelOptions, spell_out
from padwise.records.options import ReadOptions
from padwise.records.outputs.file import check_target
from padwise.wording import printable, without_commands

if TYPE_CHECKING:
    from padwise.jobs.cluster import Cluster

_IN_A_MODEL = ("*", "[0-9]*_*/*", "additional_chat_templates/*")  # the second are sentence-transformers' modules

Model = Annotated[
    str,
    Argument(
        metavar="MODEL", help="A hub id, a folder, a .gguf file, a tokenizer.json or a SentencePiece .model file."
    ),
]
WholeModel = Annotated[str, Argument(metavar="MODEL", help="A hub id, or the folder of a model or an adapter.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
OutputFolder = Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder to write.")]
TableOutput = Annotated[
    str, Option("--output", "-o", metavar="FILE", help="The .jsonl, .parquet or .csv file to write.")
]
Data = Annotated[
    list[str], Argument(metavar="DATA...", help="Files, folders, globs, URIs, hub data sets, or - for stdin.")
]

MaxBatchSize = Annotated[int, Option(min=1, metavar="N", help="The most sequences that are generated at once.")]
CacheGb = Annotated[float | None, Option(metavar="GB", help="The KV cache's memory; 4 on a CPU by default.")]
MaxBatchTokens = Annotated[
    int | None,
    Option(min=1, metavar="N", help="The most tokens in an encoder's batch; by default 1,024, or 32,768 on a GPU."),
]
Pooling = Annotated[str | None, Option(metavar="cls|mean|last", help="In place of the model's own.")]


# The options that a command takes by naming them in `@taking`, and the groups that it names together.
_SHARED = {
    "text_field": Annotated[str | None, Option(metavar="COLUMN", help="The column of texts.")],
    "pair_field": Annotated[str | None, Option(metavar="COLUMN", help="The column of second texts, for pairs.")],
    "prompt_field": Annotated[str | None, Option(metavar="COLUMN", help="The column of prompts.")],
    "completion_field": Annotated[str | None, Option(metavar="COLUMN", help="The column of answers.")],
    "messages_field": Annotated[str | None, Option(metavar="COLUMN", help="The column of chats.")],
    "encoding": Annotated[str | None, Option(metavar="NAME", help="The data's encoding, if not UTF-8 or UTF-16.")],
    "data_format": Annotated[
        str | None,
        Option(metavar="NAME", help=f"Where a file's name does not give it: {', '.join((*FORMATS, *TOKEN_FORMATS))}."),
    ],
    "split": Annotated[
        str | None, Option(metavar="NAME", help="The split of a folder or hub data set; train by default.")
    ],
    "subset": Annotated[str | None, Option(metavar="NAME", help="The subset, of a data set that has several.")],
    "documents": Annotated[
        bool, Option("--documents", help="Read each text file as one row, and not as a row a line.")
    ],
    "image_folder": Annotated[
        str | None, Option(metavar="DIR", help="Where relative paths of images start; by default beside the data.")
    ],
    "fetch_images": Annotated[bool, Option("--fetch-images", help="Download images that are given by address.")],
    "no_template": Annotated[
        bool, Option("--no-template", help="Join prompts and answers, and make no chats of them.")
    ],
    "allow_control": Annotated[
        list[str] | None, Option(metavar="TOKEN", help="A control token that content may spell, or 'all'. Repeatable.")
    ],
    "base": Annotated[
        str | None, Option(metavar="MODEL", help="An adapter's base, in place of the one that it names.")
    ],
    "no_weights": Annotated[bool, Option("--no-weights", help="Leave the weights out, as in a checkout without LFS.")],
    "revision": Annotated[str | None, Option(metavar="REF", help="A branch, tag or commit of a hub model.")],
    "tokenizer": Annotated[str | None, Option(metavar="MODEL", help="Use this tokenizer in place of the model's.")],
    "chat_template": Annotated[
        str | None, Option(metavar="FILE", help="Use this Jinja template in place of the model's.")
    ],
    "trust_remote_code": Annotated[bool, Option("--trust-remote-code", help="Run code that comes with the model.")],
    "device": Annotated[
        str | None, Option(metavar="NAME", help="Such as cpu or cuda:1; by default CUDA, if there is any.")
    ],
    "dtype": Annotated[
        str | None,
        Option(metavar="NAME", help="float32, bfloat16 or float16; by default float32 on a CPU, else the model's."),
    ],
    "keep": Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Copy this column to the output; NAME=COLUMN renames it. Repeatable."),
    ],
    "restart": Annotated[bool, Option("--restart", help="Discard an unfinished run, and do not resume it.")],
    "ray": Annotated[str | None, Option(metavar="ADDRESS", help="Work on this Ray cluster; local starts one.")],
    "workers": Annotated[int | None, Option(min=1, metavar="N", help="How many workers --ray uses.")],
    "overwrite": Overwrite,
    "ignore": Annotated[
        list[str] | None,
        Option(metavar="RULE", help="Silence a rule, or with RULE:FILES only in those files. Repeatable."),
    ],
}
COLUMNS, FILES = tuple(ColumnOptions.__annotations__), tuple(FileOptions.__annotations__)
MODEL, IMAGES = tuple(ModelOptions.__annotations__), tuple(ImageOptions.__annotations__)
ENCODER = ("no_template", "allow_control")
_NEGATED = {"use_template": "no_template", "weights": "no_weights"}  # each keyword, and the flag that turns it off
AUDIT = ("base", "no_weights", "ignore")
ENGINE = ("device", "dtype", "use_template", "allow_control")  # as the library names them

_Result = TypeVar("_Result")
_Command = TypeVar("_Command", bound=Callable[..., None])


def taking(*names: str) -> Callable[[_Command], _Command]:
    """Give a command these shared options, which reach it in its `**shared`."""

    def add(command: _Command) -> _Command:
        spell_out(command, {name: _SHARED[name] for name in names})
        return command

    return add


def keywords(given: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """Pick the named options that a command was given, as the library takes them. A list that is empty is left out."""
    picked = {name: given[name] for name in names if given.get(name) not in (None, (), [])}
    return picked | {name: not given[flag] for name, flag in _NEGATED.items() if name in names and flag in given}


def call(function: Callable[..., _Result], context: Context, **others: Any) -> _Result:
    """Call a function of the library with each of the command's options that it takes, and with `others`."""
    return function(**keywords(context.params, *inspect.signature(function).parameters) | others)


def read_options(given: Mapping[str, Any]) -> ReadOptions:
    return replace(ReadOptions.of(given), refuses_unread_prompts=True)


def model_parts(model: str, given: Mapping[str, Any]) -> list[str | None]:
    """List the names that may be paths of the model's files."""
    return [model, given["tokenizer"], given.get("chat_template")]


def check_output(output: str, overwrite: bool, files: Sequence[str], model_parts: list[str | None]) -> None:
    """Refuse an output that exists, or that is one of the data's or the model's files."""
    if (target := local_path(output)) is None:
        if output in files:
            raise PadwiseError(f"{output}: is one of the inputs. Write elsewhere.")
        if remote_stamp(output) and not overwrite:
            raise PadwiseError(f"{output}: exists. Pass --overwrite to replace it.")
        return
    named = [Path(name) for name in model_parts if name]
    folders = [path for path in named if path.is_dir()]
    inside = [file for folder in folders for pattern in _IN_A_MODEL for file in folder.glob(pattern)]
    if is_report(target):
        inside = []
    elif not target.exists() and any(folder.resolve() == target.resolve().parent for folder in folders):
        _refuse_a_models_name(target)
    check_target(target, overwrite=overwrite, inputs=[*filter(None, map(local_path, files)), *named, *inside])


def _refuse_a_models_name(target: Path) -> None:
    from padwise.checkpoint.files import is_read_by_loaders

    if is_read_by_loaders(target.name):
        raise PadwiseError(f"{target}: would be read as one of the model's files. Give it another name.")


@contextmanager
def cluster(address: str | None, workers: int | None) -> Iterator["Cluster | None"]:
    """Connect to Ray if there is an address. Ray prints its news on standard output, so that goes to stderr."""
    if address is None:
        yield None
        return
    with redirect_stdout(sys.stderr), padwise.Cluster(address, workers) as connected:
        yield connected


def print_summary(output: str | Path, lines: Iterable[tuple[str, str]]) -> None:
    """Print a job's summary. It goes to standard error if the output is itself a stream."""
    from padwise.terminal import cell, grid, print_trimmed

    is_stream = Path(output).is_char_device() or Path(output).is_fifo()
    table = grid([(cell(name, "bold"), text) for name, text in lines])
    print_trimmed(Console(stderr=True, highlight=False) if is_stream else console(), [cell(output, "bold"), table])


def say(message: str) -> None:
    print(f"padwise: {without_commands(printable(message))}", file=sys.stderr)


def console(*, stderr: bool = False) -> Console:
    """Make a console that is as wide as the terminal, or of one fixed width in a pipe."""
    stream = sys.stderr if stderr else sys.stdout
    return Console(stderr=stderr, width=None if stream.isatty() else 110, highlight=False)
