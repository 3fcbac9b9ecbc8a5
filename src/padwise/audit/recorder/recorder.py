"""Keep a record of each model that a script calls, and end the script once its first batches are in them."""

from __future__ import annotations

import json
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from .callers import intentions
from .calls import core_of, is_transformers_model, loaded_models, model_around
from .generated import GeneratedRows
from .loaders import Collated, Loaders, collated_sample
from .model_record import ModelRecord
from .notes import EXPECTS_TRAINING, SAMPLES, SOURCES, STOPPED, TRAINED, note_held_back, write_whole
from .samples import append_samples
from .settings import source_rows, tokenizer_of
from .texts import TokenizerCalls
from .vocabularies import MadeIds

if TYPE_CHECKING:
    from .watching.call import Call

CALLS_PER_BATCH = 4  # A step may call its model more than once before its backward pass.
_MOST_MODELS = 8
_ENGINES = {"vllm", "sglang"}  # which write samples where the recorder cannot see it


class Recorder:
    def __init__(self, folder: Path, batches: int, rows: int) -> None:
        self._root, self.wanted, self.rows = folder, batches, rows
        self._records: dict[int, ModelRecord] = {}
        self._optimized: set[int] = set()
        self._steps = self._calls_since_training = 0
        self._intentions: set[str] | None = None
        self._loaded: list[Any] = []
        self._loader: tuple[Collated, dict[str, Any]] | None = None  # with the first trained batch that it gave
        self._process = os.getpid()  # of the records. A worker that is forked from it has copies of them
        self.has_optimizer = self.may_have_sampled = self.is_finished = False
        self.generated, self.loaders = GeneratedRows(), Loaders()
        self.texts, self.made_ids = TokenizerCalls(rows), MadeIds()
        # The watcher of the models sets these, once there is one.
        self.settle: Callable[[], None] = lambda: None
        self.on_decoding: Callable[[Any], None] = lambda _: None

    @property
    def has_trained(self) -> bool:
        return self._process == os.getpid() and any(each.batches_for("train") for each in self._records.values())

    @property
    def has_updated(self) -> bool:
        """Whether this process would have changed a weight by now."""
        return self._steps > 0 and self.has_trained

    @property
    def expects_training(self) -> bool:
        return self.has_optimizer or self.has_trained or "training" in self._script_intentions()

    @property
    def _folder(self) -> Path:
        (folder := self._root / str(os.getpid())).mkdir(exist_ok=True)
        return folder

    def find(self, model: Any) -> ModelRecord | None:
        return self._records.get(id(model)) or self._records.get(id(core_of(model)))

    def record_for(self, call: Call, trainer: Any, *, can_train: bool) -> ModelRecord | None:
        """Give the record that a call belongs in, and start it or bring it up to date."""
        record = self.find(call.model)
        if record is None:
            if len(self._records) >= _MOST_MODELS and not can_train:
                return None
            self._process, whole = os.getpid(), model_around(call.model)
            record = self.find(whole) or ModelRecord(self._folder / str(len(self._records)), self.wanted)
            self._records.update({id(core_of(each) or each): record for each in (whole, call.model)})
            record.model = record.model or whole
        # Before its first backward pass, a script may try its model out, wrap it, or give it to a trainer.
        caller = [id(call.model), id(trainer)] if can_train else None
        if not record.facts or (caller and caller != record.facts["caller"] and not record.batches_for("train")):
            held = getattr(trainer, "model", None)
            is_trainers = hasattr(held, "config") and any(each is call.model for each in held.modules())  # type: ignore[union-attr]
            is_backbone = is_transformers_model(call.model) and call.model is not core_of(record.model)
            model = held if is_trainers else record.model if is_backbone else call.model
            origin = str(getattr(getattr(core_of(model), "config", None), "name_or_path", ""))
            tokenizer = self.made_ids.likeliest(call.ids, preferred=tokenizer_of(trainer), origin=origin)
            record.describe(model, call, tokenizer, trainer if can_train or is_trainers else None, self.rows)
            record.facts["caller"] = caller
            if not self.has_trained and self.expects_training:
                (self._folder / EXPECTS_TRAINING).touch()
        if can_train:
            record.guard_weights()
        return record

    def forget(self, model: Any) -> None:
        """Drop the record of a module that has turned out to be only a part of a model."""
        if record := self._records.get(id(model)):
            record.batches.clear()
            record.save()

    def mark_samples(self, call: Call, record: ModelRecord) -> None:
        """Note what the trainer and the script show of whether the model itself wrote what a batch trains."""
        if record.facts["is_sampled"]:
            call.seen["is_sampled"] = True
        elif record.trainer or not (self.may_have_sampled or sys.modules.keys() & _ENGINES):
            call.seen["is_sampled"] = False
        if record.facts["is_sampled"] and isinstance(kept := call.inputs.get("logits_to_keep"), int) and kept:
            rows, width = call.ids.shape
            call.batch.setdefault("completion_mask", [[int(at > width - kept) for at in range(width)]] * rows)

    def note_samples(self, samples: Iterable[Mapping[str, Any]]) -> None:
        self.may_have_sampled = True
        append_samples(self._folder / SAMPLES, samples)

    def note_trained(self, call: Call, record: ModelRecord) -> None:
        record.add(call.batch, "train")
        if self._loader is None and (source := self.loaders.source_of(call.batch["input_ids"])):
            self._loader = source, call.batch
        record.save()
        (self._folder / TRAINED).touch()

    def stop_if_enough(self, model: Any, use: str, *, can_train: bool) -> None:
        """End the script before a call that would add nothing, unless it has yet to show what it is for."""
        if self.has_trained:
            self._calls_since_training += can_train
            if self._has_all_batches() or self._calls_since_training > CALLS_PER_BATCH * self.wanted:
                self.stop()
        elif (record := self.find(model)) and record.is_full(use) and not self._expects_more():
            note_held_back(self._root, "running", "the rest of the script, which shows no sign of training")
            self.stop()

    def instead_of_update(self, optimizer: Any) -> None:
        self._optimized.update(id(weight) for group in optimizer.param_groups for weight in group["params"])
        self._steps += 1
        if self._has_all_batches() or self._steps >= CALLS_PER_BATCH * self.wanted:
            self.stop("" if self._records else "it trained a model that looks no ids up in an embedding")

    def at_exit(self) -> None:
        """Finish the records, and note a failure. A script's status can be lost, as in `python train.py | tee log`."""
        if self._records and self._process == os.getpid():
            self.finish()
            if (error := getattr(sys, "last_value", None)) is not None:
                write_whole(self._folder / STOPPED, f"it failed with {type(error).__name__}")

    def stop(self, failure: str = "") -> NoReturn:
        """Finish the records, and wait for padwise to end the process, so that no handler of the script's runs."""
        self.finish()
        sys.stdout.flush()
        sys.stderr.flush()
        write_whole(self._folder / STOPPED, failure)
        try:
            while True:
                time.sleep(60)
        finally:
            os._exit(1)

    def finish(self) -> None:
        if self.is_finished or self._process != os.getpid():
            return
        with self.reporting_failure():
            self.settle()
            self.is_finished = True
            for record in {id(each): each for each in self._records.values() if each.facts}.values():
                if record.batches_for("train"):
                    record.note_frozen_rows(self._optimized)
                elif self._steps and not self.has_trained:
                    is_optimized = any(id(weight) in self._optimized for weight in record.model.parameters())
                    record.facts["unseen_training"] = "this model" if is_optimized else "another model"
                record.save()
                write_whole(record.folder / SOURCES, json.dumps(self._sources_of(record)))

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """Report a fault of the recorder's as such, so that it does not look like one of the script's."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.is_finished = True
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            self.stop(f"padwise's recorder failed ({cause}). That is a fault of padwise's, and not of the script's")

    def _sources_of(self, record: ModelRecord) -> dict[str, Any]:
        sources = {"rows": source_rows(record.trainer, self.rows)} if record.trainer else {}
        if self._loader and record.holds(self._loader[1]):
            with self.texts.reading_data():
                sources["collated"] = collated_sample(*self._loader, self.rows)
        return {**sources, **self.texts.of(record.tokenizer)}

    def _has_all_batches(self) -> bool:
        return any(record.is_full("train") for record in self._records.values())

    def _script_intentions(self) -> set[str]:
        if self._intentions is None:
            self._intentions = intentions()
        return self._intentions

    def _expects_more(self) -> bool:
        """Say whether the script may go on to train, to generate, or to call another model."""
        if self.expects_training or not _is_whole_command():
            return True
        if "generation" in self._script_intentions() and not self.may_have_sampled:
            return True
        called = {id(module) for record in self._records.values() for module in record.model.modules()}
        self._loaded = self._loaded or loaded_models()
        return any(called.isdisjoint(map(id, each.modules())) for each in self._loaded)


def _is_whole_command() -> bool:
    """Say whether nothing can follow this process. A step of a shell script may be followed by one that trains."""
    return "LOCAL_RANK" in os.environ or os.getsid(0) == os.getpid()
