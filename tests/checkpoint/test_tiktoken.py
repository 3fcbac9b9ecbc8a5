"""A tokenizer that is made of tiktoken's tables gives tiktoken's ids."""

from functools import cache

import tiktoken
from hypothesis import given
from hypothesis import strategies as st
from tiktoken._educational import bpe_train

from padwise.checkpoint.tiktoken import from_tiktoken

PATTERN = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+|"  # cl100k_base's
PATTERN += r""" ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s"""
PIECES = ["the", " the", "there", "'s", "'LL", "é", "日本", " ", "  ", "\n", "12345", "!", "<|endoftext|>", "<|end|>"]
SPECIAL = {"<|endoftext|>": 290, "<|end|>": 295}  # with a gap before each, as in OpenAI's vocabularies


@cache
def both():
    ranks = bpe_train("there the theme 日本 日本語 12345 café  \n\n then's " * 3, 285, PATTERN, visualise=None)
    encoding = tiktoken.Encoding("own", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=SPECIAL)
    return encoding, from_tiktoken(ranks, PATTERN, SPECIAL)


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_the_ids_and_their_text_are_tiktokens(text):
    encoding, tokenizer = both()
    ids = encoding.encode(text, allowed_special="all")
    assert tokenizer.encode(text).ids == ids
    assert tokenizer.decode(ids, skip_special_tokens=False) == text
