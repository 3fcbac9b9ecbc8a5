"""A module that uses a library's private names says so, and each of those names is still in its library."""

import ast
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

import padwise

SOURCE = Path(padwise.__file__).parent
PRIVATE = re.compile(r"_[a-z]\w*[a-z]")
# The files in which the libraries define what padwise uses.
LIBRARY_FILES = {
    "torch": ["nn/modules/module.py", "_tensor.py", "distributed/fsdp/*.py", "utils/data/dataloader.py"],
    "tiktoken": ["core.py"],
    "transformers": ["configuration_utils.py", "modeling_utils.py", "trainer.py", "generation/*.py", "utils/chat*.py"],
    "accelerate": ["accelerator.py", "hooks.py"],
    "trl": ["trainer/sft_trainer.py"],
    "ray": ["_private/node.py"],
}
# Those of Python itself, and one that only old versions have.
NOT_IN_THE_LIBRARIES = {"_exit", "_getframe", "_get_running_loop", "_sslobj", "_commit_hash"}


def names_in(tree):
    """The private attributes that it uses on others' objects, by dot or by name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            yield node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("getattr", "hasattr", "setattr"):
            yield str(getattr(node.args[1], "value", ""))
        elif isinstance(node, ast.Call) and "vars(" in ast.unparse(node.func) and node.args:
            yield str(getattr(node.args[0], "value", ""))


def own_names_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
            yield node.attr


@pytest.fixture(scope="module")
def borrowed():
    """Each module's docstring and the private names that it takes from libraries."""
    trees = {path: ast.parse(path.read_text("utf-8")) for path in SOURCE.rglob("*.py")}
    own = {name for tree in trees.values() for name in own_names_in(tree)}
    names = {path: set(filter(PRIVATE.fullmatch, names_in(tree))) - own for path, tree in trees.items()}
    return {path: (ast.get_docstring(trees[path]), each - NOT_IN_THE_LIBRARIES) for path, each in names.items()}


@pytest.mark.thorough
def test_a_module_that_uses_private_names_says_so(borrowed):
    assert {path.name: names for path, (text, names) in borrowed.items() if names and "private" not in text} == {}


@pytest.mark.thorough
def test_each_private_name_is_still_in_its_library(borrowed):
    folders = {name: Path(find_spec(name).origin).parent for name in LIBRARY_FILES}
    files = (file for name, patterns in LIBRARY_FILES.items() for each in patterns for file in folders[name].glob(each))
    present = {word for file in files for word in re.findall(r"\w+", file.read_text("utf-8"))}
    used = {name for _, names in borrowed.values() for name in names}
    assert {"_forward_hooks", "_is_replica", "_original_forward"} <= used
    assert used - present == set()
