"""The errors that a user can cause. Each message gives the cause, the place and the remedy."""


class PadwiseError(ValueError):
    """padwise cannot do what was asked."""


class ModelError(PadwiseError):
    """A model or tokenizer cannot be found or read."""


class DataError(PadwiseError):
    """A data file cannot be found or read."""


class RecordError(PadwiseError):
    """One row cannot be read or encoded. Other rows may be fine."""


class TemplateError(RecordError):
    """A chat template cannot render a chat, or its assistant turns cannot be found."""


class TemplateTimeoutError(TemplateError):
    """A chat template ran past its time limit."""


class BatchError(PadwiseError):
    """`CheckCallback` found a fault in a training batch."""


class PadwiseWarning(UserWarning):
    """padwise did what was asked, and the result may not be what was meant."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(". ") if lines else type(error).__name__


def require_one_of(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise PadwiseError(f"{name} is {' or '.join(map(repr, choices))}, not {value!r}.")


def missing_extra(extra: str, needed_for: str) -> PadwiseError:
    return PadwiseError(f'{needed_for} needs the {extra} extra. In padwise\'s folder, run: pip install ".[{extra}]"')
