"""One model's calls, written to a folder with its configs and its tokenizer."""

from __future__ import annotations

import copy
import json
import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...batch_keys import IGNORE_INDEX
from .calls import core_of, execution_of, is_adapter
from .notes import MODEL, RECORD, write_whole
from .settings import settings_of, trains_on_samples
from .vocabularies import save_processor, save_tokenizer

if TYPE_CHECKING:
    from .watching.call import Call


class ModelRecord:
    def __init__(self, folder: Path, wanted: int) -> None:
        self.folder, self._wanted = folder, wanted
        self.model: Any = None  # with its wrappers
        self.tokenizer: Any = None
        self.trainer: Any = None
        self.batches: list[dict[str, Any]] = []
        self.facts: dict[str, Any] = {}
        self.is_time_first: bool | None = None
        self.reruns: Counter[object] = Counter()
        self._moved: dict[int, list[Any]] = {}  # for an embedding weight and each of its axes: what had a gradient
        self._guarded: set[int] = set()

    def batches_for(self, use: str) -> list[dict[str, Any]]:
        """List the batches that the script was seen to "train" on, "generate" from, or only "run"."""
        return [batch for batch in self.batches if batch["seen"]["use"] == use]

    def holds(self, batch: dict[str, Any]) -> bool:
        return any(each is batch for each in self.batches)

    def is_full(self, use: str) -> bool:
        return len(self.batches_for(use)) >= self._wanted

    def drop(self, batch: dict[str, Any]) -> None:
        self.batches = [each for each in self.batches if each is not batch]

    def add(self, batch: dict[str, Any], use: str) -> None:
        """Keep a batch if there is room. The latest is kept in any case, since a crash may be its doing."""
        self.drop(batch)
        if not self.is_full(use):
            self.batches.append(batch)
        batch["seen"]["use"] = use
        self.facts["latest"] = batch

    def describe(self, model: Any, call: Call, tokenizer: Any, trainer: Any, rows: int) -> None:
        """Write down what the model is. That is done again when the script trains it, perhaps in a new wrapper."""
        from .watching.rows import sample_row

        self.model, self.tokenizer, self.trainer = model, tokenizer, trainer
        shutil.rmtree(folder := self.folder / MODEL, ignore_errors=True)
        folder.mkdir(parents=True)
        core, origin = core_of(model), ""
        if core is not None:
            config, origin = copy.deepcopy(core.config), str(core.config.name_or_path)
            if core.base_model is not core:
                config.architectures = [type(core).__name__]
            config.to_json_file(folder / "config.json", use_diff=False)
            if getattr(core, "generation_config", None) is not None:
                core.generation_config.to_json_file(folder / "generation_config.json")
        elif call.lookup is not None:
            config = {"vocab_size": len(call.lookup.table), "pad_token_id": call.lookup.pad_id}
            (folder / "config.json").write_text(json.dumps(config), "utf-8")
        if tokenizer is not None:
            save_tokenizer(tokenizer, folder)
            save_processor(tokenizer, folder)
        self.facts.update(
            name=origin or type(model if core is None else core).__name__,
            kind=type(model if core is None else core).__name__,
            origin=str(Path(origin).resolve()) if origin and Path(origin).exists() else origin,
            is_plain=core is None,
            is_language_model=call.has_logits or (core is not None and core.can_generate()),
            is_adapter=is_adapter(model),
            is_sampled=trains_on_samples(trainer),
            execution=execution_of(model),
            sample_row=sample_row(model),
            settings=trainer and settings_of(trainer, rows),
        )

    def guard_weights(self) -> None:
        """Zero each weight's gradient, so that no loop can update it, with an optimizer or without."""
        from .watching.rows import tables_of

        embedding = {id(weight) for table in tables_of(self.model).values() for weight in table.parameters()}
        for weight in self.model.parameters():
            if weight.requires_grad and id(weight) not in self._guarded:
                self._guarded.add(id(weight))
                weight.register_hook(self._taking(id(weight), is_embedding=id(weight) in embedding))

    def note_frozen_rows(self, optimized: set[int]) -> None:
        import numpy as np

        from .watching.rows import frozen_rows

        frozen = frozen_rows(self.model, self.tokenizer, self._moves(optimized))
        for name, table in frozen.items():
            np.save(self.folder / name, table["rows"])
        self.facts["frozen"] = {name: table["ids"] for name, table in frozen.items()}

    def save(self) -> None:
        write_whole(self.folder / RECORD, json.dumps({**self.facts, "batches": self.batches}))

    def _taking(self, key: int, *, is_embedding: bool) -> Callable[[Any], Any]:
        def hook(gradient: Any) -> Any:
            if is_embedding and gradient.ndim == 2 and not gradient.is_sparse:
                moved = [(gradient != 0).any(1 - axis) for axis in (0, 1)]
                self._moved[key] = [a | b for a, b in zip(moved, self._moved.get(key, moved))]  # noqa: B905
            return gradient.clone().zero_()

        return hook

    def _moves(self, optimized: set[int]) -> Callable[[Any, int], Any]:
        import torch

        # Only a token that stands before a trained one is owed a gradient.
        owed: set[int] = set()
        for batch in self.batches_for("train"):
            for ids, labels in zip(batch["input_ids"], batch.get("labels") or batch.get("shift_labels") or ()):  # noqa: B905
                if isinstance(labels, list) and len(labels) == len(ids):
                    trained = [at for at, label in enumerate(labels) if label != IGNORE_INDEX]
                    owed.update(ids[at - 1] for at in trained if at)
        sees_weights = any(id(weight) in optimized for weight in self.model.parameters())
        has_gradient = any(each[0].any() for each in self._moved.values())

        def moves(weight: Any, axis: int) -> Any:
            flags = torch.full([weight.shape[axis]], not sees_weights or id(weight) in optimized, device="cpu")
            if has_gradient and id(weight) in self._moved:
                ids = [each for each in owed if 0 <= each < len(flags)]
                flags[ids] &= self._moved[id(weight)][axis].cpu()[ids]
            return flags

        return moves
