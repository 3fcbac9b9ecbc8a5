"""Find a model's weight files, and tell whether they are whole, without torch."""

import zipfile
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from padwise.checkpoint.files import ModelFiles, describe_damage, shards_in_index
from padwise.checkpoint.weights.tensors import Table, tables_in_file


def weight_files(files: ModelFiles) -> list[str]:
    """Return the safetensors files that transformers would load, as far as they are on disk."""
    if files.weights_index and files.weights_index in damaged_weights(files):
        return []
    return [name for name in files.shard_names if name in files.paths]


def stored_tables(files: ModelFiles, names: Iterable[str]) -> list[Table]:
    """Return the tensors in those of the named files that are whole."""
    damaged = damaged_weights(files)
    return [table for name in names if name not in damaged for table in tables_in_file(name, files.paths[name])]


def damaged_weights(files: ModelFiles) -> dict[str, str]:
    """Return the weight files that are cut short, corrupt or missing from their index, each with the reason."""
    damaged = {}
    for name, path in files.paths.items():
        try:
            if name.endswith(".safetensors"):
                with safe_open(path, framework="numpy"):
                    pass
            elif name.endswith(".safetensors.index.json"):
                _check_index(path, files)
            elif name.startswith("pytorch_model") and name.endswith(".bin"):
                _check_pickle(path)
        except (OSError, ValueError, SafetensorError) as error:
            damaged[name] = describe_damage(path, error)
    return damaged


def _check_index(path: Path, files: ModelFiles) -> None:
    named = set(shards_in_index(path))
    missing = sorted(named - files.paths.keys())
    # With no shard at all the weights were left out on purpose, and a cache may hold any part of them.
    if missing and len(missing) < len(named) and files.is_local:
        raise ValueError(f"it names {missing[0]}, which is missing")


def _check_pickle(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(1) != b"\x80" and not zipfile.is_zipfile(file):
            raise ValueError("it is not a whole PyTorch checkpoint")
