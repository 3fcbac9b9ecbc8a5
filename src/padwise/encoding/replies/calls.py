"""Read the tool calls in a finished reply. A call is read whole and in one way, or it is no call."""

import html
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from padwise.encoding.replies.literals import LiteralReader, MalformedError, unmarked, whole_literal
from padwise.encoding.replies.patterns import ARGUMENT_KEYS, NAME_KEYS, OTHER_KEYS, CallPatterns
from padwise.encoding.replies.pieces import leading_space, trailing_space
from padwise.encoding.replies.schemas import Parameters, from_bare_text, from_typed_value
from padwise.encoding.replies.syntax import ArgumentPairs, CallObject, Escaping, Quoting

Match = Any  # of `re` or of `regex`
_MORE_OF_AN_OBJECT = re.compile(r"""\s*[,}\]"]""")  # after a brace too many
_UNDECLARED: frozenset[str] = frozenset()


class Ending(Enum):
    STOPPED = auto()  # the model ended the reply itself
    CUT = auto()
    UNKNOWN = auto()  # a text that came without its stop token


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str | None
    end: int


class Calls(NamedTuple):
    """Calls that follow each other."""

    calls: list[Call]
    end: int  # of the last that is whole
    is_followed_by_malformed: bool


class CallReader:
    """Reads one reply's calls. `tools` is None if it is not known which were on offer."""

    def __init__(self, patterns: CallPatterns, tools: Mapping[str, Parameters] | None, text: str, ending: Ending):
        self._patterns, self._tools, self._text, self._ending = patterns, tools, text, ending
        self._last = len(text.rstrip())
        self._keys: Collection[str] = ()  # of the tool whose call is being read
        body = patterns.syntax.body
        quoting = Quoting() if isinstance(body, CallObject) else body.quoting
        self._quote = patterns.spelling.mark_of(quoting.quote) + quoting.quote
        self._has_raw_quotes = bool(quoting.quote) and quoting.escaping is not Escaping.BACKSLASH
        self._literals = LiteralReader(text, quoting, patterns.spelling.mark_of(quoting.quote), self._end_of_quoted)

    def read(self, head: Match) -> Calls:
        """Read the call that has this head, and those that follow it at once."""
        calls: list[Call] = []
        at = start = head.start()
        while head:
            try:
                calls.append(self._call(head))
            except MalformedError:
                return Calls(calls, at, True)
            at = calls[-1].end
            head = self._patterns.next_head.match(self._text, at)
        rest = self._last - len(self._text[at : self._last].lstrip())
        if closer := self._patterns.section_closer.match(self._text, rest, self._last, partial=True):
            at = closer.end() if closer[0] else at
        if self._has_raw_quotes and self._patterns.last_marker.search(self._text, at, self._next_head(at)):
            return Calls([], start, True)  # a string that spells the end of a call was taken to end there
        return Calls(calls, at, False)

    def _call(self, head: Match) -> Call:
        body, groups = self._patterns.syntax.body, head.groupdict()
        name, call_id, at = groups.get("name"), groups.get("id"), head.start("body")
        self._keys = self._parameters(name).keys()
        if isinstance(body, ArgumentPairs):
            arguments, at = self._pairs(body, at, self._parameters(name))
        else:
            arguments, at = self._literals.read(at)
            if isinstance(body, CallObject):
                name, arguments, call_id = _parts_of(arguments, body, needs_arguments=not self._patterns.is_marked)
            types = self._parameters(name)
            arguments = {key: from_typed_value(each, types.get(key, _UNDECLARED)) for key, each in arguments.items()}
        if not self._patterns.is_marked and self._tools is not None and name not in self._tools:
            raise MalformedError
        if (end := self._end_of_call(at)) is None:
            # An object ends itself, so a model that stopped after one has said all.
            if isinstance(body, ArgumentPairs) or self._ending is not Ending.STOPPED or not self._is_all_syntax(at):
                raise MalformedError
            end = self._last
        return Call(name, arguments, call_id, end)

    def _parameters(self, name: str) -> Parameters:
        return (self._tools or {}).get(name, {})

    def _end_of_call(self, at: int) -> int | None:
        """Return where the call ends, if its closer follows."""
        patterns, text = self._patterns, self._text
        if closer := patterns.closer.match(text, at):
            if closer[0].strip():
                return int(closer.end())
            is_alone = not (patterns.syntax.separator + patterns.syntax.section_closer).strip()
            goes_on = is_alone and _MORE_OF_AN_OBJECT.match(text, at) and not patterns.next_head.match(text, at)
            return None if goes_on else at
        inner = patterns.inner_closer.match(text, at)
        if inner and (patterns.next_head.match(text, inner.end()) or self._has_stopped_at(inner.end())):
            return int(inner.end())
        return None

    def _has_stopped_at(self, at: int) -> bool:
        return self._ending is Ending.STOPPED and at >= self._last

    def _is_all_syntax(self, at: int) -> bool:
        return bool(self._patterns.closer.fullmatch(self._text, at, max(at, self._last), partial=True))

    def _next_head(self, at: int) -> int:
        return head.start() if (head := self._patterns.head.search(self._text, at)) else len(self._text)

    def _pairs(self, body: ArgumentPairs, at: int, types: Parameters) -> tuple[dict[str, Any], int]:
        patterns, arguments, start = self._patterns.pairs, dict[str, Any](), at
        while opener := patterns.next_opener.match(self._text, at):
            key, at = opener["key"], opener.end()
            if key in arguments:
                raise MalformedError
            declared = types.get(key, _UNDECLARED)
            if body.quoting.quote:
                value, at = self._quoted_value(body, at)
                arguments[key] = from_typed_value(value, declared)
                continue
            text, at = self._bare_value(body, at, types.keys() - {key, *arguments})
            if patterns.names_types:
                arguments[key] = from_typed_value(text if opener["string"] else whole_literal(text), declared)
            else:
                arguments[key] = from_bare_text(text, declared)
        if body.quoting.escaping is not Escaping.BACKSLASH and not self._holds_head(start, at):
            after_values = (each["key"] for each in patterns.key_after_value.finditer(self._text, start, at))
            if any(key in types and key not in arguments for key in after_values):
                raise MalformedError  # a value has swallowed an argument whose start is broken
        return arguments, at

    def _quoted_value(self, body: ArgumentPairs, at: int) -> tuple[Any, int]:
        patterns, text = self._patterns.pairs, self._text
        if body.quoting.escaping is not Escaping.BACKSLASH and text.startswith(self._quote, at):
            start = at + len(self._quote)
            closers = (each for each in patterns.string_closer.finditer(text, start) if self._ends_value(each.end()))
            if not (closer := self._end_of_quoted(start, closers)):
                raise MalformedError
            return _as_given(text[start : closer.start()], body.quoting), closer.end()
        value, at = self._literals.read(at)
        if not (closer := patterns.after_value.match(text, at)):
            raise MalformedError
        return value, closer.end()

    def _ends_value(self, at: int) -> bool:
        """Tell whether the next argument follows, or the end of the call. A bracket alone is too common to tell by."""
        patterns, text = self._patterns, self._text
        if following := patterns.pairs.next_opener.match(text, at):
            return not self._quote or self._starts_value(following.end())
        if (end := self._end_of_call(at)) is None:
            return False
        if patterns.spelling.pieces.marker.search(patterns.syntax.closer) or patterns.next_head.match(text, end):
            return True
        return bool(patterns.section_closer.match(text[end:].lstrip())) if patterns.syntax.section_closer else True

    def _starts_value(self, at: int) -> bool:
        try:
            return self._text.startswith(self._quote, at) or bool(self._literals.read(at))
        except MalformedError:
            return False

    def _end_of_quoted(self, start: int, closers: Iterable[Match]) -> Match | None:
        """Choose the quote that ends a string without escapes. It is not one of a call that the string holds."""
        patterns, text, first = self._patterns, self._text, None
        for closer in closers:
            first = first or closer
            within = (text, start, closer.start())
            if len(patterns.head.findall(*within)) <= len(patterns.last_marker.findall(*within)):
                return None if self._has_run_on(start, closer.start()) else closer
        is_in_a_call = first and self._quote in text[start : first.start()] and patterns.head.search(text, start)
        return None if is_in_a_call else first

    def _has_run_on(self, start: int, end: int) -> bool:
        """Tell whether a string has swallowed the start of another argument or call, for lack of a quote or a comma."""
        patterns, text = self._patterns, self._text
        if self._holds_head(start, end):
            return False
        keys = patterns.quoted_key.finditer(text, start, end)
        return any(each["key"] in self._keys for each in keys) or bool(patterns.next_call.search(text, start, end))

    def _bare_value(self, body: ArgumentPairs, at: int, awaited: set[str]) -> tuple[str, int]:
        """Read a value that has no quotes, and so may spell any marker. `awaited` are the tool's keys yet to come."""
        end, resume = self._end_of_bare(body, at, awaited.__contains__)
        value = self._text[at:end].removeprefix(trailing_space(body.before_string))
        value = _as_given(value.removesuffix(leading_space(body.after_value)), body.quoting)
        opener, closer = body.wrapper
        is_wrapped = value.startswith(opener) and value.endswith(closer)
        return value[len(opener) : len(value) - len(closer)] if is_wrapped else value, resume

    def _end_of_bare(self, body: ArgumentPairs, start: int, is_awaited: Callable[[str], bool]) -> tuple[int, int]:
        """Return where a bare value ends, and where reading goes on. Tags that pair up within it belong to it."""
        patterns, text = self._patterns.pairs, self._text
        depth, at, first = 0, start, None
        for closer in patterns.string_closer.finditer(text, start):
            depth += len(patterns.opener.findall(text, at, closer.start())) if body.after_value.strip() else 0
            at = closer.end()
            resume = at if body.after_value.strip() else closer.start()
            if self._ends_value(resume):
                first = first or (closer.start(), resume)
                following = patterns.next_opener.match(text, resume)
                if not depth and (following or not self._is_closed_again(at)):
                    return closer.start(), resume
                if following and is_awaited(following["key"]) and not self._holds_head(start, closer.start()):
                    break
            depth = max(depth - 1, 0)
        else:
            if first and self._holds_head(start, first[0]) and patterns.opener.search(text, start, first[0]):
                raise MalformedError  # it is cut off after a call that it holds, or it runs into the next call
        end = first or self._end_without_closer(start)
        return self._forgotten_closer(body, start, end[0], is_awaited) or end

    def _is_closed_again(self, at: int) -> bool:
        """Tell whether a value and a call are closed once more before another call begins."""
        if (end := self._end_of_call(at)) and self._patterns.next_opening.match(self._text, end):
            return False  # even if that call is too broken to have a head
        closers = self._patterns.pairs.string_closer.finditer(self._text, at, self._next_head(at))
        return any(self._ends_value(closer.end()) for closer in closers)

    def _holds_head(self, start: int, end: int) -> bool:
        return bool(self._patterns.head.search(self._text, start, end))

    def _holds_closer(self, start: int, end: int) -> bool:
        return bool(self._patterns.pairs.string_closer.search(self._text, start, end))

    def _end_without_closer(self, start: int) -> tuple[int, int]:
        """Find the end of a last value whose closer the model forgot. Only a reply that has stopped can have one."""
        for closer in self._patterns.closer.finditer(self._text, start) if self._ending is Ending.STOPPED else ():
            rest = self._text[closer.end() :].strip()
            if closer[0].strip() and (not rest or self._patterns.section_closer.fullmatch(rest)):
                end = closer.end() - len(closer[0].lstrip())
                if not self._holds_head(start, end) and not self._holds_closer(start, end):
                    return end, end
        raise MalformedError

    def _forgotten_closer(
        self, body: ArgumentPairs, start: int, end: int, is_awaited: Callable[[str], bool]
    ) -> tuple[int, int] | None:
        """Find within a value an argument of the tool's that comes nowhere else, and is spaced as usual."""
        text, openers = self._text, self._patterns.pairs.opener
        before, after = leading_space(body.before_key), trailing_space(body.before_string)
        for opener in openers.finditer(text, start, end):
            is_spaced = text.endswith(before, 0, opener.start()) or (after and text.startswith(after, opener.end()))
            later = (each["key"] for each in openers.finditer(text, end, self._next_head(end)))
            if is_spaced and is_awaited(opener["key"]) and opener["key"] not in later:
                if self._holds_closer(start, opener.start()):
                    raise MalformedError  # it did close the value, and wrote something else before the next
                return start + len(text[start : opener.start()].removesuffix(before)), opener.start()
        return None


def _as_given(text: str, quoting: Quoting) -> str:
    return html.unescape(unmarked(text)) if quoting.escaping is Escaping.HTML else unmarked(text)


def _parts_of(call: dict[str, Any], body: CallObject, *, needs_arguments: bool) -> tuple[str, dict[str, Any], Any]:
    """Return an object's name, arguments and id. Any other key could hold arguments, so it makes the call malformed."""
    names = [call[key] for key in dict.fromkeys((body.name_key, *NAME_KEYS)) if key in call]
    given = [call[key] for key in dict.fromkeys((body.arguments_key, *ARGUMENT_KEYS)) if key in call]
    has_other_keys = call.keys() - {*body.keys, *NAME_KEYS, *ARGUMENT_KEYS, *OTHER_KEYS}
    if has_other_keys or len(names) != 1 or len(given) > 1 or (needs_arguments and not given):
        raise MalformedError
    arguments = given[0] if given and given[0] is not None else {}
    arguments = whole_literal(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(names[0], str) or not names[0] or not isinstance(arguments, dict):
        raise MalformedError
    call_id = call.get(body.id_key or "")
    return names[0], arguments, call_id if isinstance(call_id, str) else None
