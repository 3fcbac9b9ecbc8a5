"""Read all tensors of a model and of its base, and pair those that are the same parameter."""

import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from gguf import MODEL_ARCH_NAMES, MODEL_TENSORS, Keys, get_tensor_name_map

from padwise.checkpoint.checkpoint import NO_BASE, Checkpoint
from padwise.checkpoint.damage import damaged_model_weights
from padwise.checkpoint.files import ADAPTER_WEIGHTS, ModelFiles, pickle_names, with_pickles
from padwise.checkpoint.gguf.file import Gguf
from padwise.checkpoint.weights.embeddings import are_equal, find_embeddings, plain_name
from padwise.checkpoint.weights.shards import stored_tables
from padwise.checkpoint.weights.tensors import Rows, Table, table_in_memory, tables_in_model
from padwise.errors import ModelError, first_line

LEFT_OUT = "the weights were left out"
NO_WEIGHTS = "there are no weights"
NOT_DOWNLOADED = "the weights are not downloaded"

INDEX = re.compile(r"(?<![^.])\d+(?![^.])")  # of a layer or an expert, in a tensor's name
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")

Pair = tuple[Table | None, Table | None]  # the base's and the model's


def has_weights(checkpoint: Checkpoint) -> bool:
    """Say whether all of a model's weights are in memory or on disk. For an adapter, those are its base's."""
    if checkpoint.model is not None or checkpoint.gguf:
        return checkpoint.reads_weights and (checkpoint.gguf is None or bool(checkpoint.gguf.tables))
    names = checkpoint.files.shard_names or pickle_names(checkpoint.files)
    return bool(names) and all(name in checkpoint.files.paths for name in names)


def offers_weights(checkpoint: Checkpoint) -> bool:
    """Say whether a model's weights are at hand, or it is a hub model from which they can be downloaded."""
    is_on_the_hub = not checkpoint.files.is_local and checkpoint.config is not None
    return checkpoint.reads_weights and (has_weights(checkpoint) or is_on_the_hub)


def lacks_adapter_weights(checkpoint: Checkpoint) -> bool:
    """Say whether this is an adapter's folder with no file of weights. A hub's may just not be downloaded."""
    if checkpoint.adapter is None or not checkpoint.reads_weights or not checkpoint.adapter.files.is_local:
        return False
    return checkpoint.adapter.files.paths.keys().isdisjoint([ADAPTER_WEIGHTS, "adapter_model.bin"])


def with_any_weights(checkpoint: Checkpoint) -> Checkpoint:
    """Download a hub model's weights: its safetensors, or else its PyTorch files."""
    if checkpoint.config is None or checkpoint.model is not None or not checkpoint.reads_weights:
        return checkpoint
    checkpoint = checkpoint.with_weights()
    if has_weights(checkpoint) or checkpoint.files.is_local:
        return checkpoint
    files = with_pickles(checkpoint.files)
    shares_files = checkpoint.tokenizer_files is checkpoint.files
    return replace(checkpoint, files=files, tokenizer_files=files if shares_files else checkpoint.tokenizer_files)


def tensors_of(checkpoint: Checkpoint) -> list[Table] | str:
    """Return a model's tensors, without an adapter's and without tied copies; or why they cannot be read."""
    if not checkpoint.reads_weights:
        return LEFT_OUT
    if checkpoint.base_problem:
        return NO_BASE
    for file in damaged_model_weights(checkpoint):
        return f"{file} cannot be read"
    if not has_weights(checkpoint):
        return NO_WEIGHTS if checkpoint.files.is_local else NOT_DOWNLOADED
    if checkpoint.gguf:
        tables = checkpoint.gguf.dequantised_tables
    elif checkpoint.model is not None:
        tables = tables_in_model(checkpoint.model)
    elif checkpoint.files.shard_names:
        tables = stored_tables(checkpoint.files, checkpoint.files.shard_names)
    elif find_spec("torch"):
        tables = list(_pickled_tables(checkpoint.files))
    else:
        return "the weights are PyTorch files, and torch is not installed"
    tied = _tied_copies(tables)
    return [table for table in tables if table.name not in tied]


def _pickled_tables(files: ModelFiles) -> Iterator[Table]:
    import torch

    for name in pickle_names(files):
        path = files.paths[name]
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)).items()
        except Exception as error:  # unpickling raises anything
            raise ModelError(
                f"{files.name}: {name} cannot be read ({first_line(error)}). Save it again, or pass --no-weights."
            ) from error
        yield from (replace(table_in_memory(key, each), file=name) for key, each in stored if getattr(each, "ndim", 0))


def _tied_copies(tables: Sequence[Table]) -> set[str]:
    """Name the tensors that only repeat the input embeddings. One way of saving stores them, and one does not."""
    if (found := find_embeddings(tables)) is None or found.quantised:
        return set()
    return {table.name for table in (*found.inputs[1:], *found.heads) if are_equal(table, found.input)}


def paired(before: Sequence[Table], after: Sequence[Table]) -> list[Pair]:
    """Pair tensors by their names, or else by the longest ending that only one tensor on each side has.

    A model's class decides how its names begin, as `bert.encoder` or `encoder`.
    """
    old, new = ({table.name: table for table in side} for side in (before, after))
    matches = {name: name for name in new if name in old}
    longest = max((name.count(".") + 1 for name in (*old, *new)), default=0)
    for parts in range(longest, 1, -1):
        endings = [
            {name: ending for name in names if (ending := _ending(name, parts))}
            for names in (old.keys() - matches.values(), new.keys() - matches.keys())
        ]
        counts = [Counter(side.values()) for side in endings]
        unique = {ending: name for name, ending in endings[0].items() if counts[0][ending] == counts[1][ending] == 1}
        matches |= {name: unique[ending] for name, ending in endings[1].items() if ending in unique}
    taken = set(matches.values())
    pairs: list[Pair] = [(old.get(matches.get(name, "")), table) for name, table in new.items()]
    return pairs + [(table, None) for name, table in old.items() if name not in taken]


def _ending(name: str, parts: int) -> str | None:
    """Return the last parts of a name, or None if they leave out the number of its layer."""
    name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", plain_name(name)))  # as early BERT files have it
    ending = ".".join(name.split(".")[-parts:])
    return ending if len(INDEX.findall(ending)) == len(INDEX.findall(name)) else None


def under_gguf_names(tables: Sequence[Table], gguf: Gguf) -> list[Table]:
    """Name a folder's tensors as llama.cpp's converter does, and stack each layer's experts as it does."""
    family, blocks = gguf.metadata.get(Keys.General.ARCHITECTURE), gguf.setting("block_count")[0]
    kinds = [kind for kind, name in MODEL_ARCH_NAMES.items() if name == family and kind in MODEL_TENSORS]
    if not kinds or not isinstance(blocks, int):
        return list(tables)
    names = get_tensor_name_map(kinds[0], min(blocks, len(gguf.tables)))

    def renamed(name: str) -> str:
        name = name.replace("language_model.", "")
        tries = (name, name.partition(".")[2], f"model.{name}", f"transformer.{name}")
        return next((found for each in tries if (found := names.get_name(each, [".weight", ".bias"]))), name)

    return [replace(table, name=renamed(table.name)) for table in _with_stacked_experts(tables)]


def _with_stacked_experts(tables: Sequence[Table]) -> Iterator[Table]:
    experts: dict[str, dict[int, Table]] = {}
    for table in tables:
        if (number := _EXPERT.search(table.name)) and table.read:
            experts.setdefault(_EXPERT.sub("", table.name), {})[int(number[1])] = table
        else:
            yield table
    for name, by_number in experts.items():
        parts = [table for _, table in sorted(by_number.items())]
        read = partial(_read_stacked, parts) if len({each.shape for each in parts}) == 1 else None
        yield Table(name, (len(parts), *parts[0].shape), read, parts[0].file, parts[0].dtype)


def _read_stacked(parts: Sequence[Table], index: Any) -> Rows:
    return np.stack([parts[each][:] for each in np.arange(len(parts))[index]])
