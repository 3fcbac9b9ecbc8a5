"""A PEFT adapter: which model it changes, and which tokens' rows it trains or saves."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from padwise.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, ModelFiles, find_files
from padwise.checkpoint.weights.embeddings import find_embeddings, is_head, is_input, module_of
from padwise.checkpoint.weights.shards import stored_tables, weight_files
from padwise.checkpoint.weights.tensors import Table
from padwise.errors import ModelError


@dataclass(frozen=True)
class Adapter:
    files: ModelFiles

    @property
    def config(self) -> dict[str, Any]:
        return self.files.document(ADAPTER_CONFIG)

    @property
    def base_name(self) -> str | None:
        name = self.config.get("base_model_name_or_path")
        return name if isinstance(name, str) else None

    @property
    def base_class(self) -> str | None:
        """PEFT records the class that it wrapped only where the adapter names no task."""
        return (self.config.get("auto_mapping") or {}).get("base_model_class")

    @cached_property
    def tables(self) -> list[Table]:
        return stored_tables(self.files, [name for name in self.files.paths if name == ADAPTER_WEIGHTS])

    @cached_property
    def saved_input(self) -> Table | None:
        found = find_embeddings(table for table in self.tables if table.name.endswith(".weight"))
        return found.input if found else None

    def find_base(self, *, with_code: bool) -> ModelFiles:
        if CONFIG in self.files.paths and weight_files(self.files):
            return self.files
        where, base = f"{self.files.name}: {ADAPTER_CONFIG}", self.base_name
        if not base:
            raise ModelError(f"{where} names no base model. Set base_model_name_or_path in it.")
        try:
            return find_files(
                Path(base) if Path(base).exists() else base, self.config.get("revision"), with_code=with_code
            )
        except ModelError as error:
            raise ModelError(f"{where} names a base model that cannot be read. {error}") from error

    def trains(self, token_id: int, *, head: bool = False) -> bool:
        """Whether training changes this token's row: its input row, or that of a head that is not tied."""
        is_wanted: Callable[[str], bool] = is_head if head else is_input
        indices = self.config.get("trainable_token_indices") or self.config.get("token_indices") or {}
        by_module = indices if isinstance(indices, dict) else {"embed_tokens": indices}
        if any(token_id in ids for name, ids in by_module.items() if is_wanted(name.rpartition(".")[2])):
            return True
        targets = [] if "token_indices" in self.config else self.config.get("target_modules") or []
        named = [
            *(self.config.get("modules_to_save") or []),
            *(re.findall(r"\w+", targets) if isinstance(targets, str) else targets),
        ]
        return any(is_wanted(name.rpartition(".")[2]) for name in named)

    def saves(self, *, head: bool = False) -> bool:
        return any(is_head(module_of(each.name)) for each in self.tables) if head else self.saved_input is not None
