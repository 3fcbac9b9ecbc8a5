"""The tokenizer that a GGUF file describes, as llama.cpp runs it."""

from typing import TYPE_CHECKING, Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, processors

from padwise.checkpoint.gguf.file import Gguf
from padwise.checkpoint.gguf.obstacles import obstacle
from padwise.checkpoint.gguf.pipelines import KINDS
from padwise.checkpoint.gguf.vocabulary import Vocabulary
from padwise.checkpoint.loading import quiet_transformers
from padwise.errors import ModelError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def gguf_tokenizer(gguf: Gguf) -> "PreTrainedTokenizerBase":
    """Build a GGUF file's tokenizer. Raise `ModelError` where llama.cpp's ids cannot be told."""
    from transformers import TokenizersBackend

    vocabulary = Vocabulary(gguf)
    if found := obstacle(vocabulary):
        raise ModelError(found.reason)
    try:
        with quiet_transformers():
            backend = KINDS[vocabulary.kind](vocabulary)
            backend.add_tokens([_added_token(vocabulary, token_id) for token_id in vocabulary.added_tokens])
            backend.post_processor = _frame(vocabulary, backend)
            tokenizer = TokenizersBackend(tokenizer_object=backend)
    except Exception as error:  # tokenizers raises plain Exception
        raise ModelError(f"its tokenizer cannot be built ({first_line(error)})") from error
    # Named only now: the constructor would have each role's token found whole in text, whatever its type.
    for role, text in vocabulary.role_texts.items():
        setattr(tokenizer, f"{role}_token", text)
    tokenizer.chat_template = vocabulary.template
    return tokenizer


def _added_token(vocabulary: Vocabulary, token_id: int) -> AddedToken:
    text = vocabulary.gguf.tokens[token_id]
    lstrip, rstrip = vocabulary.strips(text)
    is_special = vocabulary.type_of(token_id) != TokenType.USER_DEFINED
    return AddedToken(text, normalized=False, special=is_special, lstrip=lstrip, rstrip=rstrip)


def _frame(vocabulary: Vocabulary, backend: Tokenizer) -> Any:
    """Build the post-processor. It frames a pair as llama.cpp's server frames a query and a document to rerank."""
    ids = {
        role: i for role, i in vocabulary.role_ids.items() if role in ("bos", "eos", "sep") and vocabulary.adds(role)
    }
    if vocabulary.kind == "bert" and {"bos", "sep"} <= ids.keys():
        return processors.BertProcessing(*((backend.id_to_token(ids[role]), ids[role]) for role in ("sep", "bos")))
    single, pair = (
        [part for part in parts if part in ids or part.startswith("$")]
        for parts in (("bos", "$A", "eos"), ("bos", "$A", "eos", "sep", "$B", "eos"))
    )
    named = [{"id": role, "ids": [i], "tokens": [backend.id_to_token(i)]} for role, i in ids.items()]
    return processors.TemplateProcessing(single, pair, named)
