"""The rules' own documentation, for a terminal and, when run as a module, as the docs' Markdown page."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from padwise.audit.rules.registry import RULES, known_rules
from padwise.audit.rules.rule import Rule, Stage
from padwise.terminal import SEVERITY_STYLES, cell, grid, heading

_INTRODUCTION = """\
# Rules

<!-- Made from the rules' docstrings by `make docs`. -->

An **error** means that results are wrong or a run will crash. A **warning** means that a common use goes wrong. A
**note** is legitimate, but worth knowing. Each rule starts with its usual severity.
`padwise rules NAME` prints a rule, and [In CI](ci.md#silencing-a-rule) says how to silence a rule.

`fix` is the command [`padwise fix`](editing.md#fix), and DATA is the data that you give to `padwise check`.
"""


def overview() -> Iterator[RenderableType]:
    width = max(len(rule.name) for rule in RULES)
    for stage in Stage:
        yield heading(stage.value)
        rules = [rule for rule in RULES if rule.stage is stage]
        yield grid([(cell(rule.name.ljust(width), "bold"), _usual_severity(rule), rule.summary) for rule in rules])
    yield Text("\n`padwise rules NAME` explains one.", "dim")


def explain(name: str) -> Iterator[RenderableType]:
    known_rules([name])
    for rule in RULES:
        if rule.name == name:
            yield heading(rule.name, f"{_severities(rule)}; {rule.stage.value.lower()}")
            for line in "\n\n".join([rule.summary, *rule.explanation]).splitlines():
                yield grid([line.split(" ", 1) if line.startswith("- ") else [line]]) if line else Text()


def page() -> str:
    paragraphs = [_INTRODUCTION.rstrip()]
    for stage in Stage:
        paragraphs.append(f"## {stage.value}")
        for rule in RULES:
            if rule.stage is stage:
                summary = f"**{_severities(rule).capitalize()}.** {rule.summary}"
                paragraphs += [f"### {rule.name}", summary, *rule.explanation]
    return "\n\n".join(paragraphs) + "\n"


def _severities(rule: Rule) -> str:
    usual, *others = rule.severities
    rarer = " or ".join("an error" if each == "error" else f"a {each}" for each in others)
    return f"{usual}, sometimes {rarer}" if others else usual


def _usual_severity(rule: Rule) -> Text:
    return cell(rule.severities[0].ljust(7), SEVERITY_STYLES[rule.severities[0]])


if __name__ == "__main__":
    print(page(), end="")
