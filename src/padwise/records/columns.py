"""Recognise a row's shape from its column names."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, product
from typing import Any, Literal

from padwise.errors import PadwiseError, RecordError
from padwise.messages.values import plain_name
from padwise.options import ColumnOptions, select

ShapeName = Literal["rollout", "tokenized", "preference", "group", "chat", "exchange", "text"]

_CHATS = ("messages", "conversations", "conversation")
_EXCHANGES = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
)
_OTHER_ANSWERS = ("answer", "output", "target", "reply", "solution")  # beside a prompt that has no usual one
_OTHER_EXCHANGES = (("query", "response"), ("input", "output"), ("problem", "solution"))  # where nothing else fits
PROMPTS = ("prompt", "question", "instruction", "query", "problem", *_CHATS, "input")
_GROUPS = ("completions", "responses", "solutions", "generations")
_PREFERENCES = (
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
    *product(("messages", "response"), ("rejected_response", "rejected_messages")),
)
_ROLLOUTS = (("prompt_ids", "completion_ids"), ("prompt_ids", "response_ids"))
_BATCHED_ROLLOUT = ("prompts", "responses")  # in verl's batches, whose pads only their attention mask shows
# Each is 1 where the model wrote the token. TRL's `completion_mask` is 0 on pads, and its other two are 1 there.
VERLS_MASKS = ("response_mask", "response_loss_mask", "loss_mask")
SAMPLED_MASKS = ("completion_mask", "tool_mask", "env_mask", *VERLS_MASKS)
SAMPLED_LOGPROBS = ("logprobs", "sampling_per_token_logps", "response_logprobs", "rollout_log_probs")
_PAIRS = (
    ("text", "text_pair"),
    ("text", "pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("query", "document"),
    ("query", "passage"),
    ("question", "sentence"),
)
_TEXTS = ("text", "sentence")
_FLAGS = "--text-field (and --pair-field), --prompt-field and --completion-field, or --messages-field"


@dataclass(frozen=True)
class Fields:
    """The columns that the user named. A dotted name such as `answers.0.text` reaches into a nested value."""

    text: str | None = None
    pair: str | None = None
    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None
    extras: tuple[str, ...] = field(default=(), compare=False)  # columns to pass on beside the record

    @staticmethod
    def of(options: Mapping[str, Any]) -> "Fields":
        """Take the columns from a caller's keywords, such as `text_field`."""
        return Fields(**{name.removesuffix("_field"): options[name] for name in select(options, ColumnOptions)})

    @property
    def named(self) -> list[str]:
        return [name for name in (self.text, self.pair, self.prompt, self.completion, self.messages) if name]

    def __post_init__(self) -> None:
        if sum(map(bool, (self.text or self.pair, self.prompt or self.completion, self.messages))) > 1:
            raise PadwiseError(f"Columns of two row shapes are named. Use only one of: {_FLAGS}.")


@dataclass(frozen=True)
class Shape:
    name: ShapeName
    first: str
    second: str | None = None


@lru_cache(maxsize=256)
def recognise(columns: tuple[str, ...], fields: Fields) -> Shape:
    """Return the one shape that these columns have. Raise `RecordError` if they have none, or several."""
    names = {plain_name(column) for column in columns}
    if fields.named:
        return _named_shape(columns, names, fields)
    shapes = _known_shapes(names)
    if len(shapes) == 1:
        return shapes[0]
    if shapes:
        readings = " or as ".join("/".join(filter(None, (shape.first, shape.second))) for shape in shapes)
        raise RecordError(f"{_listed(columns)}, and could be read as {readings}. Choose with {_FLAGS}")
    raise RecordError(f"{_listed(columns)}, which is no shape that padwise knows. Name the ones to read with {_FLAGS}")


@lru_cache(maxsize=256)
def group_among(columns: tuple[str, ...]) -> Shape | None:
    names = set(map(plain_name, columns))
    return next((Shape("group", *pair) for pair in product(PROMPTS, _GROUPS) if names.issuperset(pair)), None)


def is_header(cells: Iterable[str], fields: Fields) -> bool:
    """Tell whether a table's row could be its header."""
    names = {plain_name(cell) for cell in cells}
    if fields.named:
        return any(_is_present(name, names) for name in fields.named)
    return bool(_known_shapes(names))


def is_answer(column: str) -> bool:
    """Tell whether a column of this name would be read as the answer to a `prompt`."""
    return plain_name(column) in ("completion", "response", *_OTHER_ANSWERS)


def known_columns(cells: Iterable[str]) -> int:
    """Count the cells that name a known column. Data may happen to say "text", but not "question" and "answer"."""
    known = {*chain(*_EXCHANGES, *_PREFERENCES, *_PAIRS), *PROMPTS, *_OTHER_ANSWERS, "label", "id", "tools", "system"}
    return len(known.intersection(plain_name(cell.strip(' "')) for cell in cells))


def _known_shapes(names: set[str]) -> list[Shape]:
    def present(name: ShapeName, pairs: Iterable[tuple[str, ...]]) -> list[Shape]:
        return [Shape(name, *pair) for pair in pairs if names.issuperset(pair)]

    texts = present("text", _PAIRS) or present("text", zip(_TEXTS))
    rollouts = present("rollout", [*_ROLLOUTS, _BATCHED_ROLLOUT] if "attention_mask" in names else _ROLLOUTS)
    # Beside other content, only a sampler's own column shows that ids are a rollout, and not a cache or a table's keys.
    others = present("tokenized", [("input_ids",)]) + present("chat", zip(_CHATS)) + texts
    others += present("exchange", [*_EXCHANGES, *product(["prompt"], _OTHER_ANSWERS)])
    is_sampled = not others or not names.isdisjoint(SAMPLED_MASKS + SAMPLED_LOGPROBS)
    is_labelled = not names.isdisjoint(("labels", "label", "kto_tag"))  # as a data set that SFT or KTO has tokenized
    is_rollout = is_sampled and not is_labelled and not present("preference", _PREFERENCES)
    # Tokenized and preference data sets usually keep the columns that they were made from.
    return (
        (rollouts[:1] if is_rollout else [])
        or present("tokenized", [("input_ids",)])
        or present("preference", _PREFERENCES)[:1]
        or [*present("chat", zip(_CHATS)), *present("exchange", _EXCHANGES), *texts]
        or present("exchange", product(["prompt"], _OTHER_ANSWERS))
        or list(filter(None, [group_among(tuple(names))]))
        or present("exchange", [("prompt",)])
        or present("exchange", _OTHER_EXCHANGES)
    )


def _named_shape(columns: tuple[str, ...], names: set[str], fields: Fields) -> Shape:
    if fields.messages:
        shape, flags = Shape("chat", fields.messages), ("messages", "")
    elif fields.text or fields.pair:
        shape, flags = Shape("text", fields.text or "text", fields.pair), ("text", "pair")
    else:
        completion = fields.completion or ("completion" if "completion" in names else None)
        shape, flags = Shape("exchange", fields.prompt or "prompt", completion), ("prompt", "completion")
    for name, flag in zip((shape.first, shape.second), flags, strict=True):
        if name and not _is_present(name, names):
            raise RecordError(f"{_listed(columns)}, and no {name!r}. Give --{flag}-field one of them")
    return shape


def _is_present(name: str, names: set[str]) -> bool:
    return plain_name(name) in names or plain_name(name.partition(".")[0]) in names


def _listed(columns: tuple[str, ...]) -> str:
    if not columns:
        return "it has no values"
    shown = ", ".join(repr(str(column)[:40]) for column in columns[:20])
    return f"it has the column{'s' * (len(columns) > 1)} {shown}{' and more' * (len(columns) > 20)}"
