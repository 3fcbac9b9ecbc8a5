"""Unpad each model that a script makes, and write down what that saves.

This file is copied into the script's processes. It imports padwise itself only when the first model is there, and it
uses private names of transformers.
"""

from __future__ import annotations

import atexit
import hashlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from ...injection import AfterImport

SAVINGS, MESSAGES = "savings", "messages"  # folders, with a file for each process and for each line that was printed
_SECONDS_BETWEEN_WRITES = 2.0
_READERS_OF_PADS = ("diffusers", "pylate", "colbert")  # libraries that use a model's output where the mask is 0


def start(folder: str) -> None:
    models = _Models(Path(folder))
    patches = {
        "transformers.modeling_utils": models.hook_loading,
        "accelerate.accelerator": models.hook_preparing,
        "torch.nn.parallel.data_parallel": models.hook_data_parallel,
        "sentence_transformers.base.modules.transformer": models.hook_query_expansion,
    }
    AfterImport(patches.keys(), lambda name, module: patches[name](module))


class _Models:
    def __init__(self, folder: Path) -> None:
        self._folder, self._tally = folder, _Tally(folder / SAVINGS)
        self._within = threading.local()  # whether a model is being made or tested, and any other is a part of that
        self._attention_restorers: WeakKeyDictionary[Any, Callable[[], None]] = WeakKeyDictionary()

    def hook_loading(self, module: Any) -> None:
        base = module.PreTrainedModel
        for name in ("from_pretrained", "_from_config"):
            setattr(base, name, classmethod(self._unpadding_after(getattr(base, name).__func__)))
        own = vars(base).get("__init_subclass__")

        def hook_constructor(kind: Any, /, **options: Any) -> None:
            (own.__get__(None, kind) if own else super(base, kind).__init_subclass__)(**options)
            if "__init__" in vars(kind):
                kind.__init__ = self._unpadding_after(kind.__init__)

        base.__init_subclass__ = classmethod(hook_constructor)

    def hook_preparing(self, module: Any) -> None:
        for name in ("prepare", "prepare_model"):
            setattr(module.Accelerator, name, self._unpadding_before(getattr(module.Accelerator, name)))

    def hook_data_parallel(self, module: Any) -> None:
        make = module.DataParallel.__init__

        @wraps(make)
        def make_with_pads(wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
            make(wrapper, *args, **kwargs)
            self._give_pads_back(wrapper, "it runs under DataParallel. Launch with torchrun or accelerate")

        module.DataParallel.__init__ = make_with_pads

    def hook_query_expansion(self, module: Any) -> None:
        """ColBERT fills a query with tokens whose mask is 0, and scores their outputs."""
        if (setting := getattr(module.Transformer, "query_expansion", None)) is None:
            return

        def set_with_pads(encoder: Any, value: Any) -> None:
            setting.fset(encoder, value)
            if encoder.query_expansion and not encoder.query_expansion["attend"]:
                self._give_pads_back(encoder, "its query expansion reads them by design")

        module.Transformer.query_expansion = setting.setter(set_with_pads)

    def _unpadding_before(self, prepare: Callable[..., Any]) -> Callable[..., Any]:
        """Unpad again before a model is wrapped for training. The script may since have replaced its forward."""

        @wraps(prepare)
        def unpad_and_prepare(accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
            parallelism = getattr(accelerator, "parallelism_config", None)
            for each in (*args, *kwargs.values()):
                if any(getattr(parallelism, name, False) for name in ("cp_enabled", "sp_enabled")):
                    self._give_pads_back(each, "its sequences are split among ranks")
                elif found := _unpadding_in(each):
                    self._unpad(found.planner.model, found.planner.share_prefixes)
            return prepare(accelerator, *args, **kwargs)

        return unpad_and_prepare

    def _unpadding_after(self, make: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a constructor or a class's method that returns a model, perhaps as the first of a pair."""

        @wraps(make)
        def make_and_unpad(first: Any, /, *args: Any, **kwargs: Any) -> Any:
            if getattr(self._within, "is_busy", False):
                return make(first, *args, **kwargs)
            self._within.is_busy = True
            try:
                made = make(first, *args, **kwargs)
            finally:
                self._within.is_busy = False
            model = first if made is None else made[0] if isinstance(made, tuple) else made
            is_sketch = made is None and any(weight.is_meta for weight in model.parameters())  # as to count weights
            if not is_sketch:
                self._unpad(model)
            return made

        return make_and_unpad

    def _unpad(self, model: Any, share_prefixes: bool = True) -> None:
        name = type(model).__name__
        if library := next(filter(sys.modules.__contains__, _READERS_OF_PADS), None):
            return self._say(f"{name} keeps its pads, since this script uses {library}, which reads them by design.")
        self._within.is_busy = True
        try:
            from padwise.runtime.unpad.savings import observers
            from padwise.runtime.unpad.switch import unpad
            from padwise.transformers_compat import attention_restorer

            self._attention_restorers.setdefault(model, attention_restorer(model))
            unpad(model, share_prefixes)
            if self._count not in observers:
                observers.append(self._count)
        except ImportError as error:
            self._say(f"{name} keeps its pads, since {sys.executable} cannot import padwise with torch ({error}).")
        except Exception as error:  # The script must run as it did.
            reason = str(error).partition(". The model is unchanged")[0].splitlines()[:1] or [type(error).__name__]
            self._say(f"{name} keeps its pads. {reason[0].rstrip('.')}.")
        finally:
            self._within.is_busy = False
        return None

    def _give_pads_back(self, wrapper: Any, reason: str) -> None:
        """Make each unpadded model inside a module run as it did."""
        while unpadding := _unpadding_in(wrapper):
            from padwise.runtime.unpad.wrapping import unwrap
            from padwise.transformers_compat import plain_attention_name

            unwrap(model := unpadding.planner.model)
            if restore_attention := self._attention_restorers.pop(model, None):
                restore_attention()
            else:  # a deep copy
                model.config._attn_implementation = plain_attention_name(model)
            self._say(f"{type(model).__name__} keeps its pads, since {reason}.")

    def _count(self, name: str, savings: Any) -> None:
        if not getattr(self._within, "is_busy", False):  # as it is in a self-test
            self._tally.add(name, [savings.slots, savings.real_tokens, savings.computed_tokens])

    def _say(self, line: str) -> None:
        """Print a line once, however many models and ranks it holds for."""
        with suppress(OSError):
            (self._folder / MESSAGES / hashlib.sha256(line.encode()).hexdigest()).touch(exist_ok=False)
            print(f"padwise: {line}", file=sys.stderr, flush=True)


def _unpadding_in(value: Any) -> Any:
    module = sys.modules.get("padwise.runtime.unpad.unpadding")
    return module.unpadding_of(value) if module and isinstance(value, sys.modules["torch"].nn.Module) else None


class _Tally:
    """One process's totals for each class of model. They are written as it goes, since it may be killed."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._written = folder, 0.0
        self._totals: dict[str, list[int]] = {}
        atexit.register(self._write)
        os.register_at_fork(after_in_child=self._totals.clear)

    def add(self, name: str, counts: list[int]) -> None:
        totals = self._totals.setdefault(name, [0] * len(counts))
        for index, count in enumerate(counts):
            totals[index] += count
        if time.monotonic() > self._written + _SECONDS_BETWEEN_WRITES:
            self._write()

    def _write(self) -> None:
        self._written = time.monotonic()
        with suppress(OSError):  # The command may have left this process running, and its folder is then gone.
            if self._totals:
                draft = self._folder / f"{os.getpid()}.draft"
                draft.write_text(json.dumps(self._totals), "utf-8")
                draft.replace(draft.with_suffix(".json"))
