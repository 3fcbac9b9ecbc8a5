"""Which of a script's tokenizers made a batch's ids, and a copy of it. tiktoken's tables are private."""

from __future__ import annotations

import gc
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .calls import instances_of
from .notes import TIKTOKEN

# Each kind of tokenizer, by its module and its class.
_KINDS = {
    "transformers.tokenization_utils_base": "PreTrainedTokenizerBase",
    "tiktoken.core": "Encoding",
    "tokenizers": "Tokenizer",
    "sentencepiece": "SentencePieceProcessor",
}
_MOST_PAIRS = 100_000


class MadeIds:
    """The pairs of neighbouring ids that each tokenizer has given. Two vocabularies share few of them."""

    def __init__(self) -> None:
        self._pairs: dict[int, set[tuple[int, int]]] = {}

    def add(self, tokenizer: Any, ids: Any) -> None:
        if len(pairs := self._pairs.setdefault(id(tokenizer), set())) < _MOST_PAIRS:
            pairs.update(_pairs_in(ids))

    def likeliest(self, ids: Any, *, preferred: Any, origin: str) -> Any:
        """Choose the tokenizer that made these ids, or None if the script has none.

        Where that was not seen, it is the `preferred` one, or the one from the model's own files, or the one that was
        changed most.
        """
        pairs = set(_pairs_in(ids))
        highest = max(map(max, pairs), default=0)
        kinds = [getattr(sys.modules[module], name) for module, name in _KINDS.items() if module in sys.modules]
        found = instances_of(*kinds) or _untracked(kinds)
        made = {id(each): len(pairs & self._pairs.get(id(each), set())) for each in found}
        most = max(made.values(), default=0)

        def fit(tokenizer: Any) -> tuple[object, ...]:
            size = _size_of(tokenizer)
            has_made = 10 * most > len(pairs) and 2 * made[id(tokenizer)] > most
            is_whole = hasattr(tokenizer, "save_pretrained")  # and not the part that one of transformers' holds
            is_own = is_whole and tokenizer.name_or_path == origin
            has_pad = is_whole and tokenizer.pad_token is not None
            return (
                has_made,
                tokenizer is preferred,
                size > highest,
                is_whole,
                is_own,
                made[id(tokenizer)],
                has_pad,
                size,
            )

        return max(found, key=fit, default=None)


def _untracked(kinds: list[type]) -> list[Any]:
    """Find objects that the garbage collector does not list, as it does not list older versions' `Tokenizer`."""
    held = (each for holder in gc.get_objects() for each in gc.get_referents(holder)) if kinds else ()
    return [each for each in held if type(each) in kinds]


def _pairs_in(ids: Any) -> Iterable[tuple[int, int]]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(ids, list) or not ids:
        return ()
    if isinstance(ids[0], int):
        return zip(ids, ids[1:])  # noqa: B905, RUF007 (Python 3.9)
    return (pair for row in ids for pair in _pairs_in(row))


def _size_of(tokenizer: Any) -> int:
    if hasattr(type(tokenizer), "__len__"):
        return len(tokenizer)
    return int(tokenizer.n_vocab if hasattr(tokenizer, "n_vocab") else tokenizer.get_vocab_size())


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    if hasattr(tokenizer, "save_pretrained"):
        tokenizer.save_pretrained(folder)
    elif hasattr(tokenizer, "serialized_model_proto"):
        (folder / "tokenizer.model").write_bytes(tokenizer.serialized_model_proto())
    elif hasattr(tokenizer, "n_vocab"):
        ranks = {token.decode("latin-1"): rank for token, rank in tokenizer._mergeable_ranks.items()}
        table = {"ranks": ranks, "pattern": tokenizer._pat_str, "special": tokenizer._special_tokens}
        (folder / TIKTOKEN).write_text(json.dumps(table), "utf-8")
    else:
        tokenizer.save(str(folder / "tokenizer.json"))


def save_processor(tokenizer: Any, folder: Path) -> None:
    """Save the processor for images that holds this tokenizer, with its template, if the script has one."""
    module = sys.modules.get("transformers.processing_utils")
    for processor in instances_of(module.ProcessorMixin) if module else ():
        if getattr(processor, "tokenizer", None) is tokenizer and hasattr(processor, "image_processor"):
            processor.save_pretrained(folder)
            return
