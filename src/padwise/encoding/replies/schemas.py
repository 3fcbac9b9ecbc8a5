"""Give an argument the type that its tool's JSON schema declares."""

from collections.abc import Mapping, Sequence
from typing import Any

from padwise.encoding.replies.literals import MalformedError, whole_literal

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
# What data sets write in place of JSON schema's names.
_ALIASES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "list": "array", "dict": "object"}
_KNOWN = frozenset({*_TYPES.values(), "null"})
_MOST_REFERENCES = 8  # that are followed for one parameter

Parameters = Mapping[str, frozenset[str]]  # the types that each may have, which are none if its schema does not say


def parameters_by_tool(tools: Sequence[Any]) -> dict[str, Parameters]:
    """Read tools that `ToolNormaliser` has put into OpenAI's form."""
    functions = (_object(_object(tool).get("function")) for tool in tools)
    return {each["name"]: _parameters(each) for each in functions if isinstance(each.get("name"), str)}


def from_bare_text(text: str, types: frozenset[str]) -> Any:
    """Type a value of a syntax in which the string "3" and the number 3 look alike."""
    if types == {"string"}:
        return text
    try:
        value = whole_literal(text)
    except MalformedError:
        if types & {"array", "object"} and "string" not in types and text.lstrip().startswith(("[", "{")):
            raise
        return text
    if isinstance(value, str) or ("string" in types and not _fits(value, types)):
        return text
    return _whole_if_asked(value, types)


def from_typed_value(value: Any, types: frozenset[str]) -> Any:
    """Keep a value as the model typed it, unless it is a string that spells a value of the declared type."""
    if isinstance(value, str) and types and "string" not in types:
        try:
            spelled = whole_literal(value)
        except MalformedError:
            return value
        value = spelled if _fits(spelled, types) else value
    return _whole_if_asked(value, types)


def _whole_if_asked(value: Any, types: frozenset[str]) -> Any:
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and "integer" in types and "number" not in types else value


def _fits(value: Any, types: frozenset[str]) -> bool:
    kind = _TYPES.get(type(_whole_if_asked(value, types)), "null")
    return kind in types or (kind == "integer" and "number" in types)


def _parameters(function: Mapping[str, Any]) -> Parameters:
    schema = _object(function.get("parameters"))
    is_flat = "properties" not in schema and all(isinstance(each, Mapping) for each in schema.values())
    properties = schema if is_flat else _object(schema.get("properties"))
    return {key: frozenset(_types(each, schema, set())) for key, each in properties.items()}


def _types(given: Any, root: Mapping[str, Any], followed: set[str]) -> set[str]:
    schema = _object(given)
    named = (str(each).lower() for each in _listed(schema.get("type")))
    types = {_ALIASES.get(name, name) for name in named} & _KNOWN
    if not types:
        values = [*_listed(schema.get("enum")), *([schema["const"]] if "const" in schema else [])]
        types = {_TYPES.get(type(value), "null") for value in values}
    members = [each for key in ("anyOf", "oneOf", "allOf") for each in _listed(schema.get(key))]
    if (
        isinstance(reference := schema.get("$ref"), str)
        and reference not in followed
        and len(followed) < _MOST_REFERENCES
    ):
        followed.add(reference)
        target: Any = root
        for step in reference.split("/")[1:]:
            target = _object(target).get(step)
        members.append(target)
    types.update(kind for each in members for kind in _types(each, root, followed))
    return types | {"null"} if types and schema.get("nullable") else types


def _object(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else () if value is None else (value,)
