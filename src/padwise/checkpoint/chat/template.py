"""Render chat templates as transformers does, in its sandbox, with limits on time and size."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeVar

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext
from jinja2.utils import Namespace

from padwise.checkpoint.chat.tracing import TildeAsFilter, trace_in
from padwise.errors import TemplateError, TemplateTimeoutError, first_line
from padwise.messages.message import Message
from padwise.transformers_compat import template_environment

MAX_SECONDS = 5.0
MAX_CHARACTERS = 64 * 2**20

_Result = TypeVar("_Result")
_DEADLINE = "padwise deadline"  # not an identifier, so no template can set it
_LOOP_COUNTERS = {"first", "last", "index", "index0"}
_DICT_ATTRIBUTES = frozenset(dir(dict))


@dataclass(frozen=True)
class ChatTemplate:
    """A model's template, the special tokens that it may name, and the file that it came from."""

    text: str
    tool_text: str | None
    variables: Mapping[str, Any]
    source: str

    @property
    def whole_text(self) -> str:
        return self.text + (self.tool_text or "")

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] | None = None,
        add_generation_prompt: bool = False,
        variables: Mapping[str, Any] | None = None,
        *,
        trace: bool = False,
    ) -> str:
        """Render a chat. With `trace`, the text says which of its characters came from `Traced` values."""
        context = {
            "documents": None,
            **self.variables,
            **(variables or {}),
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            template = _compile(self.tool_text if tools is not None and self.tool_text else self.text, trace)
            context[_DEADLINE] = time.monotonic() + MAX_SECONDS
            return template.render(context)
        except TemplateError:
            raise
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"the chat template has a syntax error on line {error.lineno}: {error}") from error
        except RecursionError as error:
            raise TemplateError("the chat template never ends: it recurses without limit") from error
        except Exception as error:  # a template can raise whatever Python can
            raise TemplateError(f"the chat template raised: {first_line(error)}") from error


def unless_refused(render: Callable[[], _Result]) -> _Result | None:
    """Return what `render` gives, or None if the template refuses the chat. A timeout is no refusal, and is raised."""
    try:
        return render()
    except TemplateTimeoutError:
        raise
    except TemplateError:
        return None


@lru_cache(maxsize=32)
def _compile(text: str, trace: bool) -> jinja2.Template:
    """Compile a template, with the limits checked wherever work can repeat or a value can grow."""
    environment = _environment(trace)
    tree = environment.parse(text)
    for repeated in list(tree.find_all((nodes.For, nodes.Macro))):
        assert isinstance(repeated, nodes.For | nodes.Macro)
        repeated.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(None), "_in_time")))
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = _filtered(assignment.node, "_in_size")
    for call in list(tree.find_all(nodes.Call)):
        call.args = [
            _filtered(arg, "_in_size") if isinstance(arg, nodes.Add | nodes.Concat) else arg for arg in call.args
        ]
    if trace:
        TildeAsFilter().visit(tree)
    tree.set_lineno(1).set_environment(environment)
    template = environment.from_string(tree)
    template.globals = dict(template.globals)  # copied for every rendering, which takes a ChainMap ten times as long
    return template


@lru_cache(maxsize=2)
def _environment(trace: bool) -> jinja2.Environment:
    environment: Any = template_environment().overlay()  # Any, since its methods are replaced below
    environment.intercepted_binops = frozenset({"*", "**"})
    environment.binop_table = {**environment.binop_table, "*": _multiply, "**": _power}
    environment.concat = _concat
    environment.getattr = partial(_attribute, environment.getattr)
    if trace:
        trace_in(environment)
    environment.filters = {**environment.filters, "_in_time": _in_time, "_in_size": _in_size}
    assert isinstance(environment, jinja2.Environment)
    return environment


def _attribute(sandboxed: Callable[[Any, str], Any], value: Any, name: str) -> Any:
    """Return what the sandbox would. Its vetting takes half of a rendering, and keys and plain numbers need none."""
    kind = type(value)
    if kind is dict and name in value and name not in _DICT_ATTRIBUTES:
        return value[name]
    if kind is LoopContext and name in _LOOP_COUNTERS:
        return getattr(value, name)
    if kind is Namespace and not name.startswith("_") and type(number := getattr(value, name, None)) in (int, bool):
        return number
    return sandboxed(value, name)


def _filtered(value: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None)


@jinja2.pass_context
def _in_time(context: Context, _: None) -> None:
    if time.monotonic() > context.parent[_DEADLINE]:
        raise TemplateTimeoutError(
            f"the chat template never ends, or is too slow for this chat: it was stopped after {MAX_SECONDS:g} seconds"
        )


def _in_size(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _limit(len(value))
    return value


def _multiply(left: Any, right: Any) -> Any:
    sizes = (value.bit_length() if isinstance(value, int) else 0 for value in (left, right))
    _limit(sum(sizes) * 1024)
    for items, times in ((left, right), (right, left)):
        if isinstance(items, str | list | tuple) and isinstance(times, int):
            _limit(len(items) * times)
    return left * right


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int):
        _limit(base.bit_length() * exponent * 1024)
    return base**exponent


def _concat(parts: Iterable[str]) -> str:
    parts = list(parts)
    _limit(sum(map(len, parts)))
    return "".join(parts)


def _limit(size: int) -> None:
    if size > MAX_CHARACTERS:
        raise TemplateError(f"the chat template builds a value past the limit of {MAX_CHARACTERS:,} characters")
