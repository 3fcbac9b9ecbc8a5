"""What a row of data means, whatever file and column names it came in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from padwise.messages.images import image_parts
from padwise.messages.message import Message, Repair, texts_of

MAX_ROW_CHARACTERS = 16 * 2**20
_SIZE_OF_AN_IMAGE = 2**14  # in characters, about what its placeholders come to
StoredColumns = dict[str, list[int]]  # a tokenized row as its file has it, pads and all


class Cell(str):
    """A value from a CSV or TSV file, where a list can only be written as text."""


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
    is_rejected: bool = False  # labelled as a bad answer, for KTO


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Any] | None = None
    variables: Mapping[str, Any] | None = None  # for the template, such as `enable_thinking`
    trained_from: int = 0  # assistant turns before this message belong to the prompt
    add_generation_prompt: bool = False
    is_rejected: bool = False
    repairs: frozenset[Repair] = field(default=frozenset(), compare=False)


@dataclass(frozen=True)
class RolloutColumns:
    """The two columns that a recorded rollout was joined from."""

    prompt: str
    response: str
    prompt_width: int  # with its pads


@dataclass(frozen=True)
class Tokenized:
    input_ids: list[int]
    labels: list[int] | None = None
    token_type_ids: list[int] | None = None
    label: Any = None
    stored: StoredColumns | None = field(default=None, compare=False, repr=False)
    rollout: RolloutColumns | None = field(default=None, compare=False, repr=False)  # if a model wrote what is trained


@dataclass(frozen=True)
class Preference:
    chosen: Text | Exchange | Chat
    rejected: Text | Exchange | Chat
    is_also_chat: bool = False  # the chosen side is the row's own chat, which can be trained as any other


@dataclass(frozen=True)
class Group:
    """Several answers to one prompt, as GRPO has them."""

    sequences: tuple[Exchange | Chat, ...]
    has_reference: bool = False  # the first is the row's own answer, which can be trained as any other


@dataclass(frozen=True)
class Packed:
    sequences: tuple[Tokenized, ...]
    stored: StoredColumns | None = field(default=None, compare=False, repr=False)


Single = Text | Exchange | Chat | Tokenized
Record = Single | Preference | Group | Packed


def as_chat(exchange: Exchange) -> Chat:
    turns = (("system", exchange.system), ("user", exchange.prompt), ("assistant", exchange.answer))
    messages = [{"role": role, "content": text} for role, text in turns if text is not None]
    return Chat(messages, add_generation_prompt=exchange.answer is None, is_rejected=exchange.is_rejected)


def size_of(record: Record) -> int:
    """Estimate how many characters or ids a record holds."""
    match record:
        case Chat(messages):
            return sum(map(_size_of_message, messages))
        case Text(first, second) | Exchange(first, second):
            return len(first) + len(second or "")
        case Tokenized(ids):
            return len(ids)
    return sum(map(size_of, sequences_of(record)))


def _size_of_message(message: Message) -> int:
    if len(message) == 2 and type(content := message.get("content")) is str:
        return len(content)
    return sum(map(len, texts_of(message))) + _SIZE_OF_AN_IMAGE * len(image_parts([message]))


def sequences_of(record: Record) -> tuple[Single, ...]:
    """Return the sequences that a model would see for one row."""
    if isinstance(record, Preference):
        return (record.chosen, record.rejected)
    return record.sequences if isinstance(record, Group | Packed) else (record,)


def has_images(record: Record) -> bool:
    return any(isinstance(each, Chat) and image_parts(each.messages) for each in sequences_of(record))


def without_other_answers(record: Record) -> Record:
    """Return a row's own answer, if it has one beside rejected or sampled ones."""
    has_own = (
        record.has_reference if isinstance(record, Group) else isinstance(record, Preference) and record.is_also_chat
    )
    return sequences_of(record)[0] if has_own else record


def named_sequences(record: Record) -> list[tuple[str, Single]]:
    """List a row's sequences, each with the words that tell it from the others."""
    if isinstance(record, Group | Packed):
        noun = "answer" if isinstance(record, Group) else "sequence"
        return [(f"{noun} {number}", each) for number, each in enumerate(record.sequences, 1)]
    if isinstance(record, Preference):
        return [("chosen", record.chosen), ("rejected", record.rejected)]
    return [("rejected" if getattr(record, "is_rejected", False) else "", record)]


def is_text_pair(given: Any) -> bool:
    return isinstance(given, list | tuple) and len(given) == 2 and all(isinstance(each, str) for each in given)
