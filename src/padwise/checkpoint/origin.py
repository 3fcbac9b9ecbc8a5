"""Find the folder that a loaded model came from.

A model records the folder or hub id that it was loaded by, but not the subfolder, and from some version of transformers
on not the revision either. Whatever was loaded is on this disk, though: so padwise lists the folders that it could be,
and takes the one whose weights the model has.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from padwise.checkpoint.files import CONFIG, ModelFiles, find_files, read_folder
from padwise.checkpoint.hub import cached_snapshots, fetch_small_files
from padwise.checkpoint.weights.embeddings import plain_name
from padwise.checkpoint.weights.shards import stored_tables, weight_files
from padwise.checkpoint.weights.tensors import Table, tables_in_model
from padwise.errors import ModelError
from padwise.transformers_compat import recorded_commit

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


_DEEPEST_SUBFOLDER = 3
_TENSORS_COMPARED = 64
_UNRELATED = 0.5  # the `_distance` of two random rows is about 0.7


def model_origin(model: "PreTrainedModel", revision: str | None) -> ModelFiles:
    """Find the files that a loaded model most likely came from. One that was built in memory, or moved, has none."""
    return _complete(_likely_folders(model, revision)[0], with_code=False)


def tokenizer_origin(model: "PreTrainedModel", revision: str | None, *, with_code: bool) -> ModelFiles:
    """Find the tokenizer's files beside a loaded model's own. Raise if other files are just as likely."""
    first, *others = [_tokenizer_beside(folder, with_code) for folder in _likely_folders(model, revision)]
    if rival := next((other for other in others if _tokenizer_bytes(other) != _tokenizer_bytes(first)), None):
        raise ModelError(
            f"{first.name}: the loaded model may have come from {_place(first)} or from {_place(rival)}, "
            "whose tokenizers differ. Pass the right one as tokenizer=."
        )
    return first


def _likely_folders(model: "PreTrainedModel", revision: str | None) -> list[ModelFiles]:
    """List the folders that a model may have come from, at least one. The first is transformers' default."""
    config = model.config
    name = config.name_or_path
    try:
        folders = _local_folders(name) if Path(name).expanduser().is_dir() else _hub_folders(config, revision)
    except (ModelError, OSError):
        folders = []
    if not name or not folders:
        return [ModelFiles(name or type(config).__name__)]
    folders = _best(folders, lambda files: files.document(CONFIG).get("model_type") != config.model_type)
    if len(folders) > 1:
        folders = _nearest_in_weights(folders, tables_in_model(model))
        settings = config.to_dict()
        folders = _best(folders, lambda files: _count_differences(files.document(CONFIG), settings))
    return folders


def _local_folders(name: str) -> list[ModelFiles]:
    root = Path(name).expanduser()
    subfolders = _subfolders(root) if name else []
    return [read_folder(str(Path(name, each)) if each else name, root / each, subfolder=each) for each in subfolders]


def _hub_folders(config: "PreTrainedConfig", revision: str | None) -> list[ModelFiles]:
    name, revision = config.name_or_path, revision or recorded_commit(config)
    snapshots = [] if revision else cached_snapshots(name)
    with suppress(ModelError):  # offline, say, with another revision in the cache than main
        default = fetch_small_files(name, revision, with_code=False)
        snapshots = [default, *(snapshot for snapshot in snapshots if snapshot != default)]
    return [
        read_folder(name, snapshot / each, snapshot.name, each)
        for snapshot in snapshots
        for each in _subfolders(snapshot)
    ]


def _subfolders(root: Path) -> list[str]:
    """List the root itself, as "", and each folder below it that holds a config."""
    patterns = ["*/" * depth + CONFIG for depth in range(1, _DEEPEST_SUBFOLDER + 1)]
    below = [path.parent.relative_to(root).as_posix() for each in patterns for path in sorted(root.glob(each))]
    return ["", *below] if root.is_dir() else []


def _best(folders: list[ModelFiles], penalty: Callable[[ModelFiles], float]) -> list[ModelFiles]:
    penalties = [penalty(files) for files in folders]
    return [files for files, each in zip(folders, penalties, strict=True) if each == min(penalties)]


def _has_weights(files: ModelFiles) -> bool:
    return bool(files.weights_entry) or any(name.startswith("pytorch_model") for name in files.paths)


def _nearest_in_weights(folders: list[ModelFiles], loaded: Sequence[Table]) -> list[ModelFiles]:
    """Keep the folders with the nearest weights. They need not be equal: the model may have been trained since.

    Only equal weights elsewhere rule out a folder whose own cannot be compared: they may be pickled or a variant's, or
    lie in another cache.
    """
    distances = [_model_distance(stored_tables(files, weight_files(files)), loaded) for files in folders]
    nearest = min((each for each in distances if each is not None), default=1.0)
    likely = [
        files
        for files, distance in zip(folders, distances, strict=True)
        if distance == nearest < _UNRELATED
        or (distance is None and nearest > 0 and (files is folders[0] or _has_weights(files)))
    ]
    return likely or folders[:1]


def _model_distance(stored: Sequence[Table], loaded: Sequence[Table]) -> float | None:
    """Average the distance over a sample of shared tensors, those outside the layers first. Without any, give None."""
    # A name may gain or lose a prefix on loading, so a tensor is known by each way in which its name ends.
    by_ending = {ending: table for table in loaded if table.read for ending in _endings(table.name)}
    pairs = [
        (table, match)
        for table in sorted(stored, key=lambda table: (table.name.count("."), table.name))
        if table.read and (match := next((by_ending[e] for e in _endings(table.name)[:2] if e in by_ending), None))
    ]
    return float(np.mean([_distance(*pair) for pair in pairs[:_TENSORS_COMPARED]])) if pairs else None


def _endings(name: str) -> list[str]:
    """List the endings of a tensor's name, longest first, down to its own name and its module's."""
    parts = plain_name(name).split(".")
    return [".".join(parts[start:]) for start in range(max(len(parts) - 1, 1))]


def _distance(first: Table, second: Table) -> float:
    """Measure how far two tensors' first rows lie apart: from 0, if only a cast or a resize parts them, to 1."""
    rows, other_rows = first[:8], second[:8]
    if rows.shape != other_rows.shape:
        return 1.0
    if np.allclose(rows, other_rows, rtol=2**-7, atol=1e-7):  # the precision of bfloat16
        return 0.0
    scale = np.linalg.norm(rows) + np.linalg.norm(other_rows)
    return float(np.linalg.norm(rows - other_rows) / scale) if 0 < scale < np.inf else 0.0


def _count_differences(stored: dict[str, Any], settings: dict[str, Any]) -> int:
    """Count the settings that differ, among those that loading and resizing leave alone."""
    compared = (stored.keys() & settings.keys()) - {"transformers_version", "dtype", "_name_or_path", "vocab_size"}
    return sum(stored[key] != settings[key] for key in compared if not isinstance(stored[key], dict))


def _complete(folder: ModelFiles, *, with_code: bool) -> ModelFiles:
    """Fetch a hub folder's other small files, since the cache need not hold the tokenizer."""
    if folder.commit is None:
        return folder
    try:
        return find_files(folder.name, folder.commit, with_code=with_code, subfolder=folder.subfolder)
    except ModelError:
        return folder


def _tokenizer_beside(folder: ModelFiles, with_code: bool) -> ModelFiles:
    """Find a folder's tokenizer files. A subfolder with no tokenizer of its own shares the root's."""
    files = _complete(folder, with_code=with_code)
    if not files.subfolder or not files.folder or files.tokenizer_names:
        return files
    root = files.folder.parents[files.subfolder.count("/")]
    return _complete(read_folder(files.name if files.commit else str(root), root, files.commit), with_code=with_code)


def _tokenizer_bytes(files: ModelFiles) -> dict[str, bytes]:
    return {name: files.paths[name].read_bytes() for name in files.tokenizer_names}


def _place(files: ModelFiles) -> str:
    folder = f"the subfolder {files.subfolder}" if files.subfolder else "the top folder"
    return f"{folder} at revision {files.commit[:7]}" if files.commit else folder
