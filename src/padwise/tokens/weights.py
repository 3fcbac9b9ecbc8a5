"""Look into weight files without torch, reading only the bytes needed."""

import json
import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from padwise.tokens.files import ModelFiles, describe_damage, read_json

_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_EMBEDDING_NAMES = ("embed_tokens", "word_embeddings", "wte", "shared", "embed_in", "tok_embeddings")
_SAME_DIRECTION = 0.999


def damaged_weights(files: ModelFiles) -> dict[str, str]:
    """The weight files that are cut short, corrupt or missing from their index, each with the reason."""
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


def is_untrained(files: ModelFiles, token_id: int) -> bool:
    """Whether weights on disk show that training never moved this token's embedding row.

    Such a row is zero, or points the same way as another: rows that get no gradient of their own drift together.
    """
    table = _input_embeddings(files)
    if table is None or token_id >= len(table):
        return False
    row = _as_float(table[token_id])
    if not row.any():
        return True
    twins = 0
    for start in range(0, len(table), 4096):
        rows = _as_float(table[start : start + 4096])
        twins += int((rows @ row > _SAME_DIRECTION * np.linalg.norm(rows, axis=1) * np.linalg.norm(row)).sum())
    return twins > 1  # the row matches itself


def _check_index(path: Path, files: ModelFiles) -> None:
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict):
        raise ValueError("it has no weight_map")
    named = set(map(str, shards.values()))
    missing = sorted(named - files.paths.keys())
    if missing and len(missing) < len(named):  # with no shard at all, the weights were left out on purpose
        raise ValueError(f"it names {missing[0]}, which is missing")


def _check_pickle(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(1) != b"\x80" and not zipfile.is_zipfile(file):
            raise ValueError("it is not a whole PyTorch checkpoint")


def _input_embeddings(files: ModelFiles) -> NDArray[np.generic] | None:
    damaged = damaged_weights(files)
    for name, path in files.paths.items():
        if not name.endswith(".safetensors") or name in damaged:
            continue
        # safetensors' numpy reader knows no bfloat16, so the tensor is mapped from its offset.
        with path.open("rb") as file:
            header_size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_size))
        for key, tensor in header.items():
            if key.removesuffix(".weight").rpartition(".")[2] in _EMBEDDING_NAMES and tensor["dtype"] in _STORAGE:
                offset = 8 + header_size + tensor["data_offsets"][0]
                return np.memmap(path, _STORAGE[tensor["dtype"]], "r", offset, tuple(tensor["shape"]))
    return None


def _as_float(stored: NDArray[np.generic]) -> NDArray[np.float32]:
    if stored.dtype == np.uint16:  # bfloat16 is the upper half of a float32
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32)
