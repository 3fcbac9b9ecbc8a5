"""Patterns for a syntax, which forgive what models write a little otherwise than their templates do.

White space between markers is free. The `regex` package can tell that a text may still grow into a match, which is
what a stream needs.
"""

import re
from collections.abc import Collection, Iterable
from typing import Any

import regex

from padwise.encoding.replies.literals import TOKEN_MARK
from padwise.encoding.replies.pieces import TAG, Pieces, trailing_space
from padwise.encoding.replies.syntax import (
    ANY_WORD,
    CALL_ID,
    NAME,
    ArgumentObject,
    ArgumentPairs,
    CallObject,
    CallSyntax,
    ReplySyntax,
)

Pattern = Any  # of the `regex` package, which has no types
NEVER = "(?!)"
USUAL_NAME = r"\w[\w.:/-]{0,200}?"
NAME_KEYS, ARGUMENT_KEYS = ("name",), ("arguments", "parameters", "args")
OTHER_KEYS = ("id", "type")

_SLOTS = NAME + CALL_ID + ANY_WORD


def compiled(source: str) -> Pattern:
    return regex.compile(source, regex.DOTALL)


def either(sources: Iterable[str]) -> str:
    return f"(?:{'|'.join(dict.fromkeys(filter(None, sources))) or NEVER})"


def in_order(*sources: str) -> str:
    return r"\s*".join(filter(None, sources))


class Spelling:
    """Turns a template's text into a pattern.

    Args:
        marks_tokens: The text was decoded from ids, so a control token counts only where it has its mark.
        odd_names: The names of tools that have characters which `USUAL_NAME` lacks.
    """

    def __init__(self, pieces: Pieces, marks_tokens: bool = False, odd_names: Collection[str] = ()) -> None:
        self.pieces, self.mark = pieces, TOKEN_MARK if marks_tokens else ""
        self._atom = re.compile(rf"({pieces.control.pattern})|[\w{_SLOTS}]+|\S")
        names = either([*map(re.escape, odd_names), USUAL_NAME])
        self._slots = {NAME: f"(?P<name>{names})", CALL_ID: r"(?P<id>[\w.:-]{1,100}?)", ANY_WORD: r"\w{1,40}"}
        # Those that the template never shows, such as one that names a type or an id.
        self.any_token = self.mark + either([pieces.control.pattern, "" if marks_tokens else r"<\|\w+\|>"])
        self.any_marker = either([self.any_token, TAG])

    def mark_of(self, text: str) -> str:
        return self.mark if self.pieces.control.fullmatch(text) else ""

    def of(self, text: str) -> str:
        """Return the pattern for a text, without the white space at its ends."""
        source, last = "", None
        for atom in self._atom.finditer(text):
            if last:
                are_words = all(re.match(rf"[\w{_SLOTS}]", each) for each in (last[0][-1], atom[0]))
                source += r"\s+" if are_words and last.end() < atom.start() else r"\s*"
            spelled = (self._slots.get(each) or re.escape(each) for each in atom[0])
            source += (self.mark if atom[1] else "") + "".join(spelled)
            source += r"(?!\w|[.-]\w)" if atom[0].endswith(NAME) else ""
            last = atom
        return source

    def optional(self, text: str) -> str:
        return f"(?:{self.required(text)})?" if text.strip() else ""

    def required(self, text: str) -> str:
        """Return the pattern for a text and the white space after it."""
        return rf"{self.of(text)}\s*" if text.strip() else ""

    def extras(self, *barred: str) -> str:
        """Return the pattern for a few markers, each perhaps with some words, which a model adds to a header."""
        markers = either(self.of(marker) for text in barred for marker in self.pieces.marker.findall(text))
        return rf"(?:(?!{markers})(?:{self.any_marker})(?:[ \t]*+\w++){{0,3}}?\s*+){{0,3}}?"


class CallPatterns:
    """The patterns for calls. A `head` is all of a call before its body, whose start it has as the group "body"."""

    def __init__(self, calls: CallSyntax, spelling: Spelling, next_message: str) -> None:
        self.syntax, self.spelling = calls, spelling
        pieces, of, body = spelling.pieces, spelling.of, calls.body
        opening = calls.section_opener + calls.opener
        # Without a marker, only its shape and its name tell a call from a text.
        self.is_marked = bool(pieces.marker.search(opening))
        self.may_follow_text = not next_message and bool(
            re.search(r"\S" if calls.follows_text else r"\w", opening.partition(NAME)[0])
        )

        # Where the name is in a tag of its own, models leave out the tags around that one.
        inner = (
            re.search(f"<[^<>]*{NAME}[^<>]*>[^{NAME}]*\\Z", calls.opener) if isinstance(body, ArgumentPairs) else None
        )
        inner_closer = pieces.through_first_marker(calls.closer) if inner else calls.closer
        self.closer, self.section_closer = compiled(rf"\s*{of(calls.closer)}"), compiled(of(calls.section_closer))
        self.inner_closer = compiled(rf"\s*{of(inner_closer)}")

        opener = self._opener(next_message)
        if isinstance(body, ArgumentPairs):
            self.pairs = PairPatterns(body, spelling)
            ending = of(inner_closer) or rf"{either(map(of, (calls.separator, calls.section_closer)))}|\Z"
            start = rf"\s*(?P<body>{self.pairs.opener_source}|{ending})"
        elif isinstance(body, CallObject) and not self.is_marked:
            keys = either(map(re.escape, (*body.keys, *NAME_KEYS, *ARGUMENT_KEYS, *OTHER_KEYS)))
            start = rf"""\s*(?P<body>\{{\s*["']{keys}["'])"""
        else:
            start = r"\s*(?P<body>\{)"
        start = start if opener else start.removeprefix(r"\s*")
        is_enough = pieces.marker.search(calls.opener.partition(NAME)[0])
        first = spelling.optional(calls.section_opener) if is_enough else spelling.required(calls.section_opener)
        whole, bare = f"{first}{opener}{start}", f"{of(inner[0])}{start}" if inner else ""
        # A model may open a call that has no marker with a token that the template never writes.
        tagged = "" if self.is_marked else rf"{spelling.any_token}\s*{whole}"
        self.head = compiled(either([whole, bare, tagged]))
        within_text = [whole, bare and rf"(?<![^\n]){bare}"] if self.may_follow_text else []
        self.head_after_text = compiled(either([*within_text, tagged]))
        separator = spelling.optional(calls.separator) or ("" if self.is_marked else r"(?:[;,]\s*)?")
        self.next_head = compiled(rf"\s*{separator}{either([f'{opener}{start}', self.head.pattern])}")
        first_marker = pieces.marker.search(calls.opener)
        next_opening = separator + of(first_marker[0]) if first_marker else ""
        self.next_opening = compiled(rf"\s*{either([next_opening, of(next_message)])}")
        if not isinstance(body, CallObject):  # What a string without escapes holds if it has run on too far.
            quote = of(body.quoting.quote)
            self.quoted_key = compiled(rf"(?P<key>[\w-]++)\s*[:=]\s*{quote}")
            self.next_call = compiled(in_order(quote, of(calls.closer), separator + of(calls.opener)))
        self.last_marker = compiled(of(pieces.from_last_marker(calls.closer + calls.section_closer)) or NEVER)

    def _opener(self, next_message: str) -> str:
        """Return the pattern for a call's opener. Around a name that stands between markers, it takes other markers."""
        calls, spelling = self.syntax, self.spelling
        before, name, rest = calls.opener.partition(NAME)
        if not name or not isinstance(calls.body, ArgumentObject) or not spelling.pieces.marker.search(rest):
            return spelling.of(calls.opener)
        last = spelling.pieces.from_last_marker(rest)
        extras = spelling.extras(before, last, next_message)
        start = (extras if next_message else "") + spelling.of(before + name)
        return either([spelling.of(calls.opener), in_order(start, extras + spelling.optional(last))])


class PairPatterns:
    """The patterns for arguments that are written one by one."""

    def __init__(self, pairs: ArgumentPairs, spelling: Spelling) -> None:
        of = spelling.of
        words = [re.findall(r"\w+|\W", each) for each in (pairs.before_string, pairs.before_number)]
        # Where the template names each value's type, any other word in that place names another type than string.
        is_alike = len(words[0]) == len(words[1])
        other = "".join(a if a == b else ANY_WORD for a, b in zip(*words, strict=True)) if is_alike else ""
        self.names_types = pairs.before_string != pairs.before_number
        barred = re.escape("<>" + spelling.mark + pairs.before_string.strip()[:1])
        barred += "" if pairs.before_key.strip() else re.escape("(),'\"")
        key = rf"(?P<key>[^\s{barred}][^\n{barred}]{{0,200}}?)"
        kinds = either([f"(?P<string>{of(pairs.before_string)})", of(other or pairs.before_number)])
        self.opener_source = in_order(of(pairs.before_key), key, kinds)
        self.opener = compiled(self.opener_source)
        self.next_opener = compiled(rf"\s*{spelling.optional(pairs.separator)}{self.opener_source}")
        self.after_value = compiled(rf"\s*{of(pairs.after_value)}" if pairs.after_value.strip() else "")
        closer = pairs.quoting.quote + pairs.after_value
        self.string_closer = compiled(of(closer) or re.escape(closer or pairs.separator or pairs.before_key))
        signs = either([r"\W", *re.findall(r"\w+", pairs.before_key)])
        between = rf"\s*{spelling.required(pairs.separator)}" if pairs.quoting.quote else f"{signs}{{0,20}}+"
        self.key_after_value = compiled(rf"{of(closer) or NEVER}{between}(?P<key>[\w-]+)")


class ReplyPatterns:
    """The patterns for a whole reply. `fillers` are the tokens that may follow its end, such as the pad."""

    def __init__(self, syntax: ReplySyntax, spelling: Spelling, fillers: Iterable[str]) -> None:
        self.syntax, self.spelling, of, pieces = syntax, spelling, spelling.of, spelling.pieces
        self.calls = syntax.calls and CallPatterns(syntax.calls, spelling, syntax.next_message)

        stop = either(map(of, syntax.ends))
        self.stop = compiled(rf"{stop}\s*")
        message_closer = of(syntax.next_message.removesuffix(syntax.header))
        closer = either([f"(?P<stop>{stop})", message_closer, *map(of, fillers)])
        self.end = compiled(rf"{closer}(?:\s*{closer})*+\s*\Z")
        next_message = in_order(either([stop, message_closer]), of(syntax.header)) if syntax.next_message else ""
        self.next_message = compiled(next_message or NEVER)

        self.header = compiled(
            of(syntax.header) + re.escape(trailing_space(syntax.header))
            if pieces.marker.match(syntax.header)
            else NEVER
        )
        reasoning = syntax.reasoning
        self.reasoning_opener = compiled(of(reasoning.opener) or NEVER if reasoning else NEVER)
        self.reasoning_closer = compiled(next_message or of(reasoning.closer) if reasoning else NEVER)
        openers = [of(each.opener) for each in syntax.texts]
        for each in syntax.texts if syntax.next_message else ():  # Any other channel is a text too.
            if found := re.fullmatch(r"(.*?)\b\w+(\W.*)", pieces.marker.sub(lambda m: "\0" * len(m[0]), each.opener)):
                before, last = each.opener[: found.end(1)], each.opener[found.start(2) :]
                openers.append(in_order(of(before + ANY_WORD), spelling.extras(last, syntax.next_message) + of(last)))
        self.text_opener = compiled(either(openers))
        self.text_closer = compiled(either(of(each.closer) for each in syntax.texts))

        header = syntax.header if pieces.marker.match(syntax.header) or re.search(r"\w", syntax.header) else ""
        starts = either(map(of, sorted([header, *syntax.turn_markers], key=len, reverse=True)))
        self.last_turn_start = regex.compile(starts, regex.REVERSE)
