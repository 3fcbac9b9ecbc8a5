"""Write a learned syntax as a `response_template`, the format in which transformers describes a model's replies."""

from typing import Any

from padwise.encoding.replies.patterns import CallPatterns, ReplyPatterns, either, in_order
from padwise.encoding.replies.pieces import leading_space, trailing_space
from padwise.encoding.replies.syntax import NAME, ArgumentObject, ArgumentPairs, CallObject, Escaping, ReplySyntax
from padwise.messages.message import REASONING


def response_template(patterns: ReplyPatterns) -> dict[str, Any] | None:
    """Return the template, which is yet to be tried; or None where the format has no way to say it."""
    syntax, of = patterns.syntax, patterns.spelling.of
    end = either(map(of, syntax.ends))
    fields: dict[str, Any] = {}
    if syntax.reasoning:
        closer = patterns.reasoning_closer.pattern
        fields[REASONING] = {"open_pattern": patterns.reasoning_opener.pattern, "close_pattern": closer}
    if patterns.calls:
        if not (calls := _calls_field(patterns.calls, syntax, end)):
            return None
        fields["tool_calls"] = calls
    closers = either([of(each.closer) for each in syntax.texts] + [patterns.next_message.pattern, end])
    fields["content"] = {"close_pattern": rf"{closers}(?:\s*{end})*", "repeats": True, "join": ""}
    if any(each.opener.strip() for each in syntax.texts):
        fields["content"]["open_pattern"] = either(of(each.opener) for each in syntax.texts)
    anchor = either(map(of, sorted([syntax.header, *syntax.turn_markers], key=len, reverse=True)))
    if syntax.reasoning and not syntax.next_message:  # A prompt may close a reasoning that it never opened.
        anchor += rf"(?:\s*{of(syntax.reasoning.closer)})?"
    return {"defaults": {"role": "assistant"}, "start_anchor_pattern": anchor, "fields": fields}


def _calls_field(patterns: CallPatterns, syntax: ReplySyntax, end: str) -> dict[str, Any] | None:
    calls, spelling = patterns.syntax, patterns.spelling
    body, of = calls.body, spelling.of
    if not calls.opener.partition(NAME)[0].strip() and calls.section_opener.rstrip().endswith("["):
        return _list_field(patterns, end)
    is_in_section = not calls.opener.partition(NAME)[0].strip() and bool(calls.section_opener.strip())
    if is_in_section:
        return None  # a call's start could not be told from a text
    opener = spelling.optional(calls.section_opener) + of(calls.opener)
    after = either([of(calls.section_closer), of(calls.separator)])
    closer = rf"{of(calls.closer)}(?:\s*{after})?"
    if not calls.closer.strip():
        closer = f"(?={either([of(calls.opener.partition(NAME)[0]), of(syntax.next_message), end])})"
    field: dict[str, Any] = {"open_pattern": opener, "close_pattern": closer, "repeats": True}
    function = {"name": "{name}", "arguments": "{content}"}
    if isinstance(body, CallObject):
        if not patterns.is_marked:
            field["open_pattern"] = rf'{opener}(?=\{{\s*"{body.keys[0]}")'
        function = {"name": f"{{content.{body.name_key}}}", "arguments": f"{{content.{body.arguments_key}}}"}
        field["content"] = "json"
    elif isinstance(body, ArgumentObject):
        own_quotes = {"string_delims": [[body.quoting.quote] * 2]} if body.quoting.escaping is Escaping.NONE else {}
        arguments = {"unquoted_keys": body.quoting.has_bare_keys, **own_quotes}
        field |= {"open_pattern": in_order(opener, r"(?=\{)"), "content": "json", "content_args": arguments}
    elif body.quoting.quote or body.quoting.escaping is not Escaping.NONE:
        return None
    else:
        field["open_pattern"] = rf"{opener}(?=\s*{either([of(body.before_key), of(calls.closer)])})"
        field |= {"content": "xml-inline", "content_args": _tags(body, patterns)}
    return field | {"transform": {"type": "function", "function": function}}


def _list_field(patterns: CallPatterns, end: str) -> dict[str, Any] | None:
    """Describe calls that stand in one list, as JSON objects or as Python's calls."""
    calls, of = patterns.syntax, patterns.spelling.of
    body = calls.body
    if isinstance(body, CallObject):
        content, name, arguments = "json", body.name_key, body.arguments_key
    elif isinstance(body, ArgumentPairs) and body.quoting.escaping is Escaping.BACKSLASH:
        content, name, arguments = "python-call-list", "name", "arguments"
    else:
        return None
    opener, closer = of(calls.section_opener.rstrip()[:-1]), of(calls.section_closer.lstrip()[1:])
    if not opener:
        return None
    return {
        "open_pattern": opener,
        "close_pattern": closer or f"(?={end})",
        "content": content,
        "transform_each": True,
        "transform": {"type": "function", "function": {"name": f"{{{name}}}", "arguments": f"{{{arguments}}}"}},
    }


def _tags(body: ArgumentPairs, patterns: CallPatterns) -> dict[str, Any]:
    lead, trail = trailing_space(body.before_string), leading_space(body.after_value)
    value = f"(?:{lead})?(?P<value>.*?)(?:{trail})?"
    pattern = patterns.pairs.opener_source + value + patterns.spelling.of(body.after_value)
    text = {"name": "text", "args": {"strip": False}}
    if not patterns.pairs.names_types:
        return {"tag_pattern": pattern, "value_parser": text}
    by_type = {"group": "string", "parsers": {body.before_string.strip(): text}}
    return {"tag_pattern": pattern, "value_parser": {"name": "json"}, "value_parser_by": by_type}
