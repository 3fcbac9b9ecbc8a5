"""The arguments that several functions take alike: their types, and each group of keywords with its documentation."""

import inspect
import os
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Annotated, Any, Protocol, TypeAlias, TypedDict, TypeVar, cast, get_args


class LoadedModel(Protocol):
    """A transformers model, bare or in a wrapper such as PEFT's. As a protocol, it needs no import of torch."""

    def modules(self) -> Iterator[Any]: ...


class LoadedTokenizer(Protocol):
    """A transformers tokenizer."""

    @property
    def added_tokens_decoder(self) -> Mapping[int, Any]: ...


class LoadedProcessor(Protocol):
    """A transformers processor."""

    @property
    def tokenizer(self) -> LoadedTokenizer: ...


class ArrowRows(Protocol):
    """Rows in a table, such as Arrow's."""

    @property
    def num_rows(self) -> int: ...


Name: TypeAlias = str | os.PathLike[str]  # a path, a URI or a hub id
TokenizerSource: TypeAlias = Name | LoadedTokenizer | LoadedProcessor
DataSource: TypeAlias = Name | Iterable[Any] | ArrowRows  # files, or rows in memory
AllowControl = Collection[str] | str | bool | None


class CheckpointOptions(TypedDict, total=False):
    chat_template: Annotated[
        str | os.PathLike[str] | None, "A Jinja template, as text or as a file's path, in place of the model's own."
    ]
    revision: Annotated[str | None, "The branch, tag or commit of a hub model."]
    trust_remote_code: Annotated[bool, "Run Python code that comes with the model. Without this, none runs."]


class ModelOptions(CheckpointOptions, total=False):
    """How to read a model. Only `add_tokens` takes its tokenizer in another way."""

    tokenizer: Annotated[
        TokenizerSource | None, "A hub id, a path, or a loaded tokenizer or processor, in place of the model's own."
    ]


class TextOptions(ModelOptions, total=False):
    """How to read a model, and what text for it may spell."""

    allow_control: Annotated[
        AllowControl,
        'Control tokens that content may write by spelling them, or "all" for text that is already rendered. '
        "By default such text is encoded as ordinary text.",
    ]


class ColumnOptions(TypedDict, total=False):
    """Which of a row's columns to read."""

    text_field: Annotated[
        str | None,
        "The column that holds the text, where its name is not a usual one. This and the other columns may be a path "
        'into a nested value, such as "instances.0.output".',
    ]
    pair_field: Annotated[str | None, "The column that holds the second text of a pair."]
    prompt_field: Annotated[str | None, "The column that holds the prompt."]
    completion_field: Annotated[str | None, "The column that holds the answer to the prompt."]
    messages_field: Annotated[str | None, "The column that holds a chat."]


class FileOptions(TypedDict, total=False):
    """Which data files to read, and how."""

    encoding: Annotated[str | None, 'The encoding of text files, such as "cp1252". UTF-8 and UTF-16 need none.']
    data_format: Annotated[
        str | None,
        """The files' format, where their names do not give it: "json", "csv", "tsv", "plain-tsv", "parquet", """
        '"arrow", "text" or "tokens". For token files, also the type of an id: "uint8", "uint16", "uint32" or "int64".',
    ]
    split: Annotated[
        str | None, 'The split to read from a folder or a hub data set. By default "train", or the only one.'
    ]
    subset: Annotated[str | None, "The subset to read, for a data set that has several."]
    documents: Annotated[bool, "Read each text file as one row, and not as a row for each line."]


class ImageOptions(TypedDict, total=False):
    """Where a chat's images are."""

    image_folder: Annotated[
        Name | None,
        "Where relative paths of images start. By default in the data file's folder, or else in the working folder.",
    ]
    fetch_images: Annotated[bool, "Download the images that are given by an http or https address."]


class EncodingOptions(ColumnOptions, ImageOptions, TextOptions):
    """What `SafeTokenizer` takes."""


class CheckOptions(ColumnOptions, FileOptions, ImageOptions, TextOptions):
    """What `check` takes."""


_Group = TypeVar("_Group")
_Callable = TypeVar("_Callable", bound=Callable[..., Any])


def with_options(function: _Callable) -> _Callable:
    """Show the group in `**options: Unpack[Group]` by name, in the signature and the docstring that `help()` reads."""
    target = function.__init__ if isinstance(function, type) else function  # type: ignore[misc]
    (group,) = get_args(target.__annotations__["options"])
    described = {name: get_args(hint) for name, hint in group.__annotations__.items()}
    spell_out(target, {name: kind for name, (kind, _) in described.items()})
    lines = (textwrap.fill(f"{name}: {text}", 112, subsequent_indent="    ") for name, (_, text) in described.items())
    function.__doc__ = inspect.cleandoc(function.__doc__ or "") + "\n" + textwrap.indent("\n".join(lines), "    ")
    return function


def spell_out(function: Any, kinds: Mapping[str, Any]) -> None:
    """Put keyword parameters in the place of a function's last, `**options`. A switch is off, and any other is None."""
    signature = inspect.signature(function)
    added = []
    for name, kind in kinds.items():
        default = False if getattr(kind, "__origin__", kind) is bool else None  # `Annotated` keeps its type there
        added.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind))
    function.__signature__ = signature.replace(parameters=[*list(signature.parameters.values())[:-1], *added])
    function.__annotations__ |= kinds


def require_among(options: Mapping[str, Any], group: type) -> None:
    """Raise as Python would for an unknown keyword, which `**options` lets through."""
    for name in sorted(options.keys() - group.__annotations__.keys()):
        raise TypeError(f"got an unexpected keyword argument {name!r}")


def select(options: Mapping[str, Any], group: type[_Group]) -> _Group:
    """Pick the options that belong to one group."""
    return cast(_Group, {name: value for name, value in options.items() if name in group.__annotations__})
