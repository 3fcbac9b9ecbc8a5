"""A GGUF file with edits to its metadata. Its other bytes, the tensors' among them, are copied as they are."""

import re
import shutil
import struct
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from gguf import GGUFValueType as Type

from padwise.audit.fixes import AddStop, Edit, Retype, SetKey, SetRole, SetRoleId, SetTemplate
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.gguf.file import ROLE_KEYS, STOP_KEYS, TEMPLATE, TYPES, Gguf
from padwise.checkpoint.reading import read_checkpoint
from padwise.editing.change import CannotEdit, FileChange

_FIRST_PART = re.compile(r"-00001(-of-\d{5}\.gguf)$")
_COUNT_OF_KEYS = 16  # its offset, after the magic number, the version and the count of tensors
_VALUE_TYPES = {bool: "BOOL", int: "UINT32", str: "STRING", list: "ARRAY"}


@dataclass(frozen=True)
class GgufDraft:
    gguf: Gguf
    changes: tuple[FileChange, ...] = ()
    keys: tuple[str, ...] = ()  # those that were set

    @staticmethod
    def of(source: Checkpoint) -> "GgufDraft":
        assert source.gguf is not None
        if source.tokenizer_files is not source.files:
            raise CannotEdit("A GGUF file's tokenizer cannot be replaced. Convert the model again with the other one.")
        draft = GgufDraft(source.gguf)
        return draft if source.given_template is None else draft._set(TEMPLATE, source.given_template)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return read_checkpoint(self.gguf)

    @property
    def other_parts(self) -> list[Path]:
        """The later files of a split model."""
        path = self.gguf.path
        stem, *ending = _FIRST_PART.split(path.name)
        later = [each for each in path.parent.iterdir() if ending and each.name.startswith(stem) and each != path]
        return [each for each in later if each.name[len(stem) + 6 :] == ending[0]]

    def edited(self, edit: Edit) -> "GgufDraft":
        metadata = self.gguf.metadata
        match edit:
            case SetKey(file, key, int(value) | str(value)) if (
                key.startswith("tokenizer.") or file == self.gguf.path.name
            ):
                return self._set(key, value)
            case SetTemplate(text, tool_text):
                draft = self._set(TEMPLATE, text)
                return draft._set(f"{TEMPLATE}.tool_use", tool_text) if tool_text else draft
            case SetRole(role, token):
                return self._set(ROLE_KEYS[role], self.gguf.ids[token])
            case SetRoleId(role, token_id):
                return self._set(ROLE_KEYS[role], token_id)
            case AddStop(token_id):
                for key in (key for key in STOP_KEYS if key not in metadata):
                    return self._set(key, token_id)
                raise CannotEdit("A GGUF file has three keys for stop ids, and all are taken. Stop on it by its text.")
            case Retype(token_id, kind):
                types = list(self.gguf.types)
                change = FileChange(self.gguf.path.name, f"{TYPES}[{token_id}]", types[token_id], kind)
                types[token_id] = kind
                return replace(self._set(TYPES, types), changes=(*self.changes, change))
        raise CannotEdit("That cannot be done in a GGUF file's metadata. Fix the original, and convert it again.")

    def write(self, file: IO[bytes]) -> None:
        reader = self.gguf.reader
        order = "<" if reader.endianess.name == "LITTLE" else ">"
        fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
        stored = {key: b"".join(part.tobytes() for part in field.parts) for key, field in fields.items()}
        stored |= {key: _encoded(key, self.gguf.metadata[key], order) for key in self.keys}
        tensors = b"".join(part.tobytes() for field in reader.tensor_fields for part in field.parts)
        with self.gguf.path.open("rb") as original:
            header = original.read(_COUNT_OF_KEYS) + struct.pack(f"{order}Q", len(stored))
            size = file.write(header + b"".join(stored.values()) + tensors)
            # The tensors' offsets count from the next aligned byte.
            file.write(bytes(-size % int(reader.alignment) if reader.data_offset <= len(reader.data) else 0))
            original.seek(int(reader.data_offset))
            shutil.copyfileobj(original, file)

    def _set(self, key: str, value: Any) -> "GgufDraft":
        before, value_type = self.gguf.metadata.get(key), _VALUE_TYPES[type(value)]
        if before == value and self.gguf.value_types.get(key) == value_type:
            return self
        change = FileChange(self.gguf.path.name, key, before, value)
        gguf = replace(
            self.gguf,
            metadata={**self.gguf.metadata, key: value},
            value_types={**self.gguf.value_types, key: value_type},
        )
        return GgufDraft(gguf, (*self.changes, change), (*self.keys, key))


def _encoded(key: str, value: int | str | list[int], order: str) -> bytes:
    def text(string: str) -> bytes:
        return struct.pack(f"{order}Q", len(string.encode())) + string.encode()

    if isinstance(value, str):
        return text(key) + struct.pack(f"{order}I", Type.STRING) + text(value)
    if isinstance(value, bool):
        return text(key) + struct.pack(f"{order}I?", Type.BOOL, value)
    if isinstance(value, list):
        return text(key) + struct.pack(f"{order}IIQ{len(value)}i", Type.ARRAY, Type.INT32, len(value), *value)
    return text(key) + struct.pack(f"{order}II", Type.UINT32, value)
