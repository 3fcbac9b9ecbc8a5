"""The types of what callers give padwise as a model, a tokenizer or data.

They are protocols, so that naming one imports neither torch nor transformers.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeAlias


class LoadedModel(Protocol):
    """A transformers model, bare or inside a wrapper such as PEFT's."""

    def modules(self) -> Iterator[Any]: ...


class LoadedTokenizer(Protocol):
    """A transformers tokenizer."""

    @property
    def added_tokens_decoder(self) -> Mapping[int, Any]: ...


class ArrowRows(Protocol):
    """Rows in a table, such as Arrow's."""

    @property
    def num_rows(self) -> int: ...


Name: TypeAlias = str | os.PathLike[str]  # a path, a URI or a hub id
TokenizerSource: TypeAlias = Name | LoadedTokenizer
DataSource: TypeAlias = Name | Iterable[Any] | ArrowRows  # files, or rows in memory
