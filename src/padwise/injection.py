"""Get some code into each Python process of a command, and let it patch libraries as they are imported.

This file is copied into those processes, whose Python may be 3.9 and lack padwise. So it imports nothing else of it.
"""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

_COPY = "_padwise"  # the package in which the copied files keep their places


def injecting(
    environment: Mapping[str, str], site: Path, sources: Iterable[Path], module: str, arguments: Sequence[Any]
) -> dict[str, str]:
    """Return an environment in which each Python first calls `start(*arguments)` of a module among the `sources`.

    Those files and folders of padwise are copied into `site`, with a sitecustomize module that makes the call.
    """
    package, site = Path(__file__).parent, site.resolve()
    for source in (Path(__file__), *sources):
        copy = site / _COPY / source.relative_to(package)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, copy)
        else:
            shutil.copy(source, copy)
    lines = [
        f"from {_COPY}.injection import run_hidden_sitecustomize",
        f"from {_COPY}.{module.partition('.')[2]} import start",
        f"start(*{list(arguments)!r})",
        f"run_hidden_sitecustomize({str(site)!r})",
    ]
    (site / "sitecustomize.py").write_text("\n".join(lines) + "\n", "utf-8")
    return {**environment, "PYTHONPATH": os.pathsep.join(filter(None, [str(site), environment.get("PYTHONPATH")]))}


def run_hidden_sitecustomize(site: str) -> None:
    """Run the environment's own sitecustomize module, if it has one that ours hides."""
    # Only later folders. An earlier one may be that of an inner padwise command, whose module has called ours.
    own = PathFinder.find_spec("sitecustomize", sys.path[sys.path.index(site) + 1 :])
    if own and own.loader:
        own.loader.exec_module(module_from_spec(own))


class AfterImport:
    """Calls `patch` with the name and the module, once each module of these `names` has been imported."""

    def __init__(self, names: Collection[str], patch: Callable[[str, ModuleType], None]) -> None:
        self._names, self._patch = names, patch
        self._finding: set[str] = set()  # Another such finder may ask this one in its turn.
        for name in [each for each in names if each in sys.modules]:  # which a .pth file imported
            patch(name, sys.modules[name])
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._names or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in sys.meta_path)), None)
        finally:
            self._finding.discard(name)
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def run_and_patch(module: ModuleType) -> None:
                run(module)
                self._patch(name, module)

            spec.loader.exec_module = run_and_patch  # type: ignore[method-assign]
        return spec
