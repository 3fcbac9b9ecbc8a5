"""The examples in the docs and in the docstrings give the output that they show."""

import doctest
import re
from importlib import import_module
from pathlib import Path

import pytest
from tiny import slow

from padwise.audit.report.manual import page
from padwise.audit.rules.registry import RULES

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def with_examples(paths):
    """Examples that run or edit a model download its weights, and so are slow. So are those with an image."""
    texts = {path: path.read_text("utf-8") for path in paths}
    needs_weights = re.compile(r">>> .*\b(Generator|Scorer|Embedder|Classifier|fix|from_pretrained|Image\.new)\(")
    return [slow(path) if needs_weights.search(text) else path for path, text in texts.items() if ">>> " in text]


@pytest.mark.thorough
@pytest.mark.parametrize("path", with_examples(PAGES), ids=lambda path: path.name)
def test_examples_in_pages(path):
    assert doctest.testfile(str(path), module_relative=False, encoding="utf-8").failed == 0


@pytest.mark.thorough
@pytest.mark.parametrize("path", with_examples(sorted(ROOT.glob("src/padwise/*/**/*.py"))), ids=lambda path: path.stem)
def test_examples_in_docstrings(path):
    assert doctest.testmod(import_module(".".join(path.relative_to(ROOT / "src").with_suffix("").parts))).failed == 0


def test_the_rules_page_is_current():
    assert (ROOT / "docs/rules.md").read_text("utf-8") == page(), "run `make docs`"


def test_symptoms_name_real_rules():
    rows = [line.split("|") for line in (ROOT / "docs/symptoms.md").read_text("utf-8").splitlines() if "|" in line]
    named = {name for row in rows for name in re.findall("`(.+?)`", row[2])}
    assert named
    assert named <= {rule.name for rule in RULES}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", path.read_text("utf-8")):
        target = path.parent / file if file else path
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.+)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_contributing_names_real_modules():
    package = ROOT / "src/padwise"
    packages = "|".join(path.name for path in package.iterdir() if path.is_dir())
    named = re.findall(rf"`((?:{packages})/[\w/.]*)`", (ROOT / "CONTRIBUTING.md").read_text("utf-8"))
    assert named
    assert [name for name in named if not (package / name).exists()] == []
