"""`Conventions`: how a model takes positions and labels, as far as one source of that knows."""

from dataclasses import asdict, dataclass

from padwise.errors import PadwiseError


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """How a model takes positions and labels. Declare them for a model that is not a transformers class.

    padwise measures them on a loaded transformers model, and otherwise reads them from the source of the model's class.
    A value that you give overrules both, and None leaves it to them.

    Attributes:
        takes_positions: The model has a `position_ids` argument.
        has_absolute_positions: It adds an embedding for each position, as GPT-2 does. RoPE and ALiBi are relative.
        position_offset: The position of a sequence's first token: 0, or 2 in RoBERTa.
        counts_columns: Given no `position_ids`, it takes each token's column for its position, pads included. By
            default that is so if its positions are absolute.
        shifts_labels: Its loss holds each output against the next label, as in transformers. False if the labels are
            shifted before they reach the model, as in nanoGPT.
    """

    takes_positions: bool | None = None
    has_absolute_positions: bool | None = None
    position_offset: int | None = None
    counts_columns: bool | None = None
    shifts_labels: bool | None = None

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            is_offset = name == "position_offset"
            if value is not None and not (type(value) is int and value >= 0 if is_offset else type(value) is bool):
                wanted = "a whole number from 0" if is_offset else "True or False"
                raise PadwiseError(f"Conventions' {name} is {wanted}, not {value!r}.")


def first_known(*sources: Conventions) -> Conventions:
    """Return each value from the first source that knows it."""
    known = {name: value for each in reversed(sources) for name, value in asdict(each).items() if value is not None}
    return Conventions(**known)
