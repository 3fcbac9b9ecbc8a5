"""Change transformers' Trainer as soon as it is imported. Importing it for that would cost a plain loop seconds."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_TRAINER_MODULE = "transformers.trainer"
_changes: list[Callable[[Any], None]] = []


def change_trainer(change: Callable[[Any], None]) -> None:
    """Call `change` once with the Trainer class: now, or else when it is imported."""
    if change in _changes:
        return
    if _TRAINER_MODULE in sys.modules:
        change(sys.modules[_TRAINER_MODULE].Trainer)
    elif _TrainerFinder not in sys.meta_path:
        # Just before the finder that it stands in for, so that other import hooks still see the module.
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _TrainerFinder)
    _changes.append(change)


class _TrainerFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == _TRAINER_MODULE else None
        if spec and spec.origin:
            spec.loader = _TrainerLoader(name, spec.origin)
        return spec


class _TrainerLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for change in _changes:
            change(module.Trainer)
