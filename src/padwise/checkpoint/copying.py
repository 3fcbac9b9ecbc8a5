"""Copies of a tokenizer that carry no state from earlier calls, and whose own calls leave none on it.

transformers keeps the padding, truncation and `split_special_tokens` of a tokenizer's last call in its backend.
"""

import copy
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from padwise.errors import ModelError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def fresh_backend(backend: Tokenizer) -> Tokenizer:
    """Build a backend with the same steps and tokens, which pads nothing, cuts nothing and matches special tokens."""
    fresh = Tokenizer(backend.model)  # shares the vocabulary, which takes up to a second to copy
    fresh.normalizer, fresh.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    fresh.post_processor, fresh.decoder = backend.post_processor, backend.decoder
    added = backend.get_added_tokens_decoder()
    fresh.add_tokens([added[token_id] for token_id in sorted(added)])
    if fresh.get_added_tokens_decoder() != added:
        raise ModelError("The tokenizer's added tokens have ids that do not follow its vocabulary. Save it again.")
    return fresh


def own_copy(tokenizer: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase":
    """Copy a transformers tokenizer with a backend of its own, so that calling the copy leaves the original alone."""
    own, backend = copy.copy(tokenizer), getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None:
        vars(own).update({name: fresh_backend(backend) for name, value in vars(own).items() if value is backend})
    return own
