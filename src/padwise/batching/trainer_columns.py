"""Make transformers' Trainer keep the columns that a padwise collator reads.

Trainer removes each column that the model's `forward` does not name, before its collator sees a row. A collator cannot
tell that a loss mask or a packed row's lengths are gone, and Trainer offers it no hook. So Trainer's two methods that
remove columns are wrapped. They behave as before for a trainer with any other collator.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import FunctionType, MethodType, ModuleType
from typing import Any

from padwise.batching.sequences import COLUMNS_FOR_COLLATOR
from padwise.errors import PadwiseError

_TRAINER_MODULE = "transformers.trainer"
_REMOVING_METHODS = ("_remove_unused_columns", "_get_collator_with_removed_columns")
_MOST_WRAPPERS = 3


class KeepsItsColumns:
    """The base of a collator for which Trainer keeps the columns. Making or unpickling one arranges that."""

    def __init__(self) -> None:
        if _TRAINER_MODULE in sys.modules:
            _wrap_trainer(sys.modules[_TRAINER_MODULE])
        elif _TrainerFinder not in sys.meta_path:  # importing it here would cost a plain loop several seconds
            # Just before the finder that it stands in for, so that other import hooks still see the module.
            sys.meta_path.insert(sys.meta_path.index(PathFinder), _TrainerFinder)

    def __setstate__(self, state: dict[str, Any]) -> None:
        KeepsItsColumns.__init__(self)
        vars(self).update(state)


class _TrainerFinder:
    """Finds Trainer's module as Python would, and wraps its methods once it is imported."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == _TRAINER_MODULE else None
        if spec and spec.origin:
            spec.loader = _TrainerLoader(name, spec.origin)
        return spec


class _TrainerLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _wrap_trainer(module)


def _wrap_trainer(module: ModuleType) -> None:
    if vars(module.Trainer).get("_keeps_padwise_columns"):
        return
    for name in _REMOVING_METHODS:
        if not hasattr(module.Trainer, name):
            raise PadwiseError(
                f"This transformers has no Trainer.{name}, so Trainer could remove a loss mask before Collator sees "
                "it. Upgrade padwise, or install an earlier transformers."
            )
        setattr(module.Trainer, name, _keeping_columns(getattr(module.Trainer, name)))
    module.Trainer._keeps_padwise_columns = True


def _keeping_columns(remove: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(remove)
    def remove_others(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if not _reaches_collator(trainer.data_collator, _MOST_WRAPPERS):
            return remove(trainer, *args, **kwargs)
        trainer._set_signature_columns_if_needed()
        usual = trainer._signature_columns
        trainer._signature_columns = list(dict.fromkeys([*usual, *COLUMNS_FOR_COLLATOR]))
        try:
            return remove(trainer, *args, **kwargs)
        finally:
            trainer._signature_columns = usual

    return remove_others


def _reaches_collator(collate: object, depth: int) -> bool:
    """Tell whether `collate` is a padwise collator, or a function or an object of the user's around one."""
    if isinstance(collate, KeepsItsColumns):
        return True
    return depth > 0 and any(_reaches_collator(each, depth - 1) for each in _held_by(collate) if callable(each))


def _held_by(collate: object) -> Iterable[object]:
    if isinstance(collate, partial):
        return [collate.func, *collate.args, *collate.keywords.values()]
    if isinstance(collate, MethodType):
        return [collate.__func__, collate.__self__, *_held_by(collate.__self__)]
    if isinstance(collate, FunctionType):
        try:
            names = inspect.getclosurevars(collate)
        except ValueError:  # one of its variables is not set yet
            return []
        return [*names.nonlocals.values(), *names.globals.values(), *(collate.__defaults__ or ())]
    return [] if isinstance(collate, type) else list(getattr(collate, "__dict__", {}).values())
