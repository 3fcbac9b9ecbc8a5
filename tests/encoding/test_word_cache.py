import pytest
from hub_models import BERT, GPT2, MISTRAL, MODERNBERT, QWEN, SMOL, reference
from hypothesis import given
from hypothesis import strategies as st
from tiny import byte_level
from tokenizers import AddedToken, Regex, pre_tokenizers

from padwise.encoding.tokenizing.pipeline import bare_copy
from padwise.encoding.tokenizing.tokens import locate_in
from padwise.encoding.tokenizing.word_cache import WordCache

PIECES = [
    *"   \n\n\t\r\0\x1c\x85\u00a0\u2003'.,<>0189aZé中\u0301\u0338🙂",
    "'s",
    " the",
    "<|endoftext|>",
    "<|im_end|>",
    "x" * 70,
]
CACHES = {}


@pytest.mark.thorough
@pytest.mark.parametrize("name", [GPT2, SMOL, QWEN])
@given(texts=st.lists(st.lists(st.sampled_from(PIECES), max_size=30).map("".join), max_size=8))
def test_gives_the_pipelines_ids_and_offsets(name, model_named, texts):
    if name not in CACHES:
        backend = bare_copy(reference(model_named(name)).backend_tokenizer)
        CACHES[name] = backend, WordCache.if_exact(backend)
    backend, cache = CACHES[name]
    for text, tokens in zip(texts, cache.tokenize(texts), strict=True):
        expected = backend.encode(text)
        assert tokens.ids == expected.ids
        if text.isascii():  # a character that NFC merges, or the vocabulary drops, leaves a gap in the offsets
            assert all(tokens.locate(at) == locate_in(expected.offsets, at) for at in range(len(text) + 1))


@pytest.mark.thorough
@pytest.mark.parametrize("name", [BERT, MODERNBERT, MISTRAL])
def test_other_pipelines_get_none(name, model_named):
    assert WordCache.if_exact(reference(model_named(name)).backend_tokenizer) is None


def test_nor_does_one_that_looks_across_words():
    assert WordCache.if_exact(byte_level(["<a>"]))
    assert WordCache.if_exact(byte_level([AddedToken("<a>", rstrip=True)])) is None
    for pre_tokenizer in (
        pre_tokenizers.ByteLevel(False, use_regex=False),
        pre_tokenizers.Split(Regex(r"\w+ "), "isolated"),
    ):
        tokenizer = byte_level([])
        tokenizer.pre_tokenizer = pre_tokenizer
        assert WordCache.if_exact(tokenizer) is None
