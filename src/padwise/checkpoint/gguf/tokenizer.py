"""The tokenizer that a GGUF file describes, with only the tokens that its types make special."""

from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken, Tokenizer, processors

from padwise.checkpoint.chat.matching import MARKER_SHAPE
from padwise.checkpoint.gguf.file import CONTROL, NORMAL, ROLE_KEYS, TEMPLATE, Gguf
from padwise.checkpoint.gguf.pipelines import bare_pipeline
from padwise.checkpoint.loading import quiet_transformers
from padwise.errors import ModelError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def gguf_tokenizer(gguf: Gguf) -> "PreTrainedTokenizerBase":
    from transformers import TokenizersBackend

    roles = _roles(gguf)
    if gguf.vocabulary_kind == "bert" and "bos" in roles:  # which is where newer files keep [CLS]
        roles.setdefault("cls", roles.pop("bos"))
    added = [
        AddedToken(text, normalized=False, special=gguf.types[i] == CONTROL) for i, text in gguf.added_tokens.items()
    ]
    try:
        with quiet_transformers():
            backend = bare_pipeline(gguf)
            backend.add_tokens(added)
            backend.post_processor = _frame(gguf, backend, roles)
            tokenizer = TokenizersBackend(tokenizer_object=backend, **{f"{r}_token": t for r, t in roles.items()})
    except KeyError as error:
        raise ModelError(f"its tokenizer cannot be built (it lacks {error.args[0]})") from error
    except Exception as error:  # tokenizers raises plain Exception
        raise ModelError(f"its tokenizer cannot be built ({first_line(error)})") from error
    tokenizer.chat_template = gguf.metadata.get(TEMPLATE)
    return tokenizer


def _roles(gguf: Gguf) -> dict[str, str]:
    """A key that points at an ordinary word gives it no role."""
    return {
        role: text
        for role, key in ROLE_KEYS.items()
        if (text := gguf.text_of(key)) and (gguf.types[gguf.metadata[key]] != NORMAL or MARKER_SHAPE.fullmatch(text))
    }


def _frame(gguf: Gguf, backend: Tokenizer, roles: dict[str, str]) -> Any:
    kind = gguf.vocabulary_kind
    if kind == "bert" and {"cls", "sep"} <= roles.keys():
        return processors.BertProcessing(*((roles[r], backend.token_to_id(roles[r])) for r in ("sep", "cls")))
    start, end = (
        [role] if role in roles and gguf.metadata.get(f"tokenizer.ggml.add_{role}_token", kind == default) else []
        for role, default in (("bos", "llama"), ("eos", "t5"))
    )
    named = [{"id": r, "ids": [backend.token_to_id(roles[r])], "tokens": [roles[r]]} for r in (*start, *end)]
    return processors.TemplateProcessing([*start, "$A", *end], [*start, "$A", *end, *start, "$B", *end], named)
