"""Fetch a model's files from the Hugging Face Hub: the small ones, and its weights only when they are asked for."""

import glob
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    errors,
    hf_hub_download,
    is_offline_mode,
    list_repo_files,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils.tqdm import tqdm

from padwise.errors import ModelError, first_line
from padwise.locations.remote import HUB_ID

_CONFIGS = ["config.json", "adapter_config.json"]
# No other file stands in for one of these, as tokenizer.json does for vocab.json and merges.txt.
_NEEDED_FILES = [
    *_CONFIGS,
    "generation_config.json",
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
_SMALL_FILES = [
    *_NEEDED_FILES,
    "*token*.json",
    "*vocab*.json",
    "tekken.json",
    "vocab.txt",
    "merges.txt",
    "*.codes",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "chat_template.*",
    "*processor_config.json",
]
_COPIES_IN_SUBFOLDERS = ["*/*.json", "*/*.txt", "*/*.model"]
_PICKLES = "pytorch_model*"
_EXPORTS = [
    *("*.h5", "*.msgpack", "*.ot", "*.tflite", "*.onnx", "*.onnx_data", "*.gguf", "*.mlmodel", "consolidated*"),
    *("onnx/*", "openvino/*", "coreml/*", "original/*"),
]


class _NoBar(tqdm):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]


def fetch_small_files(name: str, revision: str | None, *, with_code: bool, subfolder: str = "") -> Path:
    """Return the snapshot in the cache, once it holds the configs, tokenizer and templates of the hub model `name`.

    A snapshot is a folder that is named for its commit.
    """
    if not HUB_ID.fullmatch(name) or name.endswith((".json", ".model", ".gguf")):
        raise ModelError(f"{name}: no such file or folder. Give a model's folder, or a hub id such as owner/name.")
    prefix = f"{glob.escape(subfolder)}/" if subfolder else ""
    wanted = [*_SMALL_FILES, "*.py"] if with_code else _SMALL_FILES
    try:
        return _snapshot(
            name,
            revision,
            f"{subfolder}/config.json".lstrip("/"),
            allow_patterns=[prefix + pattern for pattern in wanted],
            ignore_patterns=[prefix + pattern for pattern in _COPIES_IN_SUBFOLDERS],
            tqdm_class=_NoBar,
            local_files_only=is_offline_mode(),  # or some clients ask the hub about a commit all the same
        )
    except Exception as error:  # the hub client raises its own, httpx's and the OS's errors
        if cached := getattr(error, "snapshot_path", None):
            return _with_needed_files(name, Path(cached), prefix)
        raise ModelError(f"{name}: {_explain(error, revision)}") from error


def _with_needed_files(name: str, snapshot: Path, prefix: str) -> Path:
    """Accept a partial snapshot while the hub cannot be reached. Raise unless it lacks only spare copies."""
    for pattern in _NEEDED_FILES:
        try:
            snapshot_download(name, revision=snapshot.name, allow_patterns=prefix + pattern, local_files_only=True)
        except errors.LocalEntryNotFoundError as error:
            raise _not_cached(name, prefix + pattern) from error
    return snapshot


def _not_cached(name: str, file: str) -> ModelError:
    return ModelError(
        f"{name}: the hub cannot be reached, and the cache lacks {file}. Run this once where it can be reached, or "
        "give the model's folder."
    )


def _snapshot(name: str, revision: str | None, config: str, **options: Any) -> Path:
    """Download a snapshot, even from a mirror that puts a branch at a commit which it no longer lists.

    Such a mirror serves a later commit. The second try takes that from the config it is served, as transformers does.
    """
    try:
        return Path(snapshot_download(name, revision=revision, **options))
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        if _status_of(error) != 404:
            raise
        try:
            served = hf_hub_download(name, config, revision=revision, tqdm_class=_NoBar)
        except (errors.HfHubHTTPError, errors.EntryNotFoundError):
            raise error from error.__cause__
    return Path(snapshot_download(name, revision=Path(served).parents[config.count("/")].name, **options))


def repository_files(name: str, commit: str) -> list[str]:
    """Return the names of all of a hub model's files. Offline there are none."""
    try:
        return [] if is_offline_mode() else sorted(list_repo_files(name, revision=commit))
    except Exception as error:
        raise ModelError(f"{name}: {_explain(error, commit)}") from error


def is_small_file(file: str) -> bool:
    """Tell whether `fetch_small_files` asks for a file of this name."""
    return any(fnmatch(file, pattern) for pattern in _SMALL_FILES)


def cached_snapshots(name: str) -> list[Path]:
    """List a folder for each commit of a hub model of which the cache holds any file."""
    if not HUB_ID.fullmatch(name):
        return []
    return sorted(Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").glob("snapshots/*"))


def fetch_named(name: str, commit: str, files: Iterable[str]) -> None:
    """Download each of these files that the hub model has."""
    if patterns := [glob.escape(file) for file in files]:
        _download(name, commit, allow_patterns=[*patterns, *_CONFIGS])  # the client complains if none matches


def fetch_everything(name: str, commit: str, *, with_pickles: bool) -> dict[str, Path]:
    """Download a model, except its weights' copies in other formats. Return each file by its repository path."""
    left_out = _EXPORTS if with_pickles else [*_EXPORTS, _PICKLES]
    folder = _download(name, commit, ignore_patterns=left_out)
    found = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    return {file: path for file, path in found.items() if not any(fnmatch(file, each) for each in left_out)}


def _download(name: str, commit: str, **patterns: Any) -> Path:
    try:
        return Path(snapshot_download(name, revision=commit, local_files_only=is_offline_mode(), **patterns))
    except Exception as error:
        raise ModelError(f"{name}: {_explain(error, commit)}") from error


def fetch_file(name: str, file: str, commit: str) -> Path | None:
    """Download one more file of a hub model. Return None if it has none of that name."""
    try:
        return Path(hf_hub_download(name, file, revision=commit, tqdm_class=_NoBar))
    except errors.LocalEntryNotFoundError as error:
        if try_to_load_from_cache(name, file, revision=commit) is None:  # the cache also records that a file is absent
            raise _not_cached(name, file) from error
    except errors.EntryNotFoundError:
        pass
    except Exception as error:
        raise ModelError(f"{name}: {_explain(error, commit)}") from error
    return None


def _http_cause(error: Exception) -> BaseException:
    return error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error


def _status_of(error: Exception) -> int | None:
    return getattr(getattr(_http_cause(error), "response", None), "status_code", None)


def _explain(error: Exception, revision: str | None) -> str:
    cause, status = _http_cause(error), _status_of(error)
    if isinstance(cause, errors.GatedRepoError):
        return "this model is gated. Accept its terms on the hub, then run `hf auth login`."
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"the hub has no revision {revision!r} of this model. Give one of its branches, tags or commits."
    if status in (401, 403, 404) or isinstance(cause, errors.HFValidationError):
        what = f"revision {revision!r} of such a model" if revision else "such model"
        return (
            f"no such folder, and the hub has no {what} that you may read. "
            "Check the spelling; for a private model, run `hf auth login`."
        )
    if getattr(error, "snapshot_path", None):
        return "the hub is offline or cannot be reached, and the cache holds only some of its files. Connect."
    if isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
        return (
            "no such folder, the hub is offline or cannot be reached, and the model is not in the cache. "
            "Connect (and unset HF_HUB_OFFLINE), or give the path of a local copy."
        )
    return f"the download from the hub failed ({first_line(error)}). Try again, or give the path of a local copy."
