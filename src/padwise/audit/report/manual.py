"""The rules' own documentation, for a terminal and, when run as a module, as the docs' Markdown page."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from padwise.audit.rules.registry import RULES, require_known
from padwise.audit.rules.rule import Rule, Stage
from padwise.terminal import SEVERITY_STYLES, cell, grid, heading

_INTRODUCTION = """\
# Rules

<!-- Made from the rules' docstrings by `make docs`. -->

An **error** means that results are wrong or a run will crash. A **warning** means that a common use goes wrong. A
**note** is legitimate, but worth knowing. Where a rule has two severities, the first is the usual one.
`padwise rules NAME` prints a rule, and [In CI](ci.md#silencing-a-rule) says how to silence one.
"""


def overview() -> Iterator[RenderableType]:
    width = max(len(rule.name) for rule in RULES)
    for stage in Stage:
        yield heading(stage.value)
        rules = [rule for rule in RULES if rule.stage is stage]
        yield grid([(cell(rule.name.ljust(width), "bold"), _severity(rule), rule.summary) for rule in rules])
    yield Text("\n`padwise rules NAME` explains one.", "dim")


def explain(name: str) -> Iterator[RenderableType]:
    require_known([name])
    for rule in RULES:
        if rule.name == name:
            yield heading(rule.name, f"{' or '.join(rule.severities)}; {rule.stage.value.lower()}")
            yield grid([[rule.summary], *(row for paragraph in rule.explanation for row in ([""], [paragraph]))])


def page() -> str:
    paragraphs = [_INTRODUCTION.rstrip()]
    for stage in Stage:
        paragraphs.append(f"## {stage.value}")
        for rule in RULES:
            if rule.stage is stage:
                summary = f"**{' or '.join(rule.severities).capitalize()}.** {rule.summary}"
                paragraphs += [f"### {rule.name}", summary, *rule.explanation]
    return "\n\n".join(paragraphs) + "\n"


def _severity(rule: Rule) -> Text:
    return cell(rule.severities[0].ljust(7), SEVERITY_STYLES[rule.severities[0]])


if __name__ == "__main__":
    print(page(), end="")
