"""A model's folder with edits that are not yet written. Each edit gives a new draft."""

import json
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.files import (
    CONFIG,
    GENERATION_CONFIG,
    PROCESSOR_TEMPLATE,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    ModelFiles,
    find_files,
    with_weights,
)
from padwise.checkpoint.hub import fetch_everything
from padwise.checkpoint.json_text import with_value
from padwise.checkpoint.loading import SMALL_FILE_SUFFIXES
from padwise.checkpoint.reading import read_available
from padwise.checkpoint.weights.shards import weight_files
from padwise.editing.change import CannotEdit, FileChange
from padwise.editing.folder.shards import copy_with_rows
from padwise.editing.new_rows import Start, start_rows
from padwise.editing.source import files_under
from padwise.errors import PadwiseWarning

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".h5", ".msgpack", ".onnx", ".gguf", ".ot", ".tflite")
_TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"


@dataclass(frozen=True)
class FolderDraft:
    source: Checkpoint
    scratch: Path
    paths: Mapping[str, Path]  # the files that the copy starts from
    texts: Mapping[str, str] = field(default_factory=dict)  # those that were edited or are new
    fresh_ids: tuple[int, ...] = ()  # the rows to start anew
    starts: Mapping[int, Start] = field(default_factory=dict)
    changes: tuple[FileChange, ...] = ()

    @staticmethod
    def of(source: Checkpoint, scratch: Path) -> "FolderDraft":
        """Start a draft, with the tokenizer and the template that the user gave in place of the model's own."""
        own, given = source.named_files, source.tokenizer_files
        is_replaced = given is not own and given is not source.files
        paths = {name: path for name, path in own.paths.items() if not (is_replaced and name in own.tokenizer_names)}
        paths |= {name: path for name, path in given.paths.items() if is_replaced and name in given.tokenizer_names}
        swapped = sorted(name for name in own.paths.keys() | paths.keys() if own.paths.get(name) != paths.get(name))
        changes = [
            FileChange(n, "", *(str(each[n]) if n in each else None for each in (own.paths, paths))) for n in swapped
        ]
        draft = FolderDraft(source, scratch, {**_small_files_below(own), **paths}, changes=tuple(changes))
        if source.given_template is not None:
            draft = draft.with_template(source.given_template)
        # A tokenizer's class and roles may have come from its file's name, its hub id or another model's config.
        for role, text in source.role_texts.items() if given.is_single_file else ():
            draft = draft.set(TOKENIZER_CONFIG, f"{role}_token", text)
        kind = type(source.tokenizer)
        if source.tokenizer is not None and (given.is_single_file or type(draft.checkpoint.tokenizer) is not kind):
            draft = draft.set(TOKENIZER_CONFIG, "tokenizer_class", kind.__name__)
        return draft

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """Read the copy as transformers will, except that its weights are still the old ones."""
        stage = Path(tempfile.mkdtemp(dir=self.scratch))
        self._put(stage, {name: p for name, p in self.paths.items() if name.endswith(SMALL_FILE_SUFFIXES)})
        files, own = find_files(stage), self.source.named_files
        files = replace(files, name=own.name, paths={**self.paths, **files.paths}, commit=own.commit)
        base = self.source.files if self.has_separate_base else None
        staged = read_available(files, trust_remote_code=self.source.trust_remote_code, base=base)
        return staged if self.source.reads_weights else staged.without_weights()

    @cached_property
    def weights(self) -> Checkpoint:
        """The source, with a hub model's weights downloaded."""
        return self.source.with_weights()

    @property
    def has_separate_base(self) -> bool:
        """Whether this is an adapter whose base is in another folder, which is not copied."""
        return self.source.named_files is not self.source.files

    def has(self, file: str) -> bool:
        return file in self.texts or file in self.paths

    def document(self, file: str) -> dict[str, Any]:
        document: dict[str, Any] = json.loads(self._text(file))
        return document

    def set(self, file: str, key: str, value: Any) -> "FolderDraft":
        """Set a key in a JSON file. A dot in `key` leads into an object."""
        *parents, last = path = key.split(".")
        section = self.document(file)
        for parent in parents:
            section = section[parent]
        if last in section and json.dumps(section[last]) == json.dumps(value):
            return self
        self._require_own(file)
        return self.set_path(file, path, section.get(last), value)

    def set_path(self, file: str, path: Sequence[str], before: Any, value: Any) -> "FolderDraft":
        texts = {**self.texts, file: with_value(self._text(file), path, value)}
        return replace(self, texts=texts, changes=(*self.changes, FileChange(file, ".".join(path), before, value)))

    def with_template(self, text: str, tool_text: str | None = None) -> "FolderDraft":
        self._require_own(TEMPLATE_FILE)
        texts = {TEMPLATE_FILE: text} | ({_TOOL_TEMPLATE_FILE: tool_text} if tool_text else {})
        changes = [FileChange(file, "", None, each) for file, each in texts.items()]
        draft = replace(self, texts={**self.texts, **texts}, changes=(*self.changes, *changes))
        for file in (TOKENIZER_CONFIG, PROCESSOR_TEMPLATE):
            draft = draft.set(file, "chat_template", text) if "chat_template" in draft.document(file) else draft
        return draft

    def with_files(self, paths: Mapping[str, Path]) -> "FolderDraft":
        changes = [FileChange(name, "", None, f"a copy of {path}") for name, path in paths.items()]
        texts = {name: text for name, text in self.texts.items() if name not in paths}
        return replace(self, paths={**self.paths, **paths}, texts=texts, changes=(*self.changes, *changes))

    def write(self, folder: Path) -> None:
        paths = {**self._other_files(), **self.paths}
        shards = self._write_rows(folder) if self.fresh_ids else set()
        self._put(folder, {name: path for name, path in paths.items() if name not in shards})
        if shards and (stale := self._other_copies_of_the_weights(paths)):
            message = f"{', '.join(stale)}: copied without the new rows. Convert the model again, or delete that."
            warnings.warn(message, PadwiseWarning, stacklevel=3)

    def _text(self, file: str) -> str:
        if file in self.texts:
            return self.texts[file]
        if file in self.paths:
            return self.paths[file].read_bytes().decode()  # with its own line ends
        return str(self.checkpoint.require_backend().to_str(pretty=True)) if file == TOKENIZER_JSON else "{}\n"

    def _require_own(self, file: str) -> None:
        if self.has_separate_base:
            has_tokenizer = self.source.tokenizer_files is not self.source.files
            if file in (CONFIG, GENERATION_CONFIG) or not has_tokenizer:
                raise CannotEdit(f"{file} belongs to the base model, {self.source.files.name}. Edit that.")

    def _other_files(self) -> dict[str, Path]:
        """Find the files in subfolders, and a hub model's files that were not yet downloaded."""
        own = self.source.named_files
        if own.folder is None:
            return {}
        if own.commit is None:
            found = {path.relative_to(own.folder).as_posix(): path for path in files_under(own.folder)}
        else:
            has_safetensors = any(name.endswith(".safetensors") for name in with_weights(own).paths)
            found = fetch_everything(own.name, own.commit, with_pickles=not has_safetensors)
        return {name: path for name, path in found.items() if name not in own.paths}

    def _other_copies_of_the_weights(self, names: Iterable[str]) -> list[str]:
        loaded = weight_files(self.weights.files)
        # Neither Trainer's state nor sentence-transformers' numbered modules hold embeddings.
        is_unrelated = re.compile(r"\d+_|training_args|optimizer|scheduler|rng_state").match
        return [
            name for name in names if name.endswith(WEIGHT_SUFFIXES) and name not in loaded and not is_unrelated(name)
        ]

    def _put(self, folder: Path, paths: Mapping[str, Path]) -> None:
        for name in {*paths, *self.texts}:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if name in self.texts:
                (folder / name).write_bytes(self.texts[name].encode(errors="backslashreplace"))
            else:
                shutil.copyfile(paths[name], folder / name)

    def _write_rows(self, folder: Path) -> frozenset[str]:
        """Write the shards that get new rows, and their index. Return the names of those files."""
        files, embeddings = self.weights.files, self.weights.embeddings
        assert embeddings is not None
        rows = start_rows(embeddings, self.fresh_ids, self.source.token_count or len(embeddings.input), self.starts)
        shards = {table.file for table in embeddings.tables if table.file}
        for name in shards:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        added = [copy_with_rows(files.paths[name], folder / name, self.fresh_ids, rows) for name in shards]
        if (index := files.weights_index) is None:
            return frozenset(shards)
        text = files.paths[index].read_bytes().decode()
        totals = json.loads(text).get("metadata") or {}
        for key, gains in zip(("total_parameters", "total_size"), zip(*added, strict=True), strict=True):
            text = with_value(text, ["metadata", key], int(totals[key]) + sum(gains)) if key in totals else text
        (folder / index).write_bytes(text.encode())
        return frozenset({*shards, index})


def _small_files_below(files: ModelFiles) -> dict[str, Path]:
    """Find the files in subfolders that the rules read: named templates, and sentence-transformers' configs."""
    patterns = ("additional_chat_templates/*.jinja", "[0-9]*_*/config.json")
    found = [path for pattern in patterns for path in files.folder.glob(pattern)] if files.folder else []
    return {path.relative_to(path.parents[1]).as_posix(): path for path in found}
