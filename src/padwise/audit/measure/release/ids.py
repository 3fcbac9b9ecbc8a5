"""Tokenize the same texts with a model and with its base, and find those that get other ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from unicodedata import normalize

from tokenizers import Tokenizer

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.vocabulary import saved_pipeline
from padwise.encoding.tokenizing.pipeline import bare_copy

Vocabularies = tuple[dict[str, int], dict[str, int]]  # the base's and the model's


class Retokenized(NamedTuple):
    text: str
    before: list[int]
    after: list[int]
    follows_file: bool  # the two agree where each tokenizer.json is read as it stands, and not by transformers
    agrees_if_composed: bool  # they agree on the text's NFC form


@dataclass(frozen=True)
class TextIds:
    texts: int
    of_texts: list[Retokenized]
    of_tokens: list[Retokenized]  # whose text is one of the base's tokens. Tried only if no sample differs


def compare_texts(model: Checkpoint, base: Checkpoint, samples: Sequence[str], vocabularies: Vocabularies) -> TextIds:
    """Find the texts that get other ids. Those with a token that was added or renamed are meant to, and left out."""
    before, after = bare_copy(base.require_backend()), bare_copy(model.require_backend())
    added = {token.id for text, token in model.added_tokens.items() if text not in base.added_tokens}
    is_conversion = bool(model.gguf or base.gguf)
    gone = {token.id for text, token in base.added_tokens.items() if text not in vocabularies[1]}
    around_tokens = [*_around_special_tokens(base, vocabularies[1]), *_around_reflagged(model, base)]
    texts = list(dict.fromkeys([*samples, *around_tokens]))

    def differences(texts: Sequence[str]) -> list[Retokenized]:
        encoded = zip(texts, _ids(before, texts), _ids(after, texts), strict=True)
        found = [(text, a, b) for text, a, b in encoded if a != b and gone.isdisjoint(a) and added.isdisjoint(b)]
        if not found:
            return []
        texts, old, new = zip(*found, strict=True)
        in_files = zip(_ids_in_file(base, texts) or old, _ids_in_file(model, texts) or new, strict=True)
        composed = [normalize("NFC", text) for text in texts]
        agreements = map(list.__eq__, _ids(before, composed), _ids(after, composed))
        return [
            Retokenized(*each, saved[0] == saved[1] and (each[2] == saved[1] or is_conversion), agrees)
            for each, saved, agrees in zip(found, in_files, agreements, strict=True)
        ]

    of_texts = differences(texts)
    is_explained = all(each.follows_file or (is_conversion and each.agrees_if_composed) for each in of_texts)
    if not is_explained or before.to_str() == after.to_str():
        return TextIds(len(texts), of_texts, [])
    # A few lost merges show in no sample, and each shows in the token that it made.
    ordinary = [[token_id] for text, token_id in vocabularies[0].items() if text not in base.added_tokens]
    words = [text for text in before.decode_batch(sorted(ordinary)) if "\ufffd" not in text]
    return TextIds(len(texts), of_texts, differences(words))


def _ids(pipeline: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    return [each.ids for each in pipeline.encode_batch_fast(texts, add_special_tokens=False)]


def _ids_in_file(checkpoint: Checkpoint, texts: Sequence[str]) -> list[list[int]] | None:
    saved = saved_pipeline(checkpoint.tokenizer_files)
    return _ids(bare_copy(saved), texts) if saved else None


def _around_special_tokens(base: Checkpoint, kept: Mapping[str, int]) -> list[str]:
    """Return texts in which a token's flags decide whether it is found, and what becomes of the spaces beside it."""
    used = [text for role, text in base.role_texts.items() if role in ("eos", "sep", "mask") and text in kept]
    return [f"Yes.{text}" for text in used]


def _around_reflagged(model: Checkpoint, base: Checkpoint) -> list[str]:
    """Return sample texts around each added token whose flags have changed. A GGUF file has no flags."""
    if model.gguf or base.gguf:
        return []
    old, new = (
        {
            token.content: (token.lstrip, token.rstrip, token.single_word, token.normalized)
            for token in each.require_backend().get_added_tokens_decoder().values()
        }
        for each in (base, model)
    )
    changed = [text for text, flags in old.items() if new.get(text, flags) != flags]
    return [sample for text in changed for sample in (f"Yes {text} no", f"Yes{text}no")]
