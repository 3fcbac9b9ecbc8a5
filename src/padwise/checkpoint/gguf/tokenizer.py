"""The tokenizer that a GGUF file describes, with only the tokens that its types make special."""

import json
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from padwise.checkpoint.chat.matching import MARKER_SHAPE
from padwise.checkpoint.gguf.file import CONTROL, NORMAL, ROLE_KEYS, TEMPLATE, USER_DEFINED, Gguf
from padwise.checkpoint.loading import quiet_transformers
from padwise.errors import ModelError, first_line


def gguf_tokenizer(gguf: Gguf) -> Any:
    from transformers import TokenizersBackend

    kind, roles = gguf.metadata.get("tokenizer.ggml.model"), _roles(gguf)
    if kind == "bert" and "bos" in roles:  # which is where newer files keep [CLS]
        roles.setdefault("cls", roles.pop("bos"))
    typed = {index: gguf.tokens[index] for index, each in enumerate(gguf.types) if each in (CONTROL, USER_DEFINED)}
    try:
        with quiet_transformers():
            backend = _wordpiece(gguf, roles, typed) if kind == "bert" else _converted(gguf, typed)
            backend.add_tokens(
                [AddedToken(text, normalized=False, special=gguf.types[i] == CONTROL) for i, text in typed.items()]
            )
            backend.post_processor = _frame(gguf, backend, roles)
            tokenizer = TokenizersBackend(tokenizer_object=backend, **{f"{r}_token": t for r, t in roles.items()})
    except Exception as error:  # transformers' converters, on metadata that they do not expect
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


def _converted(gguf: Gguf, typed: dict[int, str]) -> Any:
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_TOKENIZER_MAPPING, convert_gguf_tokenizer

    keys = {name: f"tokenizer.{key}" for key, name in GGUF_TOKENIZER_MAPPING["tokenizer"].items()}
    parts = {name: gguf.metadata[key] for name, key in keys.items() if key in gguf.metadata and name != "token_type"}
    converted, _ = convert_gguf_tokenizer(gguf.metadata.get("general.architecture"), parts)
    # The converter appends its class's default tokens, and respells control tokens that are not ASCII.
    description = json.loads(converted.to_str()) | {"added_tokens": []}
    if isinstance(vocabulary := description["model"]["vocab"], dict):
        description["model"]["vocab"] = {
            typed[index] if gguf.types[index] == CONTROL else piece: index for piece, index in vocabulary.items()
        }
    for index, text in list(typed.items()):
        if isinstance(vocabulary, dict) and text not in description["model"]["vocab"]:
            del typed[index]  # such as a run of spaces, which its merges make
    return Tokenizer.from_str(json.dumps(description))


def _wordpiece(gguf: Gguf, roles: dict[str, str], typed: dict[int, str]) -> Any:
    """GGUF marks the pieces that start a word, where WordPiece marks those that continue one."""

    def spelled(index: int, piece: str) -> str:
        is_whole = index in typed or (piece.startswith("[") and piece.endswith("]"))
        return piece if is_whole else piece[1:] if piece.startswith("▁") else f"##{piece}"

    vocabulary = {spelled(index, piece): index for index, piece in enumerate(gguf.tokens)}
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token=roles.get("unk", "[UNK]")))
    backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def _frame(gguf: Gguf, backend: Any, roles: dict[str, str]) -> Any:
    kind = gguf.metadata.get("tokenizer.ggml.model")
    if kind == "bert" and {"cls", "sep"} <= roles.keys():
        return processors.BertProcessing(*((roles[r], backend.token_to_id(roles[r])) for r in ("sep", "cls")))
    start, end = (
        [role] if role in roles and gguf.metadata.get(f"tokenizer.ggml.add_{role}_token", kind == default) else []
        for role, default in (("bos", "llama"), ("eos", "t5"))
    )
    named = [{"id": r, "ids": [backend.token_to_id(roles[r])], "tokens": [roles[r]]} for r in (*start, *end)]
    return processors.TemplateProcessing([*start, "$A", *end], [*start, "$A", *end, *start, "$B", *end], named)
