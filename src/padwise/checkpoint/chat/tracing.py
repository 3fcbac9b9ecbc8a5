"""Follow each character of a chat's content through a template.

Content goes in as `Traced` text. Every operation gives the result that it always gives, and that result is then told
which of its characters are content. Where that cannot be worked out, all of them count as content.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import wraps
from itertools import pairwise
from types import FunctionType, GeneratorType
from typing import Any

from jinja2 import Undefined, nodes
from jinja2.visitor import NodeTransformer
from markupsafe import Markup, escape

from padwise.checkpoint.chat.matching import MARKER_SHAPE
from padwise.errors import TemplateError

Origins = tuple[int, ...]  # the caller's numbers for the pieces of content that some text was made from
Run = tuple[int, int, Origins]  # with its start and its end

_TRIMS = ("strip", "lstrip", "rstrip", "trim", "removeprefix", "removesuffix")
_SPLITS = ("split", "rsplit", "splitlines", "partition", "rpartition")
_STAND_IN = re.compile("\ue000([0-9]+)\ue001")


class Traced(str):
    """Text, with the runs of it that are content. All else in it is the template's."""

    runs: Sequence[Run] = ()

    def __str__(self) -> str:
        return self

    def __getitem__(self, key: Any) -> str:
        text = super().__getitem__(key)
        start, _, step = key.indices(len(self)) if isinstance(key, slice) else (key % len(self), None, 1)
        return traced(text, _runs_within(self, start, len(text))) if step == 1 else _made_from(text, self)

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))


class _TracedMarkup(Traced, Markup):  # type: ignore[misc]
    """Jinja's `safe` makes a string that escapes what is added to it, and so must its traced copy."""

    def __str__(self) -> str:
        return traced(str.__str__(self), self.runs)


def traced(text: str, runs: Sequence[Run]) -> str:
    if not runs or not text:
        return text
    copy = _TracedMarkup(text) if isinstance(text, Markup) else Traced(text)
    copy.runs = runs
    return copy


def runs_of(text: object) -> Sequence[Run]:
    return text.runs if isinstance(text, Traced) else ()


def joined(parts: Sequence[str]) -> str:
    return traced("".join(parts), _runs_in_a_row(parts))


def trace_in(environment: Any) -> None:
    """Make a sandbox follow content. Its templates must also go through `TildeAsFilter`."""
    environment.filters = {name: _following_filter(name, each) for name, each in environment.filters.items()}
    environment.filters["_joined"] = lambda values: joined(list(map(_as_text, values)))
    environment.finalize = _as_text
    environment.intercepted_binops |= {"+", "%"}
    for sign in ("+", "%", "*"):
        environment.binop_table[sign] = _following_operator(sign, environment.binop_table[sign])
    plain_call, plain_concat = environment.call, environment.concat

    def concat(parts: Iterable[str]) -> str:
        parts = list(parts)
        return traced(plain_concat(parts), _runs_in_a_row(parts))

    def call(context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function) if type(function) is FunctionType else function
        if isinstance(text := getattr(method, "__self__", None), str):
            named = {key: value for key, value in kwargs.items() if not key.startswith("_")}  # Jinja's own are not

            def run(text: str, *args: Any, **kwargs: Any) -> Any:
                return plain_call(context, environment.getattr(text, method.__name__), *args, **kwargs)

            return _followed(method.__name__, run, (text, *args), named)
        result = plain_call(context, function, *args, **kwargs)
        if isinstance(text, bytes):  # which are not traced, and so may be content
            return _made_from(result, text)
        return _made_from(result, args) if type(function) is FunctionType else result

    environment.concat, environment.call = concat, call


class TildeAsFilter(NodeTransformer):
    """Replaces each `~` in a template with a filter, since Jinja has no hook for that operator."""

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return nodes.Filter(nodes.List(list(map(self.visit, node.nodes))), "_joined", [], [], None, None)


def _following_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))  # the context, which comes before the value

    @wraps(function)
    def follow(*args: Any, **kwargs: Any) -> Any:
        return _followed(name, lambda *a, **k: function(*args[:skipped], *a, **k), args[skipped:], kwargs)

    return follow


def _following_operator(sign: str, operate: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def follow(left: Any, right: Any) -> Any:
        if sign == "+":
            if isinstance(result := operate(left, right), Markup):
                left, right = (
                    each if isinstance(each, Markup) else _run_by_run(escape, each) for each in (left, right)
                )
            return traced(result, _runs_in_a_row((left, right))) if isinstance(result, str) else result
        return _followed(sign, operate, (left, right), {})

    return follow


def _followed(name: str, operate: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run an operation, and trace its result."""
    args = [list(each) if type(each) is GeneratorType else each for each in args]  # which can be read once
    result, value = operate(*args, **kwargs), args[0]
    if not isinstance(result, str):
        if name in _SPLITS and runs_of(value):
            separator = "" if "partition" in name or name == "splitlines" else [*args, kwargs.get("sep")][1] or ""
            return type(result)(_parts(value, result, len(separator)))
        return _made_from(result, value) if runs_of(value) else result
    if runs_of(result) or not _origins_in([args, kwargs]):
        return result
    if name == "tojson":
        return _made_from(result, args)

    if name in _TRIMS and isinstance(value, str):
        start = value.rfind(result) if name in ("lstrip", "removeprefix") else value.find(result)
        return traced(result, _runs_within(value, start, len(result)))
    candidate: str | None
    if name == "replace" and len(args) >= 3 and all(isinstance(each, str) for each in args[:3]) and args[1]:
        kept = _parts(value, str.split(value, args[1], [*args, kwargs.get("count")][3] or -1), len(args[1]))
        candidate = joined([each for part in kept for each in (args[2], part)][1:])
    else:
        candidate = _with_stand_ins(operate, args, kwargs)
    if candidate == result:
        return traced(result, runs_of(candidate))
    if runs_of(value) and result == (candidate := _run_by_run(lambda text: operate(text, *args[1:], **kwargs), value)):
        return traced(result, runs_of(candidate))
    if isinstance(value, str) and MARKER_SHAPE.search(_own_text(value)):
        raise TemplateError(f"the chat template mixes its markers with content in {name!r}, which cannot be followed")
    return _made_from(result, [args, kwargs])


def _with_stand_ins(operate: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Trace an operation that only places its arguments, as `format` and `join` do."""
    originals: list[str] = []

    def stand_in(text: str) -> str:
        if not runs_of(text):
            return text
        originals.append(text)
        return (Markup if isinstance(text, Markup) else str)(f"\ue000{len(originals) - 1}\ue001")

    try:
        pieces = _STAND_IN.split(operate(*_with_texts(args, stand_in), **_with_texts(kwargs, stand_in)))
        return joined([originals[int(piece)] if index % 2 else piece for index, piece in enumerate(pieces)])
    except Exception:  # the operation needed the text itself
        return None


def _run_by_run(operate: Callable[[str], str], text: str) -> str:
    """Trace an operation that changes each character by itself, as `lower` and `escape` do."""
    parts = [text[start:end] for start, end in pairwise(_edges(text))]
    return joined([_made_from(operate(part), part) for part in parts if part])


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_with_texts(key, change): _with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(_with_texts(item, change) for item in value)
    return value


def _made_from(result: Any, source: Any) -> Any:
    """Mark all the text in `result` as made from the content in `source`."""
    if not isinstance(result, str | list | tuple | dict) or not (origins := _origins_in(source)):
        return result
    return _with_texts(result, lambda text: text if runs_of(text) else traced(text, [(0, len(text), origins)]))


def _origins_in(value: Any) -> Origins:
    if isinstance(value, str):
        return tuple(origin for run in runs_of(value) for origin in run[2])
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return tuple(origin for item in value for origin in _origins_in(item))
    return () if isinstance(value, int | float | Undefined | None) else (-1,)  # a namespace, say, may hold anything


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else _made_from(str(value), value)


def _parts(text: str, parts: Iterable[str], gap: int) -> Iterator[str]:
    at = 0
    for part in parts:
        at = text.find(part, at)
        yield traced(part, _runs_within(text, at, len(part)))
        at += len(part) + gap


def _runs_within(text: str, start: int, length: int) -> list[Run]:
    end = start + length
    return [(max(a - start, 0), min(b, end) - start, each) for a, b, each in runs_of(text) if a < end and b > start]


def _runs_in_a_row(parts: Iterable[str]) -> list[Run]:
    runs: list[Run] = []
    at = 0
    for part in parts:
        if isinstance(part, Traced):
            runs += [(at + start, at + end, origins) for start, end, origins in part.runs]
        at += len(part)
    return runs


def _edges(text: str) -> list[int]:
    return [0, *(edge for start, end, _ in runs_of(text) for edge in (start, end)), len(text)]


def _own_text(text: str) -> str:
    return " ".join(text[start:end] for start, end in list(pairwise(_edges(text)))[::2])
