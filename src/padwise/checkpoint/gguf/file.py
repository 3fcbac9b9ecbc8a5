"""A GGUF file's metadata and tensors, read with the `gguf` package."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFReader, Keys, TokenType, dequantize
from gguf.gguf_reader import READER_SUPPORTED_VERSIONS

from padwise.checkpoint.weights.tensors import Rows, Table

_KEYS = Keys.Tokenizer
TOKENS, TYPES, MERGES, SCORES = _KEYS.LIST, _KEYS.TOKEN_TYPE, _KEYS.MERGES, _KEYS.SCORES
KIND, PRE, TEMPLATE = _KEYS.MODEL, _KEYS.PRE, _KEYS.CHAT_TEMPLATE
ROLE_KEYS = {role: getattr(_KEYS, f"{role.upper()}_ID") for role in ("pad", "bos", "eos", "unk", "sep", "mask")}
ROLE_KEYS["cls"] = "tokenizer.ggml.cls_token_id"  # which older converters wrote
STOP_KEYS = (_KEYS.EOS_ID, _KEYS.EOT_ID, _KEYS.EOM_ID)
_TEXT_KEYS = (KIND, PRE, TEMPLATE, Keys.General.NAME)
_INTEGER_SETTINGS = ("context_length", "pooling_type", "decoder_start_token_id")  # each after an architecture's name
_LIST_KEYS: dict[str, tuple[type | tuple[type, ...], str]] = {
    TOKENS: (str, "texts"),
    MERGES: (str, "texts"),
    TYPES: (int, "integers"),
    SCORES: ((int, float), "numbers"),
}


@dataclass(frozen=True)
class Gguf:
    path: Path
    reader: Any
    metadata: Mapping[str, Any]
    value_types: Mapping[str, str] = field(default_factory=dict)  # as stored, such as "UINT32"

    @staticmethod
    def read(path: Path) -> "Gguf":
        """Read a GGUF file. Raise `ValueError` if it is not whole, or has no vocabulary."""
        try:
            reader = _Reader(path)
            metadata = {key: stored.contents() for key, stored in reader.fields.items() if not key.startswith("GGUF.")}
        except (ValueError, IndexError, KeyError, OverflowError) as error:
            raise ValueError(_why_unreadable(path, error)) from error
        if not isinstance(metadata.get(TOKENS), list):
            raise ValueError("it holds no vocabulary; of a split model, give the first part")
        for key, value in metadata.items():
            if (key in _TEXT_KEYS or key.startswith(f"{TEMPLATE}.")) and not isinstance(value, str):
                raise ValueError(f"its {key} is not a text")
            if key.partition(".")[2] in _INTEGER_SETTINGS and not isinstance(value, int):
                raise ValueError(f"its {key} is not an integer")
        for key, (kind, name) in _LIST_KEYS.items():
            if not isinstance(items := metadata.get(key, []), list) or not all(isinstance(i, kind) for i in items[:1]):
                raise ValueError(f"its {key} is not a list of {name}")
        if len(metadata.get(TYPES, metadata[TOKENS])) != len(metadata[TOKENS]):
            raise ValueError("it has another number of token types than of tokens")
        return Gguf(path, reader, metadata, {key: reader.fields[key].types[0].name for key in metadata})

    @cached_property
    def tokens(self) -> list[str]:
        """List the tokens as llama.cpp reads them: each up to its first NUL, and with a name for one that is empty."""
        return [text.partition("\0")[0] or f"[EMPTY_{index}]" for index, text in enumerate(self.metadata[TOKENS])]

    @cached_property
    def types(self) -> list[int]:
        return self.metadata.get(TYPES) or [TokenType.NORMAL] * len(self.tokens)

    @cached_property
    def ids(self) -> dict[str, int]:
        return {text: index for index, text in enumerate(self.tokens)}

    @property
    def vocabulary_kind(self) -> str:
        """The kind of vocabulary, such as "gpt2" for byte-level BPE, or "llama" for SentencePiece's."""
        return str(self.metadata.get(KIND))

    def setting(self, name: str) -> tuple[Any, str]:
        """Return the value that config.json would give under `name`, or None, together with its GGUF key."""
        family = self.metadata.get(Keys.General.ARCHITECTURE)
        if name == "vocab_size":
            rows = (len(each) for each in self.tables if each.name == "token_embd.weight")
            return next(rows, len(self.tokens)), TOKENS
        if name == "is_encoder_decoder":
            return f"{family}.decoder_start_token_id" in self.metadata, ""
        own = {"max_position_embeddings": "context_length"}.get(name, name)
        key = ROLE_KEYS.get(name.removesuffix("_token_id"), f"{family}.{own}")
        return self.metadata.get(key), key

    @cached_property
    def tables(self) -> list[Table]:
        """The tensors. One of under 8 bits has no reader, as its rounding hides how close two rows are."""
        coarse = {tensor.name for tensor in self.reader.tensors if tensor.n_bytes < tensor.n_elements}
        return [replace(table, read=None) if table.name in coarse else table for table in self.dequantised_tables]

    @cached_property
    def dequantised_tables(self) -> list[Table]:
        """The tensors, each with a reader if the `gguf` package can dequantise its type, however coarse that is."""
        tables = []
        for stored in self.reader.tensor_fields:
            _, _, _, sizes, (kind,), _ = stored.parts
            tables.append(Table(stored.name, tuple(reversed(sizes.tolist())), None, self.path.name, f"type {kind}"))
        known = {tensor.name: tensor for tensor in self.reader.tensors}
        return [_with_readers(table, known[table.name]) if table.name in known else table for table in tables]


def _with_readers(table: Table, tensor: Any) -> Table:
    table = replace(table, dtype=tensor.tensor_type.name, read_bytes=tensor.data.reshape(-1).view(np.uint8).__getitem__)
    try:
        _dequantised(tensor, slice(1) if tensor.data.ndim > 1 else slice(None))
    except NotImplementedError:
        return table
    return replace(table, read=partial(_dequantised, tensor))


def _why_unreadable(path: Path, error: Exception) -> str:
    with path.open("rb") as file:
        magic, version = file.read(4), file.read(4)
    if magic != b"GGUF":
        return "it is no GGUF file, as it does not begin with those letters"
    number = min(int.from_bytes(version, "little"), int.from_bytes(version, "big"))
    if len(version) == 4 and number not in READER_SUPPORTED_VERSIONS:
        return f"it has version {number} of the GGUF format, which the installed gguf package does not read"
    is_short = "buffer" in str(error)  # numpy's word, when it is asked for bytes past the file's end
    return "it is cut short" if is_short else f"its header is damaged ({error})"


def _dequantised(tensor: Any, index: Any) -> Rows:
    return np.array(dequantize(np.array(tensor.data[index]), tensor.tensor_type), np.float32)


class _Reader(GGUFReader):  # type: ignore[misc]
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        # Ten times as fast as slicing the memory map, which is done twice for each token and merge.
        ordered = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
        return np.frombuffer(self.data, ordered, int(count), int(offset))

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        # Newer builds and forks of llama.cpp add tensor types. The metadata does not depend on them.
        self.tensor_fields = fields
        super()._build_tensors(start_offs, [each for each in fields if each.parts[4][0] in GGML_QUANT_SIZES])
        if any(start_offs + int(each.parts[5][0]) > len(self.data) for each in fields):
            raise ValueError("a tensor starts past the end of the buffer")
