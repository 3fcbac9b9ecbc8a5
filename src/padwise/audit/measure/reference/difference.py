"""A sequence as it was found, and the ways in which it can differ from a right one."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from padwise.records.unpacking import Flags


@dataclass(frozen=True)
class FoundSequence:
    ids: NDArray[np.int64]  # without pads
    trained: Flags | None  # None if nothing says which tokens are trained
    may_be_cut: bool  # it is as long as any, so its end may have been cut off
    may_lack_start: bool  # the same for its start
    is_prompt: bool = False  # the model is to write on from it
    teaches_ending: bool = False  # a language model is trained on it
    is_scored: bool = False  # it is only scored, and so may stop within a reply


class Cause(Enum):
    MISSING = auto()
    EXTRA = auto()
    REPLACED = auto()
    STRAY_TEXT = auto()
    FOREIGN_TOKEN = auto()  # a special token that has no role, and that the template never writes
    DOUBLED_START = auto()
    DOUBLED_END = auto()
    EXTRA_EOS = auto()
    NO_SYSTEM_TURN = auto()
    OTHER_DEFAULT_SYSTEM = auto()
    ODD_PAIR = auto()
    WRONG_SEGMENT = auto()
    NO_SEGMENTS = auto()
    WRONG_SPACE = auto()
    EXTRA_SPACE = auto()  # beside a message's text, which may hold it
    SECOND_OPENING = auto()
    RESULTS_APART = auto()

    NO_GENERATION_PROMPT = auto()
    CUT_PROMPT = auto()
    ENDED_PROMPT = auto()
    PROMPT_ENDS_IN_SPACE = auto()
    UNTEMPLATED_PROMPT = auto()

    NO_ENDING = auto()
    TEMPLATE_HAS_NO_ENDING = auto()
    EMPTY_LAST_REPLY = auto()
    ALL_CUT = auto()
    ENDING_AFTER_CUT = auto()
    UNTRAINED_ENDING = auto()
    NOT_A_STOP = auto()

    JOINED_CHATS = auto()
    JOINED_DOCUMENTS = auto()
    WINDOW_OF_DOCUMENTS = auto()

    MARKERS_AS_TEXT = auto()
    MARKERS_DROPPED = auto()
    OTHER_FORMAT = auto()
    PLAIN_PROMPT = auto()

    ONLY_PROMPT_TRAINED = auto()
    ONLY_ENDING_TRAINED = auto()
    NO_REPLY = auto()
    EMPTY_REPLY = auto()
    PROMPT_TRAINED = auto()
    OTHER_START = auto()  # of the trained span, within the text that the template writes before a reply
    UNEVEN_START = auto()  # the same, in some replies only
    PARTLY_UNTRAINED = auto()
    LAST_REPLY_UNTRAINED = auto()

    SAMPLE_RETOKENIZED = auto()
    SAMPLE_REWRITTEN = auto()
    PROMPT_RETOKENIZED = auto()  # a sample is trained after the text that it was sampled from, in other ids
    PROMPT_REWRITTEN = auto()
    OPENS_AGAIN = auto()  # BOS or the system prompt stands between two samples
    NOT_SAMPLED = auto()
    PROMPT_REINFORCED = auto()
    PAD_AFTER_SAMPLE = auto()
    HIDDEN_BETWEEN_SAMPLES = auto()  # by the attention mask
    ADDED_ENDING = auto()  # after a sample that was cut
    SECOND_ENDING = auto()
    SAMPLE_PARTLY_UNTRAINED = auto()
    UNTRAINED_STOP = auto()
    LOST_STOP = auto()
    # In these, the samples were not seen, and the loss mask says where they are.
    TRAINED_PAST_STOP = auto()
    STOP_OUTSIDE_MASK = auto()
    NO_SAMPLE_ENDS = auto()
    ALL_SAMPLES_MASKED = auto()


class Difference(NamedTuple):
    cause: Cause
    at: int  # the index of a token in the sequence
    tokens: tuple[str, ...] = ()  # those that its message names


class Placed(NamedTuple):
    """A difference, at its place in a batch."""

    cause: Cause
    tokens: tuple[str, ...]
    key: str  # "input_ids", or "labels" in an encoder-decoder's answer
    row: int
    column: int
    is_in_chat: bool
    sampled: tuple[int, ...] = ()  # the ids that stood from this place on when the model sampled


class LossScope(Enum):
    """Which of a sequence's tokens are trained. Each value completes "The loss is on ..."."""

    EVERYTHING = "every token"
    REPLIES = "each reply"
    SOME_REPLIES = "the last reply, or chosen ones"
    COMPLETION = "the text after a prompt"


@dataclass(frozen=True)
class Verdict:
    differences: list[Difference]
    is_chat: bool = False
    is_cut: bool = False
    has_ending: bool = False  # it holds a token that ends a reply or a text, trained or not
    loss: LossScope | None = None
    parting: int | None = None  # in a pair of texts, the last token before the second
    lacks_reply: bool = False  # it is a chat in which the assistant says nothing
    starts_midway: bool = False  # it is a text that lacks its opening, or that starts in mid-sentence
