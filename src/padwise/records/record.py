"""What a row of data means, whatever file and column names it came in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_NESTING = 100
IGNORE_INDEX = -100  # the label that the loss leaves out
LOSS_MASKS = ("completion_mask", "assistant_masks")  # TRL's and transformers' columns, with 1 where a token is trained


@dataclass(frozen=True)
class Text:
    """A document, or a pair of texts, perhaps with a class label."""

    text: str
    pair: str | None = None
    label: Any = None


@dataclass(frozen=True)
class Exchange:
    """A prompt and its answer: a chat where the model has a template, and one joined text where it has none."""

    prompt: str
    answer: str | None
    system: str | None = None
    separator: str = ""  # goes between the two when they are joined and no whitespace parts them


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Any] | None = None
    variables: Mapping[str, Any] | None = None  # for the template, such as `enable_thinking`
    trained_from: int = 0  # assistant turns before this message belong to the prompt
    add_generation_prompt: bool = False


@dataclass(frozen=True)
class Tokenized:
    input_ids: list[int]
    labels: list[int] | None = None
    token_type_ids: list[int] | None = None
    label: Any = None


@dataclass(frozen=True)
class Preference:
    chosen: Text | Exchange | Chat
    rejected: Text | Exchange | Chat


@dataclass(frozen=True)
class Packed:
    sequences: tuple[Tokenized, ...]


Single = Text | Exchange | Chat | Tokenized
Record = Single | Preference | Packed


def size_of(record: Record) -> int:
    """About how many characters or ids a record holds."""
    match record:
        case Chat(messages):
            return sum([len(str(message.get("content"))) for message in messages])
        case Text(first, second) | Exchange(first, second):
            return len(first) + len(second or "")
        case Tokenized(ids):
            return len(ids)
    return sum(map(size_of, sequences_of(record)))


def sequences_of(record: Record) -> tuple[Single, ...]:
    """The sequences that a model would see for one row."""
    if isinstance(record, Preference):
        return (record.chosen, record.rejected)
    return record.sequences if isinstance(record, Packed) else (record,)
