"""A GGUF file's metadata and tensors, read with the `gguf` package."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from padwise.checkpoint.weights.tensors import Rows, Table

TOKENS, TYPES, TEMPLATE = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type", "tokenizer.chat_template"
KIND, PRE = "tokenizer.ggml.model", "tokenizer.ggml.pre"
MERGES, SCORES = "tokenizer.ggml.merges", "tokenizer.ggml.scores"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5
ROLE_KEYS = {
    "pad": "tokenizer.ggml.padding_token_id",
    "bos": "tokenizer.ggml.bos_token_id",
    "eos": "tokenizer.ggml.eos_token_id",
    "unk": "tokenizer.ggml.unknown_token_id",
    "cls": "tokenizer.ggml.cls_token_id",
    "sep": "tokenizer.ggml.seperator_token_id",  # the format's own spelling
    "mask": "tokenizer.ggml.mask_token_id",
}
STOP_KEYS = (ROLE_KEYS["eos"], "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")
_TEXT_KEYS = (KIND, PRE, TEMPLATE, "general.name")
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
        """Raises `ValueError` if the file is no whole GGUF with a vocabulary."""
        try:
            reader = _open(path)
            metadata = {key: stored.contents() for key, stored in reader.fields.items() if not key.startswith("GGUF.")}
        except (ValueError, IndexError, KeyError, OverflowError) as error:
            raise ValueError(f"it is cut short, or is no GGUF file ({error})") from error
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
        """As llama.cpp reads them: each up to its first NUL, and with a name for one that is empty."""
        return [text.partition("\0")[0] or f"[EMPTY_{index}]" for index, text in enumerate(self.metadata[TOKENS])]

    @cached_property
    def types(self) -> list[int]:
        return self.metadata.get(TYPES) or [NORMAL] * len(self.tokens)

    @cached_property
    def ids(self) -> dict[str, int]:
        return {text: index for index, text in enumerate(self.tokens)}

    @property
    def vocabulary_kind(self) -> str:
        """Such as "gpt2" for byte-level BPE, or "llama" for SentencePiece's."""
        return str(self.metadata.get(KIND))

    def setting(self, name: str) -> tuple[Any, str]:
        """The value that config.json would give under `name`, or None; and its key here."""
        family = self.metadata.get("general.architecture")
        if name == "vocab_size":
            return next(
                (len(each) for each in self.tables if each.name == "token_embd.weight"), len(self.tokens)
            ), TOKENS
        if name == "is_encoder_decoder":
            return f"{family}.decoder_start_token_id" in self.metadata, ""
        own = {"max_position_embeddings": "context_length"}.get(name, name)
        key = ROLE_KEYS.get(name.removesuffix("_token_id"), f"{family}.{own}")
        return self.metadata.get(key), key

    @cached_property
    def tables(self) -> list[Table]:
        return list(self._tables())

    def _tables(self) -> Iterator[Table]:
        for tensor in self.reader.tensors:
            is_coarse = tensor.n_bytes < tensor.n_elements  # under 8 bits, rounding hides how close two rows are
            shape = tuple(reversed(tensor.shape.tolist()))
            yield Table(tensor.name, shape, None if is_coarse else partial(_dequantised, tensor), self.path.name)


def _dequantised(tensor: Any, index: Any) -> Rows:
    from gguf import dequantize

    return np.array(dequantize(np.array(tensor.data[index]), tensor.tensor_type), np.float32)


def _open(path: Path) -> Any:
    from gguf import GGUFReader

    class Reader(GGUFReader):  # type: ignore[misc]
        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            # Ten times as fast as slicing the memory map, which is done twice for each token and merge.
            ordered = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
            return np.frombuffer(self.data, ordered, int(count), int(offset))

    return Reader(path)
