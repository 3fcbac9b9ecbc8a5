"""Find a model's files and parse the small ones. A broken file is recorded, so that the others can still be used."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

from padwise.checkpoint.hub import fetch_file, fetch_named, fetch_small_files, is_small_file, repository_files
from padwise.errors import ModelError, first_line
from padwise.locations.reports import is_report
from padwise.wording import listed

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TOKEN_MAP = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
TOKENIZER_JSON = "tokenizer.json"
TEMPLATE_FILE = "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"  # which only a processor reads
PROCESSOR_CONFIGS = ("processor_config.json", "preprocessor_config.json")
ADAPTER_CONFIG = "adapter_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PICKLE = "pytorch_model.bin"
PICKLE_INDEX = "pytorch_model.bin.index.json"

_DOCUMENTS = (CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG, TOKEN_MAP, ADDED_TOKENS, ADAPTER_CONFIG)
_VOCABULARIES = (TOKENIZER_JSON, "*vocab*.json", "vocab.txt", "tekken.json", "*.model", "*.spm", "*.tiktoken")
_BESIDE_A_VOCABULARY = (
    TOKENIZER_CONFIG,
    TOKEN_MAP,
    ADDED_TOKENS,
    "merges.txt",
    "*.codes",
    "chat_template.*",
    "tokenization_*.py",
)
_MODEL_FILES = (*_DOCUMENTS, ".safetensors", ".bin", ".jinja", "merges.txt", "modules.json", "transformers.json")
_WEIGHT_FILES = (".safetensors", ".bin", ".index.json")
_LATER_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")


@dataclass(frozen=True)
class ModelFiles:
    """The files of one folder, or one tokenizer file. Objects that were loaded in memory have none."""

    name: str
    paths: Mapping[str, Path] = field(default_factory=dict)
    documents: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    unreadable: Mapping[str, str] = field(default_factory=dict)
    folder: Path | None = None
    commit: str | None = None  # of a hub model, whose folder in the cache need not hold the weights
    subfolder: str = ""  # where the folder lies in the repository, or the folder, that a loaded model names

    @property
    def is_local(self) -> bool:
        return self.commit is None

    @property
    def vocabularies(self) -> list[str]:
        return [name for name in self.paths if any(fnmatch(name, pattern) for pattern in _VOCABULARIES)]

    @property
    def tokenizer_names(self) -> list[str]:
        """The names of the files that make up the tokenizer and its template."""
        patterns = (*_VOCABULARIES, *_BESIDE_A_VOCABULARY)
        return [name for name in self.paths if any(fnmatch(name, pattern) for pattern in patterns)]

    @property
    def has_tokenizer_code(self) -> bool:
        """Whether the tokenizer's class is Python code that comes with the model."""
        maps = (self.document(file).get("auto_map") for file in (TOKENIZER_CONFIG, CONFIG))
        return any(isinstance(each, list) or (isinstance(each, dict) and "AutoTokenizer" in each) for each in maps)

    @property
    def trainer_checkpoints(self) -> list[str]:
        """The folders that Trainer saved in this one, the latest last."""
        found = [path.name for path in self.folder.glob("checkpoint-*") if path.is_dir()] if self.folder else []
        return sorted(found, key=lambda name: (len(name), name))

    @property
    def is_single_file(self) -> bool:
        return self.folder is None and bool(self.paths)

    @property
    def gguf(self) -> Path | None:
        """The file, if this is a GGUF model."""
        return next((path for name, path in self.paths.items() if name.endswith(".gguf") and not self.folder), None)

    @property
    def version(self) -> object:
        """What changes when the model does: a hub model's commit, or else its files' names, sizes and times."""
        if self.commit:
            return self.commit
        modules = sorted(self.folder.glob("[0-9]*_*/*")) if self.folder else []  # sentence-transformers'
        paths = [path for name, path in self.paths.items() if name.endswith(_MODEL_FILES) or name in self.vocabularies]
        return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in (*paths, *modules)]

    @property
    def weights_entries(self) -> list[str]:
        """The safetensors file or index that transformers looks for, and the one that it would take in its place."""
        named = self.document(CONFIG).get("transformers_weights")
        return [named] if isinstance(named, str) else [WEIGHTS, WEIGHTS_INDEX]

    @property
    def weights_entry(self) -> str | None:
        """The first of `weights_entries` that is on disk."""
        return next((name for name in self.weights_entries if name in self.paths), None)

    @property
    def weights_index(self) -> str | None:
        """The entry, if it is an index of shards."""
        return self.weights_entry if (self.weights_entry or "").endswith(".json") else None

    @property
    def shard_names(self) -> list[str]:
        """The files that hold the weights, on disk or not. The list is empty if the index is broken."""
        if self.weights_index is None:
            return [self.weights_entry] if self.weights_entry else []
        return _shards_unless_broken(self.paths[self.weights_index])

    def fetch(self, name: str) -> Path | None:
        """Return any file below the folder, downloading it if need be, or None if the model has no such file."""
        if self.folder and (self.folder / name).is_file():
            return self.folder / name
        return fetch_file(self.name, _in_repository(self, name), self.commit) if self.commit else None

    def document(self, name: str) -> dict[str, Any]:
        """Return a parsed JSON file, which is empty if the file is missing or broken."""
        return self.documents.get(name, {})


def find_files(
    model: str | os.PathLike[str] | ModelFiles,
    revision: str | None = None,
    *,
    with_code: bool = False,
    subfolder: str = "",
) -> ModelFiles:
    """Find the files of a folder, a GGUF or tokenizer file, or a hub id."""
    if isinstance(model, ModelFiles):
        return model
    name = os.fspath(model)
    if not name.strip():
        raise ModelError("The model's name is empty. Give a folder, or a hub id such as owner/name.")
    path = Path(name).expanduser()
    try:
        if path.is_file():
            return _single_file(name, path)
        if path.is_dir():
            files = read_folder(name, path / subfolder)
        else:
            snapshot = fetch_small_files(name, revision, with_code=with_code, subfolder=subfolder)
            files = read_folder(name, snapshot / subfolder, snapshot.name, subfolder)
            if unusual := [file for file in vocabulary_names(files) or () if not is_small_file(file)]:
                files = _with_fetched(files, unusual)
            _refuse_gguf_repository(files)
    except OSError as error:
        raise ModelError(f"{name}: cannot be read ({error.strerror}). Check the path and its permissions.") from error

    paths = files.paths
    ggufs = list(filter(_is_first_gguf, paths))
    if files.vocabularies or (paths.keys() & {CONFIG, TOKENIZER_CONFIG, ADAPTER_CONFIG} and not ggufs):
        return files
    if len(ggufs) > 1:
        raise ModelError(f"{name}: holds several GGUF files. Name one, such as {ggufs[0]}.")
    if not ggufs and (saved := files.trainer_checkpoints):
        raise ModelError(
            f"{name}: holds no model of its own, only Trainer's {listed(saved[::-1])}. "
            f"Give one of those, such as {Path(name, saved[-1])}."
        )
    if not ggufs and "modules.json" in paths:
        raise ModelError(
            f"{name}: has sentence-transformers modules with no model beside them, as a Router has. padwise does not "
            "implement those. Give the subfolder that holds a config.json, or run it with sentence-transformers."
        )
    if not ggufs:
        raise ModelError(f"{name}: has no config.json and no tokenizer files. Give the folder that holds them.")
    return _single_file(name, paths[ggufs[0]])


def _refuse_gguf_repository(files: ModelFiles) -> None:
    """Raise for a hub model that has only GGUF files, unless one is in the cache. Each may be many gigabytes."""
    is_at_hand = files.paths.keys() & {TOKENIZER_CONFIG, ADAPTER_CONFIG} or any(map(_is_first_gguf, files.paths))
    if files.commit is None or files.vocabularies or is_at_hand:
        return
    names = repository_files(files.name, files.commit)
    if (ggufs := list(filter(_is_first_gguf, names))) and not any(name.endswith(_WEIGHT_FILES) for name in names):
        first = next((name for name in ggufs if "mmproj" not in name), ggufs[0])  # that is an image encoder's file
        raise ModelError(
            f"{files.name}: holds only GGUF files: {listed(ggufs)}. Download one, as with "
            f"`{shlex.join(['hf', 'download', files.name, first, '--local-dir', '.'])}`, and give its path."
        )


def _is_first_gguf(name: str) -> bool:
    """Tell whether this is a GGUF file, and not a later part of a split one."""
    return name.endswith(".gguf") and not _LATER_PART.search(name)


def is_read_by_loaders(name: str) -> bool:
    """Tell whether a file of this name, in a model's folder, would become part of the model."""
    patterns = (*_DOCUMENTS, *_VOCABULARIES, *_BESIDE_A_VOCABULARY, "modules.json", "*.index.json", "*.safetensors")
    return any(fnmatch(name, pattern) for pattern in (*patterns, "*.gguf"))


def read_folder(name: str, folder: Path, commit: str | None = None, subfolder: str = "") -> ModelFiles:
    """Return the files that a folder holds now, and those below it that the config and the index name as weights."""
    # The cache has no folder for a hub model of which nothing was downloaded.
    entries = [] if commit and not folder.exists() else sorted(folder.iterdir())
    paths = {entry.name: entry for entry in entries if entry.is_file() and not is_report(entry)}
    documents, unreadable = {}, {}
    for file in (*_DOCUMENTS, TEMPLATE_FILE, PROCESSOR_TEMPLATE):
        if file in paths:
            try:
                documents[file] = _read_document(paths[file])
            except (OSError, ValueError) as error:
                unreadable[file] = describe_damage(paths[file], error)
    files = ModelFiles(name, paths, documents, unreadable, folder, commit, subfolder)
    files = _with_paths(files, files.weights_entries)
    return _with_paths(files, files.shard_names)


def with_weights(files: ModelFiles) -> ModelFiles:
    """Download a hub model's safetensors, and return its files with them."""
    files = _with_fetched(files, [*files.weights_entries, ADAPTER_WEIGHTS])
    return _with_fetched(files, files.shard_names)


def pickle_names(files: ModelFiles) -> list[str]:
    """Return the PyTorch files that hold the weights of a model without safetensors, on disk or not."""
    if PICKLE_INDEX not in files.paths:
        return [PICKLE] if PICKLE in files.paths else []
    return _shards_unless_broken(files.paths[PICKLE_INDEX])


def with_pickles(files: ModelFiles) -> ModelFiles:
    """Download a hub model's PyTorch files, and return its files with them."""
    files = _with_fetched(files, [PICKLE, PICKLE_INDEX])
    return _with_fetched(files, pickle_names(files))


def without_weights(files: ModelFiles) -> ModelFiles:
    """Return the model's files, leaving out those that hold weights."""
    return replace(files, paths={name: path for name, path in files.paths.items() if not name.endswith(_WEIGHT_FILES)})


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(64).startswith(b"version https://git-lfs")


def shards_in_index(path: Path) -> list[str]:
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict):
        raise ValueError("it has no weight_map")
    return sorted(set(map(str, shards.values())))


def vocabulary_names(files: ModelFiles) -> list[str] | None:
    """Return the files that the tokenizer's class reads, or None if the config names no class that transformers has."""
    import transformers

    name = files.document(TOKENIZER_CONFIG).get("tokenizer_class")
    try:
        return list(getattr(transformers, str(name)).vocab_files_names.values())
    except (AttributeError, ImportError):
        return None


def read_json(path: Path) -> dict[str, Any]:
    """Return a JSON object, read as strictly as transformers reads it."""
    try:
        value = json.loads(path.read_text(encoding="utf-8"))
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    if not isinstance(value, dict):
        raise ValueError(f"it holds a {type(value).__name__}, not a JSON object")
    return value


def describe_damage(path: Path, error: Exception) -> str:
    """Say why a file could not be parsed, in the user's terms."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        return "it is empty"
    if is_lfs_pointer(path):
        return "it is a Git LFS pointer, not the file itself (run `git lfs pull`)"
    if head.startswith(b"\xef\xbb\xbf"):
        return "it starts with a byte-order mark, which transformers rejects"
    if isinstance(error, UnicodeDecodeError):
        return "it is not UTF-8"
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON ({error.msg}: line {error.lineno}, column {error.colno})"
    return first_line(error)


def unreadable_error(model: str, file: str, reason: str) -> ModelError:
    return ModelError(f"{model}: {file} cannot be read: {reason}. Repair it, or download it again.")


def _shards_unless_broken(index: Path) -> list[str]:
    try:
        return shards_in_index(index)
    except (OSError, ValueError):
        return []


def _with_fetched(files: ModelFiles, names: Iterable[str]) -> ModelFiles:
    missing = [name for name in names if name not in files.paths]
    if files.commit:
        fetch_named(files.name, files.commit, [_in_repository(files, name) for name in missing])
    return _with_paths(files, missing)


def _with_paths(files: ModelFiles, names: Iterable[str]) -> ModelFiles:
    """Add the named files that exist. A name that leads out of the folder counts as missing."""
    if files.folder is None:
        return files
    inside = [name for name in names if not Path(name).is_absolute() and ".." not in Path(name).parts]
    found = {name: files.folder / name for name in inside if (files.folder / name).is_file()}
    return replace(files, paths={**files.paths, **found})


def _in_repository(files: ModelFiles, name: str) -> str:
    return str(PurePosixPath(files.subfolder, name))


def _read_document(path: Path) -> dict[str, Any]:
    if path.name == TEMPLATE_FILE:
        return {"chat_template": path.read_text(encoding="utf-8")}
    document = read_json(path)
    added = document.get("added_tokens_decoder", {})
    if not isinstance(added, dict) or not all(
        key.isdecimal() and isinstance(entry, dict) and isinstance(entry.get("content"), str)
        for key, entry in added.items()
    ):
        raise ValueError("its added_tokens_decoder is not a map from ids to objects with a `content`")
    return document


def _single_file(name: str, path: Path) -> ModelFiles:
    suffix = path.suffix.lower()
    if suffix == ".json" and path.name not in _DOCUMENTS:
        return ModelFiles(name, {TOKENIZER_JSON: path})
    if suffix == ".gguf":
        return ModelFiles(name, {f"{path.stem}.gguf": path})
    if ".model" in path.suffixes or suffix == ".spm":
        return ModelFiles(name, {"tokenizer.model": path})
    raise ModelError(
        f"{name}: padwise cannot read this file as a model. "
        "Give the model's folder or hub id, a .gguf file, a tokenizer.json or a SentencePiece .model file."
    )
