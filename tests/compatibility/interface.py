"""Describe the present interface, one fact a line, in the form of a release's interface.txt."""

import dataclasses
import inspect
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForSequenceClassification, TrainerCallback
from typer.main import get_command

import padwise
from padwise.cli import app

STORED = Path(__file__).with_name("0.1.0")
MODEL, CHATS = STORED / "model", STORED / "chats.jsonl"


def parameters(name, function):
    """Each parameter with its place and default, and which are required, so that a new required one shows."""
    given = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    named = [each for each in given if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    yield f"python {name} requires ({', '.join(each.name for each in named if each.default is each.empty)})"
    for place, each in enumerate(given):
        if not each.name.startswith("_"):
            where = f"at {place}" if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.description
            yield f"python {name} takes {each.replace(annotation=each.empty)}, {where}"


def exports():
    for name in padwise.__all__:
        value = getattr(padwise, name)
        if inspect.isclass(value) and issubclass(value, Exception):
            yield from (f"python {name} is a {base.__name__}" for base in value.__mro__[1:-3])
            continue
        yield from parameters(name, value)
        for member, method in inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else ():
            is_public = not member.startswith("_") or member in ("__call__", "__iter__", "__len__", "__enter__")
            if is_public and method.__module__.startswith("padwise") and not hasattr(TrainerCallback, member):
                yield from parameters(f"{name}.{member}", method)


def attributes(name, value):
    """The public attributes of an object, and of the values inside it."""
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        yield from (fact for each in value[:3] for fact in attributes(f"{name}[]", each))
    elif type(value).__module__.startswith("padwise"):
        for member in dir(value):
            if not member.startswith("_") and not inspect.isroutine(inner := getattr(value, member)):
                yield f"python {name} has {member}"
                if dataclasses.is_dataclass(value) and member != "spec":
                    yield from attributes(f"{name}.{member}", inner)
    elif isinstance(value, Mapping):
        yield from (fact for each in value.values() for fact in attributes(f"{name}[]", each))


def results(scratch):
    generator, embedder = padwise.Generator(MODEL, tuned=False), padwise.Embedder(MODEL, "mean", tuned=False)
    classifier = padwise.Classifier(AutoModelForSequenceClassification.from_pretrained(MODEL), tuned=False)
    objects = {
        "TokenSpec": padwise.TokenSpec.load(MODEL),
        "SafeTokenizer": (tok := padwise.SafeTokenizer(MODEL)),
        "Example": tok.encode("a"),
        "Collator": padwise.Collator(MODEL),
        "TokenBudgetSampler": padwise.TokenBudgetSampler([1], 1),
        "CheckCallback": padwise.CheckCallback(),
        "PackingPlan": padwise.plan_packing([1], 1),
        "Generator": generator,
        "Generator.defaults": generator.defaults,
        "Generator.load": generator.load,
        "Generator.stream()": list(generator.stream(["a"], max_new_tokens=1)),
        "Embedder": embedder,
        "Embedder.run()": embedder.run(["a"]),
        "Classifier": classifier,
        "Classifier.classify()": classifier.classify(["a"]),
        "fix()": padwise.fix(MODEL),
        "add_tokens()": padwise.add_tokens(MODEL, None, "<|new|>", output=scratch / "added"),
        "train_tokenizer()": padwise.train_tokenizer([{"text": "a b"}] * 20, scratch / "trained", vocab_size=300),
        "check()": (report := padwise.check(MODEL, CHATS, run=True, against=MODEL / "tokenizer.json")),
    }
    for name, value in objects.items():
        yield from attributes(name, value)
    yield from (f"report {path}" for path in key_paths(report.to_dict()))


def key_paths(value, path=""):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from key_paths(inner, f"{path}.{key}")
    elif isinstance(value, list):
        yield from (each for inner in value for each in key_paths(inner, f"{path}[]"))


def flags():
    group = get_command(app)
    for name, command in {"padwise": group, **group.commands}.items():
        yield f"command {name} requires ({', '.join(each.opts[0] for each in command.params if each.required)})"
        annotations = get_type_hints(inspect.unwrap(command.callback))
        for place, each in enumerate(command.params):
            if each.param_type_name == "argument":
                yield f"command {name} takes {each.name} at {place}"
                continue
            kind = "a switch" if each.is_flag else "repeatable" if each.multiple else "one value"
            for flag in (*each.opts, *each.secondary_opts):
                yield f"command {name} {flag}: {kind}, default {each.default}"
            yield from (
                f"command {name} {each.opts[0]} may be {value}" for value in choices(annotations.get(each.name))
            )


def choices(annotation):
    kinds = [kind for kind in (annotation, *get_args(annotation)) if get_origin(kind) is Literal]
    return [value for kind in kinds for value in get_args(kind)]


def routes(schema, metrics):
    """From a running server's /openapi.json and /metrics."""
    yield from (f"route {method.upper()} {path}" for path, methods in schema["paths"].items() for method in methods)
    for path, methods in schema["paths"].items():
        if body := methods.get("post", {}).get("requestBody"):
            fields = schema["components"]["schemas"][
                body["content"]["application/json"]["schema"]["$ref"].split("/")[-1]
            ]
            yield f"route POST {path} requires ({', '.join(fields.get('required', ()))})"
            yield from (f"route POST {path} takes {field}" for field in fields["properties"])
    names = (family.name for family in text_string_to_metric_families(metrics))
    yield from (f"metric {name}" for name in names if name.startswith("padwise_") and not name.endswith("_created"))


def interface(server, rule_names):
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore", padwise.PadwiseWarning)
        facts = {*exports(), *results(Path(scratch)), *flags(), *(f"rule {name}" for name in rule_names)}
    return facts | set(routes(server.http.get("/openapi.json").json(), server.http.get("/metrics").text))
