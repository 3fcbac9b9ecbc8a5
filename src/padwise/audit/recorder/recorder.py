"""Write a script's first training batches to a folder, with its model's configs and its tokenizer."""

from __future__ import annotations

import copy
import gc
import json
import os
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from ...batch_keys import IGNORE_INDEX
from .calls import (
    core_of,
    execution_of,
    is_adapter,
    is_causal,
    is_training_call,
    language_model_around,
    named_inputs,
    plain_batch,
)
from .generated import GeneratedRows
from .gradients import NOT_ON_TOKENS, is_made_from, loss_from_hidden_states, loss_from_logits
from .notes import MODEL, RECORD, STOPPED, TRAINED
from .rows import frozen_rows, tables_of
from .settings import is_padwise_calling, settings_of, tokenizer_of, trainer_on_stack, trains_on_samples

_CALLS_PER_BATCH = 4
_ENGINES = {"vllm", "sglang"}  # which write samples where the recorder cannot see it


@dataclass
class _Call:
    model: Any
    trainer: Any
    inputs: Mapping[str, Any]
    batch: dict[str, Any]  # as it is recorded
    has_head: bool = False  # the script applied the model's head to the result

    @property
    def caller(self) -> tuple[int, int]:
        return id(self.model), id(self.trainer)


class Recorder:
    def __init__(self, folder: Path, batches: int) -> None:
        self._root, self._wanted = folder, batches
        self._calls = threading.local()
        self._model: Any = None
        self._tokenizer: Any = None
        self._caller = 0, 0
        self._record: dict[str, Any] = {"batches": [], "trained": []}
        self._moved: dict[int, list[Any]] = {}  # for an embedding weight and each of its axes: what had a gradient
        self._optimized: set[int] = set()
        self._steps = 0
        self._may_have_sampled = False
        self.generated = GeneratedRows()

    @property
    def has_started(self) -> bool:
        return self._model is not None

    @property
    def has_updated(self) -> bool:
        """Whether this process would have changed a weight by now. A worker that was forked from it has not."""
        return self._steps > 0 and (self._root / str(os.getpid()) / TRAINED).exists()

    @property
    def _folder(self) -> Path:
        (folder := self._root / str(os.getpid())).mkdir(exist_ok=True)
        return folder

    def call(self, model: Any, run: Callable[[], Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """Run and record a call. Only the outermost model counts, since a language model calls its backbone."""
        if getattr(self._calls, "is_inside", False):
            return run()
        inputs = named_inputs(model, args, kwargs)
        is_training = inputs.get("input_ids") is not None and is_training_call(model) and not is_padwise_calling()
        call = self._before(model, inputs) if is_training else None
        self._may_have_sampled |= not is_training
        self._calls.is_inside = True
        try:
            outputs = run()
        finally:
            self._calls.is_inside = False
        if call is not None:
            with self._reporting_failure():
                self._watch(call, outputs)
        return outputs

    def instead_of_update(self, optimizer: Any) -> None:
        if not self.has_started:
            self.stop("it took an optimizer step without giving input_ids to a transformers model that it trains")
        self._optimized.update(id(weight) for group in optimizer.param_groups for weight in group["params"])
        self._steps += 1
        if len(self._record["trained"]) >= self._wanted or self._steps >= _CALLS_PER_BATCH * self._wanted:
            self.stop()

    def at_exit(self) -> None:
        """Finish the record, and note a failure. A script's status can be lost, as in `python train.py | tee log`."""
        if self.has_started:
            self.finish()
            if (error := getattr(sys, "last_value", None)) is not None:
                _write(self._folder / STOPPED, f"it failed with {type(error).__name__}")

    def stop(self, failure: str = "") -> NoReturn:
        """Finish the record, and wait for padwise to end the process, so that no handler of the script's runs."""
        self.finish()
        sys.stdout.flush()
        sys.stderr.flush()
        _write(self._folder / STOPPED, failure)
        try:
            while True:
                time.sleep(60)
        finally:
            os._exit(1)

    def finish(self) -> None:
        import numpy as np

        if (model := self._model) is None:
            return
        self._model = None
        with self._reporting_failure():
            frozen = frozen_rows(model, self._tokenizer, self._moves(model)) if self._record["trained"] else {}
            for name, table in frozen.items():
                np.save(self._folder / name, table["rows"])
            self._record["frozen"] = {name: table["ids"] for name, table in frozen.items()}
            self._save()

    def _before(self, model: Any, inputs: Mapping[str, Any]) -> _Call:
        batches, trained = self._record["batches"], self._record["trained"]
        # A step may call the model more than once before its backward pass.
        is_full = len(batches) - min(trained, default=0) >= _CALLS_PER_BATCH * self._wanted
        if len(trained) >= self._wanted or (trained and is_full):
            self.stop()
        with self._reporting_failure():
            if is_full:  # as when a script evaluates first, and leaves gradients on
                del batches[0]
            call = _Call(model, trainer_on_stack(), inputs, batch := plain_batch(inputs))
            if not self._follows(call):
                self._start(call)
            batches.append(batch)
            special = getattr(self._tokenizer, "all_special_ids", ())
            if self._record["is_sampled"] or self.generated.cover(batch, set(special)):
                batch["is_sampled"] = True
            elif call.trainer or not (self._may_have_sampled or sys.modules.keys() & _ENGINES):
                batch["is_sampled"] = False
            if self._record["is_sampled"] and isinstance(kept := inputs.get("logits_to_keep"), int) and kept:
                width = inputs["input_ids"].shape[1]
                batch.setdefault(
                    "completion_mask", [[int(at > width - kept) for at in range(width)]] * len(batch["input_ids"])
                )
            self._save()
        return call

    def _follows(self, call: _Call) -> bool:
        """Say whether a call belongs to the training that is recorded.

        The first backward pass settles that. Before it, a script may try its model out and wrap it, or call a teacher.
        """
        return self.has_started and (call.caller == self._caller or bool(self._record["trained"]))

    def _start(self, call: _Call) -> None:
        called, trainer, ids = call.model, call.trainer, call.inputs["input_ids"]
        self._caller = call.caller
        self._record["batches"].clear()
        is_trainers = trainer and hasattr(trainer.model, "config") and any(m is called for m in trainer.model.modules())
        self._model = model = trainer.model if is_trainers else language_model_around(called)
        core = core_of(model)
        self._tokenizer = tokenizer_of(trainer) or _tokenizer_in_memory(core, int(ids.max()))
        config, origin = copy.deepcopy(core.config), str(core.config.name_or_path)
        if core.base_model is not core:
            config.architectures = [type(core).__name__]
        shutil.rmtree(folder := self._folder / MODEL, ignore_errors=True)
        folder.mkdir()
        config.to_json_file(folder / "config.json", use_diff=False)
        if getattr(core, "generation_config", None) is not None:
            core.generation_config.to_json_file(folder / "generation_config.json")
        if self._tokenizer is not None:
            self._tokenizer.save_pretrained(folder)
        self._record.update(
            name=origin or type(core).__name__,
            origin=str(Path(origin).resolve()) if origin and Path(origin).exists() else origin,
            is_adapter=is_adapter(model),
            is_sampled=trains_on_samples(trainer),
            execution=execution_of(model),
            settings=trainer and settings_of(trainer),
        )
        embedding = {id(weight) for table in tables_of(model).values() for weight in table.parameters()}
        for weight in model.parameters():
            if weight.requires_grad:
                weight.register_hook(self._taking(id(weight), is_embedding=id(weight) in embedding))

    def _taking(self, key: int, *, is_embedding: bool) -> Callable[[Any], Any]:
        """Make a hook that zeroes a weight's gradient, so that no loop can update it, with an optimizer or without."""

        def hook(gradient: Any) -> Any:
            if is_embedding and gradient.ndim == 2 and not gradient.is_sparse:
                moved = [(gradient != 0).any(1 - axis) for axis in (0, 1)]
                self._moved[key] = [a | b for a, b in zip(moved, self._moved.get(key, moved))]  # noqa: B905
            return gradient.clone().zero_()

        return hook

    def _moves(self, model: Any) -> Callable[[Any, int], Any]:
        import torch

        # Only a token that stands before a trained one is owed a gradient.
        owed: set[int] = set()
        for batch in (self._record["batches"][index] for index in self._record["trained"]):
            for ids, labels in zip(batch["input_ids"], batch.get("labels") or batch.get("shift_labels") or ()):  # noqa: B905
                if isinstance(labels, list) and len(labels) == len(ids):
                    trained = [at for at, label in enumerate(labels) if label != IGNORE_INDEX]
                    owed.update(ids[at - 1] for at in trained if at)
        sees_weights = any(id(weight) in self._optimized for weight in model.parameters())
        has_gradient = any(each[0].any() for each in self._moved.values())

        def moves(weight: Any, axis: int) -> Any:
            flags = torch.full([weight.shape[axis]], not sees_weights or id(weight) in self._optimized)
            if has_gradient and id(weight) in self._moved:
                ids = [each for each in owed if 0 <= each < len(flags)]
                flags[ids] &= self._moved[id(weight)][axis].cpu()[ids]
            return flags

        return moves

    def _watch(self, call: _Call, outputs: Any) -> None:
        """Note the backward pass, at whichever output it reaches first. That is the model's own loss, if it is used."""
        named = dict(outputs.items() if isinstance(outputs, Mapping) else enumerate(outputs))
        if isinstance(layers := named.get("hidden_states"), tuple):  # which a head of the script's own reads
            named.update({f"layer {number - len(layers)}": each for number, each in enumerate(layers)})
        for name, value in named.items():
            if getattr(value, "requires_grad", False):
                hidden = value.detach() if name in ("last_hidden_state", "layer -1") else None
                value.register_hook(partial(self._on_gradient, call, name, hidden))
        if "last_hidden_state" in named and is_causal(core := core_of(self._model)):
            self._watch_head(call, named["last_hidden_state"], core.get_output_embeddings())

    def _watch_head(self, call: _Call, hidden: Any, head: Any) -> None:
        """Watch the head, which a script that has called the backbone may apply next."""

        def hook(_: Any, args: tuple[Any, ...], logits: Any) -> None:
            if not args or not is_made_from(args[0], hidden):
                return
            handle.remove()
            call.has_head = True
            if logits.requires_grad and logits.shape[:-1] == call.inputs["input_ids"].shape:
                logits.register_hook(partial(self._on_gradient, call, "logits", None))

        if head is not None:
            handle = head.register_forward_hook(hook)

    def _on_gradient(self, call: _Call, name: object, hidden: Any, gradient: Any) -> None:
        if not self.has_started or gradient is None:
            return
        with self._reporting_failure():
            batches, trained = self._record["batches"], self._record["trained"]
            if not self._follows(call):
                self._start(call)
                batches.append(call.batch)
            index = next((at for at, batch in enumerate(batches) if batch is call.batch), None)
            if index is not None and index not in trained:
                trained.append(index)
                call.batch.update(self._targets(call, name, hidden, gradient))
                self._save()
                if len(trained) == 1:
                    (self._folder / TRAINED).touch()

    def _targets(self, call: _Call, name: object, hidden: Any, gradient: Any) -> dict[str, Any]:
        """Read from the gradient what a script's own loss trains. `hidden` is given only for the last layer."""
        core = core_of(self._model)
        if self._record["is_sampled"]:
            return NOT_ON_TOKENS
        if name == "logits" or (name == 0 and is_causal(core)):
            return loss_from_logits(gradient, call.inputs, is_causal=is_causal(core))
        if hidden is None or not is_causal(core):
            return NOT_ON_TOKENS
        # A trainer that calls the backbone fuses the head into its loss.
        feeds_head = name == "last_hidden_state" and bool(call.has_head or call.trainer)
        return loss_from_hidden_states(
            gradient, call.inputs, hidden, core.get_output_embeddings(), feeds_head=feeds_head
        )

    def _save(self) -> None:
        _write(self._folder / RECORD, json.dumps(self._record))

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        """Report a fault of the recorder's as such, so that it does not look like one of the script's."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self._model = None
            self.stop(f"padwise could not record it ({type(error).__name__}: {error})")


def _tokenizer_in_memory(model: Any, highest_id: int) -> Any:
    """Find the likeliest tokenizer: it knows the batch's ids, is from the model's own files, and was changed most."""
    kind = sys.modules["transformers"].PreTrainedTokenizerBase
    found = [each for each in gc.get_objects() if issubclass(type(each), kind)]

    def fit(tokenizer: Any) -> tuple[object, ...]:
        is_own = tokenizer.name_or_path == model.config.name_or_path
        return len(tokenizer) > highest_id, is_own, tokenizer.pad_token is not None, len(tokenizer)

    return max(found, key=fit, default=None)


def _write(path: Path, text: str) -> None:
    """Write a file whole or not at all, since the process can be ended at any time."""
    (draft := path.with_suffix(".draft")).write_text(text, "utf-8")
    draft.replace(path)
