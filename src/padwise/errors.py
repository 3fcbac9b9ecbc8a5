"""The errors that a user can cause. Each message gives the cause, the place and the remedy."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module

from padwise.wording import printable_lines

# torch has a class only for its CUDA allocator. The CPU's, cuBLAS, cuDNN and MPS raise a plain RuntimeError.
_NO_MEMORY = re.compile(r"out of memory|not enough memory|can(no|')t allocate memory|ALLOC_FAILED|bad_alloc", re.I)


class PadwiseError(ValueError):
    """padwise cannot do what was asked."""

    def __str__(self) -> str:
        """Make the message printable, since it quotes users' texts and a traceback shows it on a terminal."""
        return printable_lines(super().__str__())


class ModelError(PadwiseError):
    """A model or tokenizer cannot be found or read."""


class DataError(PadwiseError):
    """A data file cannot be found or read."""


class RecordError(PadwiseError):
    """One row cannot be read or encoded. Other rows may be fine."""


class ImageError(RecordError):
    """One of a row's images is missing, or cannot be read or taken."""


class PlaceholderError(ImageError):
    """A row's images do not match its placeholders."""


class TemplateError(RecordError):
    """A chat template cannot render a chat, or its assistant turns cannot be found."""


class DroppedReplyError(TemplateError):
    """A chat template leaves out one of the assistant's messages."""


class TemplateTimeoutError(TemplateError):
    """A chat template ran past its time limit."""


class BatchError(PadwiseError):
    """`CheckCallback` found a fault in a training batch."""


class PadwiseWarning(UserWarning):
    """padwise did what was asked, and the result may not be what was meant."""


def first_line(error: BaseException) -> str:
    """Shorten another library's error, so that one of ours can quote it."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(". ") if lines else type(error).__name__


def raise_if_out_of_memory(error: BaseException) -> None:
    """Raise the lack of memory that caused this error, if one did.

    A self-test calls this before it draws a conclusion, since a lack of memory says nothing about the model.
    """
    is_from_torch = isinstance(error, RuntimeError) and (
        type(error).__name__ == "OutOfMemoryError" or _NO_MEMORY.search(str(error))
    )
    if is_from_torch or isinstance(error, MemoryError):
        raise error from None
    if error.__cause__ is not None:
        raise_if_out_of_memory(error.__cause__)


@contextmanager
def suppress_unless_out_of_memory() -> Iterator[None]:
    """Suppress whatever a trial of a model raises, except a lack of memory."""
    try:
        yield
    except Exception as error:
        raise_if_out_of_memory(error)


def require_one_of(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise PadwiseError(f"{name} is {' or '.join(map(repr, choices))}, not {value!r}.")


def missing_extra(extra: str, needed_for: str) -> PadwiseError:
    return PadwiseError(f'{needed_for} needs the {extra} extra. In padwise\'s folder, run: pip install ".[{extra}]"')


def require_torch() -> None:
    try:
        import_module("torch")
    except ImportError as error:
        raise missing_extra("torch", "Running the model") from error


def require_list(given: object, noun: str) -> None:
    """Refuse a single text or row, whose characters or keys would otherwise be taken for the inputs."""
    if isinstance(given, str | Mapping):
        raise PadwiseError(f"{noun}s is a list. Put a single {noun} in one: [{noun}].")
