"""How one template writes a reply. Each text here is the template's own, with its white space."""

from dataclasses import dataclass
from enum import Enum, auto

# These stand for what varies within a text of the syntax.
NAME, CALL_ID, ANY_WORD = "\x01", "\x02", "\x03"


class Escaping(Enum):
    """What a template does to a string before it writes it."""

    NONE = auto()
    BACKSLASH = auto()
    HTML = auto()


@dataclass(frozen=True)
class Quoting:
    """How a string is written within a literal."""

    quote: str = '"'
    escaping: Escaping = Escaping.BACKSLASH
    has_bare_keys: bool = False


@dataclass(frozen=True)
class CallObject:
    """The name and the arguments are in one object: {"name": "f", "arguments": {"a": 1}}."""

    name_key: str
    arguments_key: str
    id_key: str | None
    keys: tuple[str, ...]  # all that the template writes


@dataclass(frozen=True)
class ArgumentObject:
    """The name comes first, and then the arguments as an object: f[ARGS]{"a": 1}."""

    quoting: Quoting


@dataclass(frozen=True)
class ArgumentPairs:
    """The name comes first, and then each key with its value: f(a=1), or <key>a</key><value>1</value>."""

    before_key: str
    before_string: str  # between a key and its value
    before_number: str  # the same, unless the template names each value's type
    after_value: str
    separator: str
    quoting: Quoting  # whose quote is empty if a string stands bare
    wrapper: tuple[str, str] = ("", "")  # around only those strings that have awkward signs, as CDATA is


@dataclass(frozen=True)
class CallSyntax:
    """A turn's calls are: section_opener opener BODY closer (separator opener BODY closer)... section_closer."""

    section_opener: str
    opener: str
    body: CallObject | ArgumentObject | ArgumentPairs
    closer: str
    separator: str
    section_closer: str
    is_parallel: bool  # the template writes more than one call in a turn
    follows_text: bool = False  # it writes a turn's text, and then its calls

    @property
    def texts(self) -> tuple[str, ...]:
        body = self.body
        inner = tuple(text for text in vars(body).values() if isinstance(text, str))
        quote = "" if isinstance(body, CallObject) else body.quoting.quote
        return self.section_opener, self.opener, self.closer, self.separator, self.section_closer, quote, *inner


@dataclass(frozen=True)
class Delimiters:
    opener: str
    closer: str


@dataclass(frozen=True)
class ReplySyntax:
    """A reply is reasoning, text and calls. Some templates make each of those a message with a header of its own."""

    header: str  # the end of the assistant's header, from its last marker on
    prompt_ending: str  # what the generation prompt writes after the header, such as <think>
    reasoning: Delimiters | None
    texts: tuple[Delimiters, ...]  # around the text: in a plain reply first, then after reasoning, and beside calls
    calls: CallSyntax | None
    next_message: str  # closes one message of the turn and writes the header again. Empty if a turn is one message
    ends: tuple[str, ...]  # the markers that may end a reply
    turn_markers: tuple[str, ...]  # those that only stand between replies
    has_unreadable_calls: bool = False  # the template writes calls, in a way that none of the forms above describes

    @property
    def all_text(self) -> str:
        """Everything that the template may write within a reply."""
        around = (text for each in (self.reasoning, *self.texts) if each for text in (each.opener, each.closer))
        return "\0".join([*around, self.next_message, *(self.calls.texts if self.calls else ())])
