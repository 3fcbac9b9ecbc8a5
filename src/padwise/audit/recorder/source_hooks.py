"""Hook what a script's batches are made from: its tokenizers, its data sets and its loaders.

A loader's iterator keeps its data set and its collator private.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from typing import Any

from .loaders import spread_numbers
from .recorder import Recorder

_REPLAYED_ROWS = 256

After = Callable[[Any, "tuple[Any, ...]", Mapping[str, Any], Any], None]  # from an object, its arguments and its result


class SourceHooks:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.by_module: dict[str, Callable[[Any], None]] = {
            "transformers.tokenization_utils_base": self._transformers_tokenizer,
            "tiktoken.core": lambda module: self._tokenizer(module.Encoding, "encode", "encode_ordinary"),
            "sentencepiece": lambda module: self._tokenizer(module.SentencePieceProcessor, "encode", "Encode"),
            "torch.utils.data.dataloader": lambda module: _after(
                module._BaseDataLoaderIter, "__next__", self._on_batch
            ),
            "datasets.arrow_dataset": lambda module: self._map(module.Dataset),
        }

    def _transformers_tokenizer(self, module: Any) -> None:
        self._tokenizer(kind := module.PreTrainedTokenizerBase, "__call__", "encode")
        signature = inspect.signature(kind.apply_chat_template)

        def on_chat(tokenizer: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], _: Any) -> None:
            with self._recorder.reporting_failure():
                options = signature.bind(tokenizer, *args, **kwargs).arguments
                options.update(options.pop("kwargs", {}))
                self._recorder.texts.add_chats(options.pop("self"), options.pop("conversation"), options)

        def on_decoding(_: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], __: Any) -> None:
            self._recorder.on_decoding(args[0] if args else kwargs.get("token_ids"))

        _after(kind, "apply_chat_template", on_chat)
        _after(kind, "decode", on_decoding)

    def _tokenizer(self, kind: Any, *methods: str) -> None:
        def on_text(tokenizer: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: Any) -> None:
            with self._recorder.reporting_failure():
                self._recorder.made_ids.add(tokenizer, result.get("input_ids") if hasattr(result, "get") else result)
                self._recorder.texts.add_texts(tokenizer, args[0] if args else kwargs.get("text"))

        for name in methods:
            _after(kind, name, on_text)

    def _on_batch(self, iterator: Any, _: Any, __: Any, batch: Any) -> None:
        with self._recorder.reporting_failure():
            if iterator._auto_collation and not self._recorder.has_trained:
                self._recorder.loaders.add(iterator._dataset, iterator._collate_fn, batch)

    def _map(self, kind: Any) -> None:
        """Where a cache or other processes gave a map its ids, repeat it on a few rows to see the tokenizer work."""
        plain_map, texts = kind.map, self._recorder.texts
        signature = inspect.signature(plain_map)

        @wraps(plain_map)
        def watch(dataset: Any, *args: Any, **kwargs: Any) -> Any:
            before = texts.count
            with texts.reading_data():
                mapped = plain_map(dataset, *args, **kwargs)
                has_new_ids = any(name.endswith("_ids") for name in {*mapped.column_names} - {*dataset.column_names})
                if has_new_ids and texts.count == before:
                    with suppress(Exception):  # The function may need the rows that are left out.
                        call = signature.bind(dataset, *args, **kwargs)
                        numbers = sorted(spread_numbers(len(dataset), min(_REPLAYED_ROWS, self._recorder.rows)))
                        call.arguments["self"] = dataset.select(numbers, keep_in_memory=True)
                        call.arguments.update(keep_in_memory=True, load_from_cache_file=False, cache_file_name=None)
                        call.arguments.update(num_proc=None, new_fingerprint=None, desc="padwise: sampling")
                        plain_map(*call.args, **call.kwargs)
            return mapped

        kind.map = watch


def _after(kind: Any, name: str, then: After) -> None:
    method = getattr(kind, name)

    @wraps(method)
    def watch(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(owner, *args, **kwargs)
        then(owner, args, kwargs, result)
        return result

    setattr(kind, name, watch)
