"""`help()` and an editor are enough to call anything that padwise exports."""

import dataclasses
import inspect
import re
import typing

import pytest

import padwise


def public_callables():
    for name in padwise.__all__:
        yield name, (value := getattr(padwise, name))
        for method in vars(value) if inspect.isclass(value) else ():
            is_public = method == "__call__" or not method.startswith(("_", "on_"))  # Trainer calls the `on_` ones
            if is_public and inspect.isfunction(getattr(value, method)):
                yield f"{name}.{method}", getattr(value, method)


PUBLIC = dict(public_callables())


def arguments_of(value):
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value) if not field.name.startswith("_")]
    if inspect.isclass(value) and issubclass(value, Exception):
        return []
    return [name for name in inspect.signature(value).parameters if name != "self"]


@pytest.mark.parametrize("name", PUBLIC)
def test_each_argument_is_documented(name):
    text = inspect.cleandoc(PUBLIC[name].__doc__)
    section = re.search(r"^(?:Args|Attributes):\n((?: {4}.*\n?)+)", text, re.MULTILINE)
    documented = re.findall(r"^ {4}\**(\w+): \S", section[1], re.MULTILINE) if section else []
    assert documented == arguments_of(PUBLIC[name])


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if arguments_of(value)])
def test_annotations_resolve_and_name_what_a_model_may_be(name):
    value = PUBLIC[name]
    is_plain_class = inspect.isclass(value) and not dataclasses.is_dataclass(value)
    hints = typing.get_type_hints(value.__init__ if is_plain_class else value)
    assert hints.keys() >= set(arguments_of(value))
    assert typing.Any not in [hints.get(argument) for argument in ("model", "tokenizer", "data")]
