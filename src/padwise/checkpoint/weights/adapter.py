"""A PEFT adapter: which model it changes, and which tokens' rows it trains or saves."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from padwise.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, ModelFiles, find_files
from padwise.checkpoint.weights.embeddings import IN_A_LAYER, find_embeddings, is_head, is_input, module_of
from padwise.checkpoint.weights.shards import stored_tables, weight_files
from padwise.checkpoint.weights.tensors import Table, with_rows
from padwise.errors import ModelError

_TOKEN_ROWS = ".trainable_tokens_delta"  # which PEFT puts in the rows' place, in spite of the name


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
        """The class that PEFT wrapped. PEFT records it only where the adapter names no task."""
        return (self.config.get("auto_mapping") or {}).get("base_model_class")

    @cached_property
    def tables(self) -> list[Table]:
        return stored_tables(self.files, [name for name in self.files.paths if name == ADAPTER_WEIGHTS])

    @cached_property
    def saved_input(self) -> Table | None:
        found = find_embeddings(table for table in self.tables if table.name.endswith(".weight"))
        return found.input if found else None

    @cached_property
    def saved_head(self) -> Table | None:
        heads = (table for table in self.tables if table.name.endswith(".weight") and is_head(module_of(table.name)))
        return next((table for table in heads if len(table.shape) == 2), None)

    def applied_to(self, of_base: Table | None, *, head: bool = False) -> Table | None:
        """Return the input's or the head's rows under this adapter, without a LoRA on them, or None if unknown."""
        table = (self.saved_head if head else self.saved_input) or of_base
        stored = (each for each in self.tables if each.name.endswith(_TOKEN_ROWS))
        trained = next((each for each in stored if _is_table(module_of(each.name), head)), None)
        ids = self.token_indices(head=head)
        if table is None or table.read is None or trained is None or trained.read is None:
            return table
        rows = trained[:].reshape(-1, trained.shape[-1])
        fits = rows.shape == (len(ids), table.shape[-1]) and max(ids) < len(table)
        return with_rows(table, dict(zip(ids, rows, strict=True))) if fits else table

    def token_indices(self, *, head: bool = False) -> list[int]:
        """List the tokens whose own rows the adapter trains."""
        indices = self.config.get("trainable_token_indices") or self.config.get("token_indices") or {}
        by_module = indices if isinstance(indices, dict) else {"embed_tokens": indices}
        return [each for name, ids in by_module.items() if _is_table(name, head) for each in ids]

    def has_lora_on(self, *, head: bool = False) -> bool:
        targets = [] if "token_indices" in self.config else self.config.get("target_modules") or []
        names = re.findall(r"\w+", targets) if isinstance(targets, str) else targets
        return any(_is_table(name, head) for name in names)

    @cached_property
    def tables_with_lora(self) -> set[str]:
        """Which of "embeddings" and "head" have a LoRA among the stored tensors."""
        modules = {table.name.partition(".lora_")[0] for table in self.tables if ".lora_" in table.name}
        outside = [each for each in modules if not IN_A_LAYER.search(each)]
        kinds = {"embeddings": False, "head": True}
        return {kind for kind, head in kinds.items() if any(_is_table(each, head) for each in outside)}

    def trains_whole(self, *, head: bool = False) -> bool:
        return any(_is_table(name, head) for name in self.config.get("modules_to_save") or [])

    def find_base(self, *, with_code: bool) -> ModelFiles:
        if CONFIG in self.files.paths and weight_files(self.files):
            return self.files
        where, base = f"{self.files.name}: {ADAPTER_CONFIG}", self.base_name
        if not base:
            raise ModelError(f"{where} names no base model. Set base_model_name_or_path in it.")
        try:
            name = Path(base) if Path(base).exists() else base
            return find_files(name, self.config.get("revision"), with_code=with_code)
        except ModelError as error:
            raise ModelError(f"{where} names a base model that cannot be read. {error}") from error

    def trains(self, token_id: int, *, head: bool = False) -> bool:
        """Tell whether training changes this token's row: its input row, or that of a head that is not tied."""
        return token_id in self.token_indices(head=head) or self.has_lora_on(head=head) or self.trains_whole(head=head)


def _is_table(module: str, head: bool) -> bool:
    name = module.rpartition(".")[2]
    return is_head(name) if head else is_input(name)
