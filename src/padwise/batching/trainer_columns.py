"""Make transformers' Trainer keep the columns that a padwise collator reads.

Trainer removes each column that the model's `forward` does not name, before its collator sees a row. A collator cannot
tell that a loss mask or a packed row's lengths are gone, and Trainer offers it no hook. So Trainer's two methods that
remove columns are wrapped. They behave as before for a trainer with any other collator.
"""

import inspect
from collections.abc import Callable, Iterable
from functools import partial, wraps
from types import FunctionType, MethodType
from typing import Any

from padwise.batching.sequences import COLUMNS_FOR_COLLATOR
from padwise.batching.trainer_import import change_trainer
from padwise.errors import PadwiseError

_REMOVING_METHODS = ("_remove_unused_columns", "_get_collator_with_removed_columns")
_WHOLE_BATCH_INPUTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_MOST_WRAPPERS = 3


class KeepsItsColumns:
    """The base of a collator for which Trainer keeps the columns. Making or unpickling one arranges that."""

    def __init__(self) -> None:
        change_trainer(_wrap_trainer)

    def __setstate__(self, state: dict[str, Any]) -> None:
        KeepsItsColumns.__init__(self)
        vars(self).update(state)


def _wrap_trainer(trainer_class: Any) -> None:
    for name in _REMOVING_METHODS:
        if not hasattr(trainer_class, name):
            raise PadwiseError(
                f"This transformers has no Trainer.{name}, so Trainer could remove a loss mask before Collator sees "
                "it. Upgrade padwise, or install an earlier transformers."
            )
        setattr(trainer_class, name, _keeping_columns(getattr(trainer_class, name)))


def _keeping_columns(remove: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(remove)
    def remove_others(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if not _reaches_collator(trainer.data_collator, _MOST_WRAPPERS):
            return remove(trainer, *args, **kwargs)
        trainer._set_signature_columns_if_needed()
        usual = trainer._signature_columns
        trainer._signature_columns = list(dict.fromkeys([*usual, *COLUMNS_FOR_COLLATOR]))
        try:
            kept = remove(trainer, *args, **kwargs)
        finally:
            trainer._signature_columns = usual
        # One method returns a data set. The other, which is used for streams, returns a collator.
        return partial(_with_only_rows, kept) if callable(kept) else kept

    return remove_others


def _with_only_rows(collate: Callable[[Any], Any], examples: Any) -> Any:
    """Leave a packed batch's boundaries to its positions, since accelerate cuts each array of a stream into rows."""
    batch = collate(examples)
    if not isinstance(batch, dict) or "position_ids" not in batch:
        return batch
    return {name: value for name, value in batch.items() if name not in _WHOLE_BATCH_INPUTS}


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
