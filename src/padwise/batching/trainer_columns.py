"""Make transformers' Trainer keep the columns that a padwise collator reads.

Trainer removes each column that the model's `forward` does not name, before its collator sees a row. A collator cannot
tell that a loss mask or a packed row's lengths are gone, and Trainer offers it no hook. So Trainer's two private
methods that remove columns are wrapped. They behave as before for a trainer with any other collator.
"""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, wraps
from types import CodeType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from padwise.batch_keys import BATCH_LAYOUT, FOR_COLLATOR
from padwise.batching.trainer_import import change_trainer
from padwise.errors import PadwiseError

_REMOVING_METHODS = ("_remove_unused_columns", "_get_collator_with_removed_columns")
_MOST_WRAPPERS = 3
_MOST_LOOKUPS = 3
_MOST_ITEMS = 32  # a longer list or dict holds data, and not collators


class KeepsItsColumns:
    """The base of a collator for which Trainer keeps the columns. Making or unpickling one arranges that."""

    def __init__(self) -> None:
        _require_no_batch_in_progress()
        change_trainer(_wrap_trainer)

    def __setstate__(self, state: dict[str, Any]) -> None:
        KeepsItsColumns.__init__(self)
        vars(self).update(state)


def _require_no_batch_in_progress() -> None:
    """Refuse a collator that is made for each batch, since Trainer has removed the columns by then."""
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    is_fetching = any(frame.f_globals.get("__name__") == "torch.utils.data._utils.fetch" for frame in frames)
    callers = (frame.f_locals.get("self") for frame in frames if is_fetching)
    if any(getattr(getattr(caller, "args", None), "remove_unused_columns", False) for caller in callers):
        raise PadwiseError(
            "This Collator is being made for one batch, after Trainer has removed columns such as a loss mask. Make it "
            "once, before the training, and call it in your function."
        )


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
        trainer._signature_columns = list(dict.fromkeys([*usual, *FOR_COLLATOR]))
        try:
            kept = remove(trainer, *args, **kwargs)
        finally:
            trainer._signature_columns = usual
        # One method returns a data set. The other, which is used for streams, returns a collator.
        if not callable(kept):
            return kept
        is_evaluating = str(kwargs.get("description")).lower() in ("evaluation", "test")
        if is_evaluating and isinstance(trainer.data_collator, KeepsItsColumns):
            kept = partial(_one_example_an_item, kept)
        return partial(_with_only_rows, kept)

    return remove_others


def _one_example_an_item(collate: Callable[[Any], Any], examples: Any) -> Any:
    if any(isinstance(each, list | tuple) and len(each) > 1 for each in examples):
        raise PadwiseError(
            "An item of this evaluation set is a list of examples. Trainer keeps one prediction for each item, and "
            "would drop the rest. Flatten the set: [example for chat in chats for example in chat]."
        )
    return collate(examples)


def _with_only_rows(collate: Callable[[Any], Any], examples: Any) -> Any:
    """Leave a packed batch's boundaries to its positions, since accelerate cuts each array of a stream into rows."""
    batch = collate(examples)
    if not isinstance(batch, dict) or "position_ids" not in batch:
        return batch
    return {name: value for name, value in batch.items() if name not in BATCH_LAYOUT}


def _reaches_collator(collate: object, depth: int) -> bool:
    """Tell whether `collate` is a padwise collator, or a function or an object of the user's around one."""
    if issubclass(collate if isinstance(collate, type) else type(collate), KeepsItsColumns):
        return True
    return depth > 0 and any(_reaches_collator(each, depth - 1) for each in _held_by(collate) if callable(each))


def _held_by(collate: object) -> list[object]:
    """Return the values that a call of `collate` can use."""
    if isinstance(collate, partial):
        return _with_members([collate.func, *collate.args, *collate.keywords.values()], _names_in(collate.func))
    if isinstance(collate, MethodType):
        owner = collate.__self__
        return [collate.__func__, *_with_members([owner, *getattr(owner, "__dict__", {}).values()], _names_in(collate))]
    if isinstance(collate, FunctionType):
        names = _names_in(collate)
        values = [*map(collate.__globals__.get, names), *(collate.__defaults__ or ())]
        values += (collate.__kwdefaults__ or {}).values()
        for cell in collate.__closure__ or ():
            with suppress(ValueError):  # the variable is not set yet
                values.append(cell.cell_contents)
        return _with_members(values, names)
    if isinstance(collate, type) or not callable(collate):
        return []
    return _held_by(MethodType(type(collate).__call__, collate))


def _names_in(function: object) -> set[str]:
    """Return the globals and the attributes that a function's code names, with those of its comprehensions."""
    names: set[str] = set()
    codes = [getattr(function, "__code__", None)]
    for code in codes:
        if isinstance(code, CodeType):
            names.update(code.co_names)
            codes += code.co_consts
    return names


def _with_members(values: list[object], names: set[str]) -> list[object]:
    """Add what code can take out of the values, as by `self.parts["train"]`. No property is run."""
    found = {id(value): value for value in values}
    for _ in range(_MOST_LOOKUPS):
        members = [member for value in values for member in _members(value, names) if id(member) not in found]
        values = list({id(member): member for member in members}.values())
        found |= {id(value): value for value in values}
    return list(found.values())


def _members(value: object, names: set[str]) -> Iterator[object]:
    if isinstance(value, dict | list | tuple) and len(value) <= _MOST_ITEMS:
        yield from value.values() if isinstance(value, dict) else value
    for name in names:
        member = inspect.getattr_static(value, name, None)
        if isinstance(member, MemberDescriptorType):  # a slot
            member = getattr(value, name, None)
        yield getattr(member, "__func__", None) if isinstance(member, staticmethod | classmethod) else member
